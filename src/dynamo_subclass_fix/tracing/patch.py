"""The `subclass-tracing` patch: every place where we step into Dynamo."""

from __future__ import annotations

from typing import Any

from torch._dynamo import source, symbolic_convert, variables
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import runtime_wrappers

from dynamo_subclass_fix.compat.guards import keep_shape_guards_from_overrides
from dynamo_subclass_fix.compat.objects import let_tensors_answer_hasattr
from dynamo_subclass_fix.compat.trackers import let_torch_functions_be_compiled, native_callable_trackers
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.tracing import (
    arguments,
    calls,
    inputs,
    instructions,
    modules,
    outputs,
    plain,
    subgraphs,
    tracker_hooks,
)
from dynamo_subclass_fix.tracing.state import clean_up, existing_state
from dynamo_subclass_fix.tracing.wrappers.overrides import keep_dispatch_disabled

_CALL = ("self", "tx", "args", "kwargs")


def install(seams: Seams) -> None:
    seams.require(VariableBuilder, "wrap_tensor", ("self", "value"))
    seams.wrap(VariableBuilder, "_wrap", inputs.wrap_value, ("self", "value"))
    if hasattr(VariableBuilder, "mark_static_input"):
        seams.wrap(VariableBuilder, "mark_static_input", inputs.mark_static, ("self", "value", "guard"))
    seams.wrap(OutputGraph, "register_attr_or_module", inputs.register_attribute, ("self", "target"))
    keep_shape_guards_from_overrides(seams, _has_met_a_subclass)
    let_tensors_answer_hasattr(seams, _has_met_a_subclass)

    let_torch_functions_be_compiled(seams)
    tracker_hooks.install(seams)
    instructions.install(seams)
    for tracker in native_callable_trackers():
        seams.wrap(tracker, "call_function", calls.intercept, _CALL)
    _route_comparisons(seams)
    seams.wrap(
        variables.TensorVariable, "call_method", calls.call_plain_method, ("self", "tx", "name", "args", "kwargs")
    )
    seams.wrap(variables.NNModuleVariable, "call_function", modules.call_module, _CALL)
    subgraphs.install(seams)
    for hook in (plain.refuse_unmodelled_use, keep_dispatch_disabled):
        seams.wrap(SubgraphTracer, "create_proxy", hook, ("self", "kind", "target", "args", "kwargs"))

    seams.wrap(PyCodegen, "__call__", outputs.generate, ("self", "value"))
    seams.wrap(source.TensorPropertySource, "reconstruct", arguments.load_size, ("self", "codegen"))
    seams.wrap(source.AttrSource, "reconstruct", arguments.load_attribute, ("self", "codegen"))
    seams.wrap(OutputGraph, "call_user_compiler", arguments.call_backend, ("self", "gm"))
    merger = seams.require(runtime_wrappers, "AOTSyntheticBaseWrapper")
    seams.wrap(merger, "post_compile", arguments.merge_overlapping_inputs, ("self", "compiled_fn"))
    seams.wrap(OutputGraph, "cleanup", clean_up, ("self",))


def _has_met_a_subclass(output: Any) -> bool:
    return existing_state(output) is not None


def _route_comparisons(seams: Seams) -> None:
    """The table holds methods that were bound when torch was imported, so they miss a wrap of the class."""
    handlers = seams.require(symbolic_convert, "compare_op_handlers")
    for symbol, handler in handlers.items():
        if hasattr(handler, "__self__"):

            def late_bound(*args: Any, tracker: Any = handler.__self__) -> Any:
                return tracker.call_function(*args)

            seams.set_item(handlers, symbol, late_bound)
