"""A weight that is a Parameter subclass breaks the graph up to torch 2.7; later, a subclass's operator is ignored."""

import torch

import dynamo_subclass_fix  # noqa: F401


class Params4bit(torch.nn.Parameter):
    """A miniature of the class of that name in bitsandbytes."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_subclass(cls, codes, False)
        self.scale = scale
        return self


class Saturating(torch.Tensor):
    def __add__(self, other):
        return super().__add__(other).clamp(max=1)


def layer(x, weight):
    return (x @ (weight.t().float() * weight.scale)) + 10


def main():
    x = torch.ones(2, 3).as_subclass(Saturating)
    weight = Params4bit(torch.ones(4, 3, dtype=torch.uint8), 0.5)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, weight)
    assert torch.equal(compiled, layer(x, weight)), "silently wrong results, as a subclass's override is ignored"
    assert type(compiled) is Saturating


if __name__ == "__main__":
    main()
    print("one graph, with eager's result")
