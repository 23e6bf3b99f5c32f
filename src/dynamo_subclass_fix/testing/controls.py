"""Minimal sound subclasses. What torch gets wrong even for these is not held against the class under test."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from dynamo_subclass_fix.testing.law import NotApplicable, describe
from dynamo_subclass_fix.testing.observing import is_wrapper
from dynamo_subclass_fix.testing.programs import Program, Raised, attempt
from dynamo_subclass_fix.testing.subject import Case, SampleRejected


class ControlWrapper(Tensor):
    """Passes every operator on to its one inner tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, inner: Tensor, label: str = "", size: object = None, stride: object = None) -> ControlWrapper:
        if size is None or not isinstance(inner, torch._subclasses.FakeTensor):
            size, stride = inner.shape, inner.stride()
        return Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, size, strides=stride, storage_offset=inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner: Tensor, label: str = "", size: object = None, stride: object = None) -> None:
        self.held, self.label = inner, label

    def __repr__(self) -> str:  # type: ignore[override]
        return "ControlWrapper"

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["held"], self.label

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], label: str, size: object, stride: object) -> ControlWrapper:
        return ControlWrapper(inner["held"], label, size, stride)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        label = next(leaf.label for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        inner_args, inner_kwargs = tree_map_only(cls, lambda wrapper: wrapper.held, (args, kwargs))
        result = tree_map_only(Tensor, lambda inner: cls(inner, label), func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs, result)


class ControlSubclass(Tensor):
    """Overrides `__torch_function__` only to pass its label on."""

    label: str

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: object = None) -> object:
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, ControlSubclass) and isinstance(args[0], ControlSubclass):
            result.label = args[0].label
        return result


def _labelled(tensor: Tensor) -> ControlSubclass:
    instance = tensor.as_subclass(ControlSubclass)
    instance.label = ""
    return instance


def with_control(test: Callable[..., None]) -> Callable[..., None]:
    """Blame the class unless a minimal sound subclass fails the same test in the same way."""

    @functools.wraps(test)
    def controlled(case: Case, *programs: Program) -> None:
        try:
            test(case, *programs)
        except (SampleRejected, NotApplicable):
            raise
        except Exception as error:
            fitted = [program.fit(case.make())[0] for program in programs]
            minimal = copy.copy(case.subject)
            minimal.factory = ControlWrapper if is_wrapper(case._replace(sample=minimal.typical).make()) else _labelled
            control = attempt(test, case._replace(subject=minimal), *fitted)
            if not isinstance(control, Raised) or type(control.error) is not type(error):
                raise
            raise NotApplicable(
                f"torch {torch.__version__}, as patched here, fails this even for a minimal subclass "
                f"({describe(control.error).splitlines()[0]})"
            ) from None

    return controlled
