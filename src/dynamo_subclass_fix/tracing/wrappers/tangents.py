"""A gradient of another class, or with other metadata, than AOTAutograd has guessed for a wrapper result.

The compiled backward pass cannot take it. So the graph runs again eagerly, on the inputs that were kept for this, and
autograd takes it from there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph

from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.autograd import keeps_graph
from dynamo_subclass_fix.torch_api.checksums import Checksum
from dynamo_subclass_fix.torch_api.operators import active_autocasts, may_have_effects
from dynamo_subclass_fix.torch_api.tensors import (
    inner_names,
    is_flattenable,
    leaves_of,
    metadata_of,
    storages_of,
    tensor_property,
    unflatten_wrapper,
)
from dynamo_subclass_fix.tracing.backward.gradients import is_about_a_gradient, unboxed
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.wrappers.snapshots import snapshot

Run = Callable[..., Sequence[Any]]
_REPEATABLE = ("aten", "prims", "_c10d_functional")


class _Result(NamedTuple):
    """What is remembered of one result. The tensor itself would keep its own `grad_fn` alive."""

    position: int
    kind: type
    context: object


class _Call(NamedTuple):
    inputs: list[Any]
    versions: list[object]
    checksums: list[Checksum]
    #: By their number among the gradients.
    results: dict[int, _Result]


def _nodes_of(results: Sequence[Any], functions: Sequence[Any]) -> Iterator[tuple[int, Tensor, Any]]:
    for position, result in enumerate(results):
        if isinstance(result, Tensor) and tensor_property(result, "requires_grad"):
            node = tensor_property(result, "grad_fn")
            yield position, result, node if getattr(node, "_forward_cls", None) in functions else None


def _version(value: object) -> object:
    with torch._C.DisableTorchFunction():
        tensors = (value, *leaves_of(value)) if isinstance(value, Tensor) else ()
        return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _leaves(values: Sequence[object]) -> Iterator[Tensor]:
    return (leaf for value in values if isinstance(value, Tensor) for leaf in leaves_of(value))


def _checksums(values: Sequence[object]) -> list[Checksum]:
    with torch._C.DisableTorchFunction():
        return list(map(Checksum, _leaves(values)))


def _has_changed(call: _Call) -> bool:
    if list(map(_version, call.inputs)) != call.versions:
        return True
    with torch._C.DisableTorchFunction():
        return not all(map(Checksum.matches, call.checksums, _leaves(call.inputs)))


def _is_zeros(gradient: object) -> bool:
    """Autograd makes plain zeros for a result that the loss does not use."""
    return type(gradient) is Tensor and not gradient.any()


class Recomputation:
    """For one graph that returns a user's wrapper which requires grad."""

    def __init__(self, graph: Graph, eager: Run, written: Sequence[int], is_unchanged: Callable[[], bool]) -> None:
        self._eager, self._written, self._is_unchanged, self._has_guessed_wrong = eager, written, is_unchanged, False
        operators = (
            node.target
            for node in graph.nodes
            if isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
        )
        self._is_repeatable = all(str(operator).partition(".")[0] in _REPEATABLE for operator in operators) and not any(
            map(may_have_effects, graph.nodes)
        )
        self._autocast = active_autocasts()

    def around(self, compiled: Run, functions: Sequence[Any]) -> Run:
        for function in functions:
            function.backward = staticmethod(self._recovering(function.backward))

        def run(*inputs: Any) -> Sequence[Any]:
            if self._has_guessed_wrong:  # Two forward passes are slower than eager's one.
                return self._eager(*inputs)
            kept = list(inputs)
            for place in self._written:
                if type(kept[place]) is Tensor and not kept[place].requires_grad:
                    kept[place] = kept[place].clone()
            call, results = _Call(kept, list(map(_version, kept)), _checksums(kept), {}), compiled(*inputs)
            trained = list(_nodes_of(results, functions))
            for position, result, node in trained:
                context = metadata_of(result) if is_users_wrapper(type(result)) else None
                call.results[tensor_property(result, "output_nr") if node else -1] = _Result(
                    position, type(result), context
                )
                if node is not None:
                    node._call = call
            return results

        return run if functions else compiled

    def _recovering(self, backward: Callable[..., object]) -> Callable[..., object]:
        @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
        def run(ctx: Any, *given: Any) -> object:
            call, gradients = getattr(ctx, "_call", None), list(unboxed(given))
            if not keeps_graph():
                ctx._call = None
            if call is None:
                return backward(ctx, *given)
            if not any(
                _is_unexpected(gradients[number], result) for number, result in call.results.items() if number >= 0
            ):
                try:
                    return _with_own_memory(backward(ctx, *given), gradients)
                except (RuntimeError, AssertionError) as error:
                    if not is_about_a_gradient(error):
                        raise
            return self._recompute(ctx, call, gradients)

        return run

    def _recompute(self, ctx: Any, call: _Call, gradients: list[Any]) -> tuple[Tensor | None, ...]:
        self._has_guessed_wrong = True
        cls = next(result.kind for result in call.results.values() if is_users_wrapper(result.kind))
        refusals.warn_once(cls, "a gradient has another class or other metadata than its result")
        if torch.is_grad_enabled() or not self._is_repeatable or -1 in call.results:
            _give_up(
                cls, "the graph cannot be run again: it has a custom operator, an aliased result or a double backward"
            )
        if _has_changed(call) or not self._is_unchanged():
            _give_up(cls, "an input or a setting has changed since the forward pass")
        inputs = list(map(_own_copy, call.inputs))
        with self._as_in_forward(cls, inputs):
            again = self._eager(*inputs)
        pairs = [
            (again[result.position], gradients[number])
            for number, result in call.results.items()
            if gradients[number] is not None
        ]
        pairs = [pair for pair in pairs if not _is_zeros(pair[1])] or pairs
        places = [_place_of(edge, call.inputs) for edge in ctx.next_functions if edge[0] is not None]
        if None in places:
            _give_up(cls, "the graph holds a parameter of its own")
        leaves = [inputs[place] for place in places if place is not None]
        found = iter(
            torch.autograd.grad([each for each, _ in pairs], leaves, [each for _, each in pairs], allow_unused=True)
        )
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)

    @contextlib.contextmanager
    def _as_in_forward(self, cls: type, inputs: Sequence[object]) -> Iterator[None]:
        gpus = {value.device.index for value in inputs if isinstance(value, Tensor) and value.is_cuda}

        def generators() -> list[Tensor]:
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

        with torch.random.fork_rng(gpus), torch.enable_grad(), contextlib.ExitStack() as modes:
            modes.enter_context(torch._C._EnableTorchFunction())
            for kind, dtype in self._autocast:
                modes.enter_context(torch.autocast(kind, dtype))
            before = generators()
            yield
            if not all(map(torch.equal, before, generators())):
                _give_up(cls, "the graph draws random numbers, which would differ if it ran again")


def _is_unexpected(gradient: object, result: _Result) -> bool:
    """Older releases would take the gradient for one with the result's metadata, without a word."""
    if gradient is None or any(
        hasattr(kind, "__coerce_same_metadata_as_tangent__") for kind in (result.kind, type(gradient))
    ):
        return False
    if not is_users_wrapper(result.kind):
        return is_flattenable(gradient)  # type: ignore[arg-type]
    if type(gradient) is not result.kind:
        return True
    context = metadata_of(gradient)
    return context is not result.context and snapshot(context) != snapshot(result.context)


def _with_own_memory(results: Any, given: Sequence[object]) -> tuple[object, ...]:
    """AOTAutograd makes a new wrapper for a gradient that it only passes on. Autograd would take that for its own."""
    taken = {storage for gradient in given if isinstance(gradient, Tensor) for storage in storages_of(gradient)}
    owned = []
    for result in results:
        memory = storages_of(result) if isinstance(result, Tensor) else set()
        owned.append(_copied(result) if is_users_wrapper(type(result)) and memory & taken else result)
        taken |= memory
    return tuple(owned)


def _copied(tensor: Any) -> Any:
    if not is_flattenable(tensor):
        return tensor.clone() if isinstance(tensor, Tensor) else tensor
    inner = {name: _copied(getattr(tensor, name)) for name in inner_names(tensor)}
    return unflatten_wrapper(type(tensor), inner, metadata_of(tensor), tensor.size(), tensor.stride())


def _own_copy(value: Any) -> Any:
    """Detached, so that hooks fire once. A plain buffer is copied, since batch normalisation writes without telling."""
    if isinstance(value, Tensor) and value.requires_grad:
        return value.detach().requires_grad_()
    return value.clone() if type(value) is Tensor else value


def _place_of(edge: tuple[Any, int], inputs: Sequence[Any]) -> int | None:
    leaf = getattr(edge[0], "variable", None)
    trained = (
        (place, value) for place, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad
    )
    return next((place for place, value in trained if value is leaf or (value.grad_fn, value.output_nr) == edge), None)


def _give_up(cls: type, reason: str) -> NoReturn:
    raise RuntimeError(
        f"dynamo_subclass_fix: a compiled graph returned a {cls.__name__}. The loss does not use it, or its gradient "
        f"has another class or other metadata. The graph cannot take that, as {reason}. Later calls run eagerly, so "
        "repeat the step, or compute the loss within the compiled code."
    )


def with_wrapper_zeros(compiled: Run, functions: Sequence[Any]) -> Run:
    """For torch's own wrappers, such as DTensor, which are zero where their inner tensors are."""

    def recovering(backward: Callable[..., object]) -> Callable[..., object]:
        @torch._dynamo.disable  # `backward()` may be called while Dynamo looks for frames.
        def run_backward(ctx: Any, *given: Any) -> object:
            makers, gradients = getattr(ctx, "_zeros", {}), unboxed(given)
            if numbers := [number for number in makers if _is_zeros(gradients[number])]:
                replaced = [makers[number]() if number in numbers else each for number, each in enumerate(gradients)]
                given = tuple(replaced) if gradients is given else (replaced,)
            return backward(ctx, *given)

        return run_backward

    def run(*inputs: object) -> Sequence[Any]:
        results = compiled(*inputs)
        for _, result, node in _nodes_of(results, functions):
            if node is not None and expects_wrapper_zeros(result):
                vars(node).setdefault("_zeros", {})[result.output_nr] = _zeros_maker(result)
        return results

    for function in functions:
        function.backward = staticmethod(recovering(function.backward))
    return run if functions else compiled


def expects_wrapper_zeros(result: Tensor) -> bool:
    """A wrapper that only stands for a pending result has no metadata, and takes plain gradients."""
    if not is_flattenable(result) or is_users_wrapper(type(result)) or not result.requires_grad:
        return False
    return metadata_of(result) is not None and all(leaf.dtype == result.dtype for leaf in leaves_of(result))


def _zeros_maker(wrapper: Any) -> Callable[[], Any]:
    if not isinstance(wrapper, Tensor):
        return lambda: wrapper
    if not is_flattenable(wrapper):
        return functools.partial(torch.zeros, wrapper.shape, dtype=wrapper.dtype, device=wrapper.device)
    makers = {name: _zeros_maker(getattr(wrapper, name)) for name in inner_names(wrapper)}
    cls, facts = type(wrapper), (metadata_of(wrapper), wrapper.size(), wrapper.stride())
    return lambda: unflatten_wrapper(cls, {name: make() for name, make in makers.items()}, *facts)
