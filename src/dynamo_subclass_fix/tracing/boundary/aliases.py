"""The plain aliases that a compiled graph is given in place of instances, and keeping them from being seen.

Whoever keeps an input or looks at it must get the object: autograd, its saved-tensor hooks, and custom operators.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_as_subclass = Tensor.as_subclass
_saved_tensors = vars(torch._C._FunctionBase)["saved_tensors"].__get__


class Likeness(torch.nn.Parameter):
    """An alias for a custom operator. It computes as a plain tensor, and answers all else as the instance does.

    It is a Parameter because AOTAutograd's checks reject any other class that they do not know.
    """

    __slots__ = ("_instance",)
    _instance: Tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._instance)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_instance"), name)


def _alias_of(instance: Tensor, is_likeness: bool) -> Tensor:
    if not is_likeness:
        return _as_subclass(instance, Tensor)
    likeness = _as_subclass(instance, Likeness)
    likeness._instance, likeness.__dict__ = instance, object.__getattribute__(instance, "__dict__")
    return likeness


class _Running(threading.local):
    #: For the call in progress, by address: each alias, and the instance that autograd should save in its place.
    originals: dict[int, tuple[Tensor, Tensor]] | None = None


_running = _Running()


class Aliases:
    def __init__(
        self, places: Collection[int], likenesses: Collection[int], saved: Collection[int], needs_grad_mode: bool
    ) -> None:
        """Each collection holds places among the graph's inputs."""
        self._places = [(place, place in likenesses) for place in places]
        self._saved, self._needs_grad_mode = list(saved), needs_grad_mode

    def of(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._needs_grad_mode and not torch.is_grad_enabled():  # The graph turns it on, and needs their history.
            with torch.enable_grad():
                return self.of(inputs)
        aliases = list(inputs)
        for place, is_likeness in self._places:
            aliases[place] = _alias_of(inputs[place], is_likeness)
        return aliases

    def call(self, compiled: Callable[..., Result], *inputs: Tensor) -> Result:
        aliases = self.of(inputs)
        if not self._saved or _is_autograd_compiled():
            return compiled(*aliases)
        outer = _running.originals
        _running.originals = {_address(aliases[place]): (aliases[place], inputs[place]) for place in self._saved}
        try:
            return compiled(*aliases)
        finally:
            _running.originals = outer


def _is_autograd_compiled() -> bool:
    """Compiled autograd takes the saved tensors past `saved_tensors`, and would fire their overrides."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        getattr(torch._dynamo.config, "compiled_autograd", False) or getattr(module, "compiled_autograd_enabled", False)
    )


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, Likeness) and torch._C._has_storage(tensor) else 0


def compile_finding_functions(compile: Callable[[], Result]) -> tuple[Result, list[type]]:
    """The backend's result, and each `autograd.Function` that AOTAutograd has made for this graph alone."""
    known = set(torch.autograd.Function.__subclasses__())
    compiled = compile()
    made = set(torch.autograd.Function.__subclasses__()) - known
    return compiled, [function for function in made if function.__name__ == "CompiledFunction"]


def save_originals_in(function: Any) -> None:
    function._backward_cls.save_for_backward = _save_originals
    function._backward_cls.saved_tensors = property(_saved_aliases)


def _save_originals(ctx: Any, *tensors: Tensor) -> None:
    """AOTAutograd detaches what it saves, so an alias is known by its memory and not by its identity."""
    saved, originals, ctx._originals = list(tensors), _running.originals or {}, []
    for index, tensor in enumerate(tensors if originals else ()):
        if (address := _address(tensor)) and address in originals:
            alias, instance = originals[address]
            if (tensor.shape, tensor.stride(), tensor.dtype) == (alias.shape, alias.stride(), alias.dtype):
                saved[index] = instance
                ctx._originals.append((index, type(alias) is Likeness))
    torch.autograd.function.FunctionCtx.save_for_backward(ctx, *saved)


def _saved_aliases(ctx: Any) -> tuple[Tensor, ...]:
    saved = list(_saved_tensors(ctx))
    for index, is_likeness in getattr(ctx, "_originals", ()):
        saved[index] = _alias_of(saved[index], is_likeness)
    return tuple(saved)
