"""How each release treats wrapper subclasses."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import Guard
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api import refusals
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.guards import Check, add_check, guarded_value
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.tensors import inner_names, leaves_of, metadata_of
from dynamo_subclass_fix.tracing.classes import is_users_wrapper

#: Whether torch can fake a wrapper that starts within its storage and is no view.
FAKES_ANY_OFFSET = RELEASE >= (2, 5)


def sparing_buffers(written: Sequence[int], run: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph with a wrapper, 2.4 gives a history to each input that it writes to. Let an alias have that."""

    def on_aliases(*inputs: Any) -> object:
        given = list(inputs)
        for place in written:
            given[place] = inputs[place] if inputs[place].requires_grad else inputs[place].detach()
        return run(*given)

    return on_aliases if written and RELEASE < (2, 5) else run


@contextlib.contextmanager
def holding_traced_fakes() -> Iterator[None]:
    """`make_fx` knows a fake by a weak reference, which a collection clears if only garbage and C++ hold the fake.

    A wrapper's code leaves such garbage, and the graph would then return the fake itself, as a constant.
    """
    held, seams = list[Tensor](), Seams()

    def track(original: Callable[..., None], tensor: Tensor, *args: object, **kwargs: object) -> None:
        held.append(tensor)
        original(tensor, *args, **kwargs)

    if RELEASE < (2, 10):
        seams.wrap(proxy_tensor, "track_tensor", track)
    seams.commit()
    try:
        yield
    finally:
        seams.revert()
        held.clear()


def drop_references_of_guards(output: OutputGraph) -> None:
    """The description of each guard, with a weak reference to its tensor, may be kept after the guard is built."""
    for guard in output.guards:
        guard.obj_weakref = None
        getattr(guard.create_fn, "keywords", {}).pop("value", None)


def guard_metadata(seams: Seams, own_check: Callable[[OutputGraph, Tensor], Check | None]) -> None:
    """Guard a wrapper's metadata with `own_check(output_graph, wrapper)`, or else as torch does from 2.5."""

    def metadata_match(stock: Callable[..., None], builder: GuardBuilder, guard: Guard) -> None:
        check = own_check(builder.check_fn_manager.output_graph, guarded_value(builder, guard))
        if check is None:
            stock(builder, guard)
        else:
            _add(builder, guard, check)

    def METADATA_MATCH(builder: GuardBuilder, guard: Guard) -> None:
        metadata_match(_compare_with_copy, builder, guard)

    def wrap_tensor(original: Callable[..., object], builder: VariableBuilder, value: Tensor) -> object:
        if is_users_wrapper(type(value)):
            install_guard(builder.source.make_guard(METADATA_MATCH))
        return original(builder, value)

    if RELEASE < (2, 5):
        seams.wrap(VariableBuilder, "wrap_tensor", wrap_tensor, ("self", "value"))
    else:
        seams.wrap(GuardBuilder, "TENSOR_SUBCLASS_METADATA_MATCH", metadata_match, ("self", "guard"))


def _compare_with_copy(builder: GuardBuilder, guard: Guard) -> None:
    wrapper = guarded_value(builder, guard)
    traced = copy.deepcopy(metadata_of(wrapper))
    same = getattr(type(wrapper), "__metadata_guard__", lambda a, b: a == b)
    _add(builder, guard, lambda candidate: same(traced, metadata_of(candidate)))


def _add(builder: GuardBuilder, guard: Guard, check: Check) -> None:
    kind = type(guarded_value(builder, guard))
    add_check(builder, guard, lambda value: type(value) is kind and check(value), f"{guard.name} has the same metadata")


def _compute_geometry(
    original: Callable[..., Any], meta: Any, all_args: Sequence[object], *, curr_start_idx: int
) -> object:
    """A graph returns a wrapper's symbolic sizes and then its strides. Torch reads both from the sizes."""
    geometry = size, _ = original(meta, all_args, curr_start_idx=curr_start_idx)
    symbols = sum(length is None for length in meta.outer_size)
    if not (symbols and is_users_wrapper(meta.original_subclass_type)):
        return geometry
    # The sizes are read again, and there may be fewer strides than sizes.
    return size, original(meta, [*all_args[curr_start_idx + symbols :], *size], curr_start_idx=0)[1]


def _has_tensor_in_frame(original: Callable[..., bool], frame: object) -> bool:
    """Dynamo would compile the code of a `__torch_dispatch__` that runs eagerly, where AOTAutograd cannot work."""
    is_within_dispatch = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)
    return not is_within_dispatch and original(frame)


def _is_nested(value: object) -> bool:
    names = inner_names(value) if is_traceable_wrapper_subclass(value) else ()
    return any(is_traceable_wrapper_subclass(getattr(value, name)) for name in names)


def _compile_module(
    original: Callable[..., object], module: torch.nn.Module, inputs: list[object], **options: object
) -> object:
    """Torch unwraps one level only, and a generated kernel that is handed the inner wrapper kills the process."""
    if any(map(_is_nested, (*inputs, *module.parameters(), *module.buffers()))):
        return original(module, inputs, fw_compiler=lambda graph, _: make_boxed_func(graph.forward))
    return original(module, inputs, **options)


def _fakes_of_operands(original: Callable[..., list[object]], operands: Sequence[Any]) -> list[object]:
    """The test for aliasing in `cond` and its kin takes only plain fakes."""
    found: list[object] = []
    for operand in operands:
        fake: Any = getattr(getattr(operand, "node", operand), "meta", {}).get("example_value")
        found += leaves_of(fake) if is_users_wrapper(type(fake)) else original([operand])
    return found


def _storages_of_operand(original: Callable[[Tensor], set[object]], operand: Tensor) -> set[object]:
    """`while_loop` asks for those of every operand, and refuses a wrapper."""
    return set().union(*map(original, leaves_of(operand) if is_users_wrapper(type(operand)) else [operand]))


class _CannotCapture(Exception):
    """Raised before any step of the backward pass has run."""


@torch._dynamo.disable
def _begin_capture(original: Callable[..., object], capture: object, inputs: list[Tensor], *args: object) -> object:
    """Compiled autograd would take a wrapper's inner tensors for constants, and give them its gradient."""
    if (cls := next(filter(is_users_wrapper, map(type, inputs)), None)) is not None:
        refusals.warn_once(cls, "compiled autograd cannot trace a wrapper subclass on this release")
        raise _CannotCapture
    return original(capture, inputs, *args)


@never_a_root_frame
def _run_backward(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    try:
        return original(*args, **kwargs)
    except _CannotCapture:
        pass
    compiled_autograd: Any = importlib.import_module("torch._dynamo.compiled_autograd")
    with compiled_autograd.disable() if RELEASE < (2, 6) else compiled_autograd._disable():
        return original(*args, **kwargs)


def mend_old_releases(seams: Seams) -> None:
    if RELEASE < (2, 10):
        seams.require(proxy_tensor, "track_tensor", ("tensor",))
    if RELEASE < (2, 7):
        capturing = importlib.import_module("torch._dynamo.compiled_autograd").AutogradCompilerInstance
        seams.wrap(capturing, "begin_capture", _begin_capture, ("self", "inputs"))
        seams.wrap(torch.autograd, "_engine_run_backward", _run_backward)
        seams.change(lambda: never_a_root_frame(torch.autograd._engine_run_backward), lambda: None)
    if (2, 8) <= RELEASE < (2, 16):
        seams.wrap(importlib.import_module("torch._higher_order_ops.utils"), "_collect_fake_inputs", _fakes_of_operands)
    if (2, 13) <= RELEASE < (2, 14):
        seams.wrap(torch._dynamo.variables.higher_order_ops, "get_tensor_storages", _storages_of_operand, ("tensor",))
    if (2, 6) <= RELEASE < (2, 12):
        seams.wrap(SubclassCreationMeta, "compute_outer_size_and_stride", _compute_geometry, ("self", "all_args"))
    if RELEASE < (2, 5):
        seams.wrap(convert_frame, "has_tensor_in_frame", _has_tensor_in_frame, ("frame",))
        common = importlib.import_module("torch._dynamo.backends.common")
        seams.wrap(common, "aot_module_simplified", _compile_module, ("mod", "args"))
