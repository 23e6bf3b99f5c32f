"""Has each call on a wrapper recorded as the operators that it comes down to, on the wrapper's inner tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from dynamo_subclass_fix.torch_api.tensors import inner_names, leaves_of, metadata_of, unflatten_wrapper
from dynamo_subclass_fix.tracing.classes import is_users_wrapper

_GET_DATA = vars(torch._C.TensorBase)["data"].__get__
_VIEWS = ("T", "mT", "H", "mH", "real", "imag", "data")
_QUESTIONS = {
    "size",
    "stride",
    "dim",
    "numel",
    "storage_offset",
    "element_size",
    "requires_grad_",
    "__len__",
    "__set__",
}


def rebuilder(wrapper: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Makes a wrapper like this one from other innermost tensors, which it takes in the order of `leaves_of`."""
    if not is_users_wrapper(type(wrapper)):
        return next if isinstance(wrapper, Tensor) else lambda _: wrapper
    inner = {name: rebuilder(getattr(wrapper, name)) for name in inner_names(wrapper)}
    with torch._C.DisableTorchFunction():
        cls, facts = type(wrapper), (metadata_of(wrapper), Tensor.size(wrapper), Tensor.stride(wrapper))
    return lambda leaves: unflatten_wrapper(cls, {name: make(leaves) for name, make in inner.items()}, *facts)


def _taken_apart(tree: object) -> tuple[list[Any], Callable[[Any], Any]]:
    """Its plain tensors and symbolic numbers, and the way to put it together again from others."""
    items, spec = tree_flatten(tree)
    parts: list[Any] = []
    for item in items:
        parts += leaves_of(item) if isinstance(item, Tensor) else [item] if isinstance(item, torch.SymInt) else []
    makers = [next if isinstance(item, torch.SymInt) else rebuilder(item) for item in items]

    def join(others: Any) -> object:
        waiting = iter(others)
        return tree_unflatten([make(waiting) for make in makers], spec)

    return parts, join


def _is_a_question(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ not in _VIEWS if name == "__get__" else name in _QUESTIONS or name[:3] == "is_"


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        for _ in _get_current_function_mode_stack():
            modes.enter_context(_pop_mode_temporarily())
        with disable_proxy_modes_tracing(), _disable_current_modes():
            yield


class Lowering(TorchFunctionMode):
    """Export records a call before any `__torch_dispatch__` sees it. So we trace the call apart, and replay that."""

    has_met_a_wrapper = False

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        items = tree_flatten((args, kwargs := kwargs or {}))[0]
        if function == _GET_DATA and not is_users_wrapper(type(args[0])):
            return args[0].detach()  # Export would not record it.
        if not any(is_users_wrapper(type(item)) for item in items) or _is_a_question(function):
            return function(*args, **kwargs)
        self.has_met_a_wrapper = True
        fakes = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        operands, join_operands = _taken_apart((args, kwargs))
        endings = []

        def call(*parts: object) -> list[Any]:
            given = join_operands(parts)
            result = function(*given[0], **given[1])
            # An operator that writes returns the very wrapper.
            if same := [item for item, twin in zip(items, tree_flatten(given)[0]) if twin is result]:
                endings.append(lambda _: same[0])
                return []
            results, join_results = _taken_apart(result)
            endings.append(join_results)
            return results

        with _unrecorded(), fakes or FakeTensorMode(), torch.no_grad():
            graph = make_fx(call, _allow_non_fake_inputs=True)(*map(_twin, operands))
        return endings[0](graph.forward(*operands))


def _twin(operand: object) -> object:
    if not isinstance(operand, Tensor):
        return operand
    return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device=operand.device)
