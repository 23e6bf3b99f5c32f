"""arithmetic.c through ctypes: plain functions, and the same made opaque."""

import ctypes

import torch

import native
from dynamo_subclass_fix import opaque


def pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def raw_scale(x, factor=2.0):
    out = torch.empty(x.shape)
    native.load("arithmetic").scale(pointer(x), pointer(out), ctypes.c_long(x.numel()), ctypes.c_double(factor))
    return out


def raw_add_into(out, x):
    native.load("arithmetic").add_into(pointer(x), pointer(out), ctypes.c_long(x.numel()))


def same_shape(x, *args, **kwargs):
    return torch.empty(x.shape)


scale = opaque(raw_scale, like=same_shape)
add_into = opaque(raw_add_into, mutates=("out",))
differentiable_scale = opaque(
    raw_scale, like=same_shape, backward=lambda grads, outputs, x, factor: raw_scale(grads[0].contiguous(), factor)
)
