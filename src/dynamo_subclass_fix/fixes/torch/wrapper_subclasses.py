"""Let a wrapper subclass have ordinary objects as metadata, change them, and have methods of its own.

This is every place where the package `tracing.wrappers` steps into Dynamo.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.variables import SuperVariable, TensorVariable, UserDefinedClassVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import inner_names, metadata_of
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, HASATTR_HOOK, Original, native_callable_trackers
from dynamo_subclass_fix.tracing.backward.wrappers import assume_metadata_stays
from dynamo_subclass_fix.tracing.boundary.arguments import attach_assumptions
from dynamo_subclass_fix.tracing.classes import is_users_wrapper, overridden_names
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.wrappers import attributes, calls, inner_tensors, metadata
from dynamo_subclass_fix.tracing.wrappers.old_releases import guard_metadata, mend_old_releases
from dynamo_subclass_fix.tracing.wrappers.snapshots import defeats_comparison, is_record, objects_within, snapshot

_CALL = ("self", "tx", "args", "kwargs")


def _wrap_tensor(original: Original, builder: VariableBuilder, value: Tensor) -> VariableTracker:
    if not is_users_wrapper(type(value)) or builder.tx.output.export:
        return original(builder, value)
    try:
        for name in inner_names(value):
            getattr(value, name)
    except AttributeError as error:  # as in the frame of an `__init__` that runs after a graph break
        break_graph(Cause.WRAPPER_UNFINISHED, f"a {type(value).__name__} cannot be flattened: {error}")
    try:
        tracker = original(builder, value)
    except TypeError as error:
        if overridden_names(type(value)).isdisjoint(("size", "stride")):
            raise
        break_graph(Cause.WRAPPER_SIZE, f"torch asks a {type(value).__name__} for one dimension: {error}")
    metadata.note_input(builder.tx, value, builder.source)
    return tracker


def _metadata_check(output: OutputGraph, wrapper: Tensor) -> Callable[[Tensor], bool] | None:
    """None where comparing the metadata with a deep copy of it, as torch does, is right."""
    kind, traced = type(wrapper), metadata_of(wrapper)
    if not is_users_wrapper(kind) or hasattr(kind, "__metadata_guard__") or not defeats_comparison(traced):
        return None
    content, state = snapshot(traced), existing_state(output)
    # AOTAutograd compares a gradient's metadata with the traced one by `==`, so then an equal object will not do.
    is_pinned = state is not None and state.returns_trainable_wrapper

    def records(context: object) -> list[int]:
        return [id(part) for part in objects_within(context) if is_record(part)]

    def check(candidate: Tensor) -> bool:
        context = metadata_of(candidate)
        return snapshot(context) == content and (not is_pinned or records(context) == records(traced))

    return check


def install(seams: Seams) -> None:
    seams.wrap(VariableBuilder, "wrap_tensor", _wrap_tensor, ("self", "value"))
    guard_metadata(seams, _metadata_check)
    mend_old_releases(seams)
    seams.wrap(UserDefinedClassVariable, "call_function", calls.construct, _CALL)
    for tracker in native_callable_trackers():
        seams.wrap(tracker, "call_function", calls.call_builtin_on_wrapper, _CALL)
    seams.wrap(TensorVariable, "call_method", calls.call_method, ("self", "tx", "name", "args", "kwargs"))
    seams.wrap(TensorVariable, GETATTR_HOOK, attributes.get_attribute, ("self", "tx", "name"))
    seams.wrap(TensorVariable, HASATTR_HOOK, attributes.has_attribute, ("self", "tx", "name"))
    seams.wrap(SuperVariable, GETATTR_HOOK, attributes.get_inherited, ("self", "tx", "name"))
    seams.wrap(TensorVariable, "specialize", calls.describe_tensor, ("value",))
    seams.wrap(SubgraphTracer, "create_proxy", metadata.refresh_arguments, ("self", "kind", "target", "args", "kwargs"))
    for hook in (metadata.prepare_results, inner_tensors.check_for_writes, assume_metadata_stays):
        seams.wrap(OutputGraph, "compile_subgraph", hook, ("self", "tx"))
    seams.wrap(OutputGraph, "call_user_compiler", attach_assumptions, ("self", "gm"))
    seams.wrap(PyCodegen, "__call__", metadata.generate, ("self", "value"))
