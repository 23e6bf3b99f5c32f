"""A model is converted or moved after it has run compiled."""

import weakref

import torch

from dynamo_subclass_fix import TraceableTensor


class Int8Weight(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def dense(self):
        return self.codes * self.scale


def main():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight = torch.nn.Parameter(Int8Weight(torch.ones(2, 2, dtype=torch.int8), torch.tensor([0.5])))
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    compiled(torch.ones(2))
    reference = weakref.ref(layer.weight)  # `wrapper-subclasses` drops Dynamo's own, but not a backend's or a hook's.
    layer.double()
    assert reference() is layer.weight
    assert layer.weight.scale.dtype == torch.float64
    assert compiled(torch.ones(2, dtype=torch.float64)).tolist() == [1, 1]


if __name__ == "__main__":
    main()
