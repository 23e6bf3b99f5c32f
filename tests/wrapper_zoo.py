"""A hand-written wrapper for the tests, and a way to vary its code."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Boxed(torch.Tensor):
    """Every result keeps the class and the label. Its sine is multiplied by `factor()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, label=None, size=None, stride=None):
        size, stride = (inner.shape, inner.stride()) if size is None else (size, stride)
        return torch.Tensor._make_wrapper_subclass(cls, size, stride, inner.storage_offset(), dtype=inner.dtype)

    def __init__(self, inner, label=None, size=None, stride=None):
        self.inner, self.label = inner, label

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["inner"], (type(self), self.label)

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return context[0](inner["inner"], context[1], outer_size, outer_stride)

    def factor(self):
        return 1.0

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.as_strided.default:
            raise NotImplementedError("no as_strided")
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        plain_args, plain_kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        result = result * first.factor() if func is aten.sin.default else result
        result = tree_map_only(torch.Tensor, lambda inner: cls(inner, first.label), result)
        return return_and_correct_aliasing(func, args, kwargs, result)


def with_factor(factor, **members):
    return type("Varied", (Boxed,), {"factor": factor, **members})


def boxed(label=None, requires_grad=False):
    return Boxed(torch.randn(3, 3), label).requires_grad_(requires_grad)
