"""Minimal sound subclasses. What torch gets wrong even for these is not held against the class under test."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from dynamo_subclass_fix.testing.law import NotApplicable, describe
from dynamo_subclass_fix.testing.observing import is_wrapper
from dynamo_subclass_fix.testing.programs import Program, Raised, attempt
from dynamo_subclass_fix.testing.samples import Sample
from dynamo_subclass_fix.testing.subject import SampleRejected, Subject


class ControlWrapper(torch.Tensor):
    """Passes every operator on to its one inner tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner: torch.Tensor, label: str = "", size: Any = None, stride: Any = None) -> Any:
        if size is None or not isinstance(inner, torch._subclasses.FakeTensor):
            size, stride = inner.shape, inner.stride()
        return torch.Tensor._make_wrapper_subclass(
            cls, size, strides=stride, storage_offset=inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner: torch.Tensor, label: str = "", size: Any = None, stride: Any = None) -> None:
        self.inner, self.label = inner, label

    def __repr__(self) -> str:
        return "ControlWrapper"

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["inner"], self.label

    @staticmethod
    def __tensor_unflatten__(inner: Any, label: str, size: Any, stride: Any) -> ControlWrapper:
        return ControlWrapper(inner["inner"], label, size, stride)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        label = next(leaf.label for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        inner_args, inner_kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs))
        result = tree_map_only(torch.Tensor, lambda inner: cls(inner, label), func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs, result)


class ControlSubclass(torch.Tensor):
    """Overrides `__torch_function__` only to pass its label on."""

    label: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, ControlSubclass) and isinstance(args[0], ControlSubclass):
            result.label = args[0].label
        return result


def _labelled(tensor: torch.Tensor) -> ControlSubclass:
    instance = tensor.as_subclass(ControlSubclass)
    instance.label = ""
    return instance


def _control_for(subject: Subject) -> Subject:
    control = Subject(ControlWrapper if is_wrapper(subject.make(subject.typical)) else _labelled, subject.backend)
    control.limits, control.shapes, control.dtypes = subject.limits, subject.shapes, subject.dtypes
    return control


def with_control(test: Callable[..., None]) -> Callable[..., None]:
    """Blame the class unless a minimal sound subclass fails the same test in the same way."""

    @functools.wraps(test)
    def controlled(subject: Subject, sample: Sample, *programs: Program) -> None:
        try:
            test(subject, sample, *programs)
        except (SampleRejected, NotApplicable):
            raise
        except Exception as error:
            fitted = [program.fit(subject.make(sample))[0] for program in programs]
            control = attempt(test, _control_for(subject), sample, *fitted)
            if not isinstance(control, Raised) or type(control.error) is not type(error):
                raise
            raise NotApplicable(
                f"torch {torch.__version__}, as patched here, fails this even for a minimal subclass "
                f"({describe(control.error).splitlines()[0]})"
            ) from None

    return controlled
