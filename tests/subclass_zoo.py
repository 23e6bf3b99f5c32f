"""Subclasses that several test modules use."""

import torch
from torch import nn


class Bare(torch.Tensor):
    pass


class Weight(nn.Parameter):
    def __new__(cls, data, requires_grad=True, scale=1.0):
        self = super().__new__(cls, data, requires_grad)
        self.scale = scale
        return self


class Shifting(torch.Tensor):
    """Adds one to every cosine, so an override that is skipped or repeated shows in the values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + 1 if func in (torch.cos, torch.Tensor.cos) else result


class Recording(torch.Tensor):
    """Notes every call that reaches the override."""

    calls = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls.append((func.__name__, [kind.__name__ for kind in types], len(args), kwargs and sorted(kwargs)))
        return super().__torch_function__(func, types, args, kwargs)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def of(cls, *shape, **attributes):
    """A factory of random instances."""

    def make():
        tensor = torch.randn(shape or (3, 3)).as_subclass(cls)
        for name, value in attributes.items():
            object.__setattr__(tensor, name, value() if callable(value) else value)
        return tensor

    return make


def plain():
    return torch.randn(3, 3)


def weight(**options):
    return lambda: Weight(torch.randn(3, 3), **options)
