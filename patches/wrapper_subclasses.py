"""A wrapper subclass whose metadata is an ordinary object cannot be made inside a graph."""

import torch
from torch.utils._pytree import tree_map_only

import dynamo_subclass_fix  # noqa: F401


class Recipe:
    def __init__(self, bits):
        self.bits = bits


class Rounded(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, recipe):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, strides=values.stride(), dtype=values.dtype)

    def __init__(self, values, recipe):
        self.payload, self.recipe = values, recipe

    def __repr__(self):
        return "Rounded()"

    def __tensor_flatten__(self):
        return ["payload"], self.recipe

    @staticmethod
    def __tensor_unflatten__(inner, recipe, outer_size, outer_stride):
        return Rounded(inner["payload"], recipe)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*tree_map_only(cls, lambda x: x.payload, args), **(kwargs or {})), args[0].recipe)


def main():
    program = torch.compile(lambda x, recipe: Rounded(x.round(), recipe) * 2, backend="aot_eager", fullgraph=True)
    for recipe in (Recipe(bits=4), Recipe(bits=4)):
        result = program(torch.tensor([1.2]), recipe)
        assert result.payload.item() == 2
        assert result.recipe is recipe


if __name__ == "__main__":
    main()
    print("one graph, with eager's result")
