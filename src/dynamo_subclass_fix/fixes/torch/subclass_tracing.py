"""Trace Tensor and Parameter subclasses as eager runs them.

This leads to every place where the package `tracing` steps into Dynamo.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._dynamo import codegen, convert_frame, source, symbolic_convert
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    BuiltinVariable,
    ConstDictVariable,
    LazyVariableTracker,
    NestedUserFunctionVariable,
    NNModuleVariable,
    SuperVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import runtime_wrappers

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import settle_doubts
from dynamo_subclass_fix.torch_api.trackers import (
    GETATTR_HOOK,
    key_wrapper,
    modules_that_run_fakes,
    native_callable_trackers,
)
from dynamo_subclass_fix.tracing.backward import activations
from dynamo_subclass_fix.tracing.boundary import arguments, inputs, outputs, subgraphs
from dynamo_subclass_fix.tracing.boundary.carried import holds_no_constant, keep_closure_unread, search_unread
from dynamo_subclass_fix.tracing.boundary.uncompiled import compile_or_keep, compile_or_skip
from dynamo_subclass_fix.tracing.dispatch import calls, data, failures, plain, stale_facts
from dynamo_subclass_fix.tracing.dispatch.unrecorded import apply_unrecorded
from dynamo_subclass_fix.tracing.inherited.old_releases import mend_inherited_faults
from dynamo_subclass_fix.tracing.old_releases import mend_old_releases
from dynamo_subclass_fix.tracing.python import hooks
from dynamo_subclass_fix.tracing.python.builtin_calls import refuse_ordering
from dynamo_subclass_fix.tracing.state import clean_up, start_over_if_ours
from dynamo_subclass_fix.tracing.wrappers.overrides import keep_dispatch_disabled

_CALL = ("self", "tx", "args", "kwargs")
_METHOD_CALL = ("self", "tx", "name", "args", "kwargs")
_SUBSCRIPT_SLOTS = {
    "__getitem__": ("mp_subscript_impl", "sq_item_impl"),
    "__setitem__": ("mp_ass_subscript_impl", "sq_ass_item_impl"),
    "__contains__": ("sq_contains", "sq_contains_impl"),
}


def install(seams: Seams) -> None:
    seams.require(VariableBuilder, "wrap_tensor", ("self", "value"))
    seams.wrap(VariableBuilder, "_wrap", inputs.wrap_value, ("self", "value"))
    if hasattr(VariableBuilder, "mark_static_input"):
        seams.wrap(VariableBuilder, "mark_static_input", inputs.mark_static, ("self", "value", "guard"))
    seams.wrap(OutputGraph, "register_attr_or_module", inputs.register_attribute, ("self", "target"))
    mend_old_releases(seams)
    mend_inherited_faults(seams)
    seams.wrap(symbolic_convert.InstructionTranslatorBase, "call_function", start_over_if_ours, ("self", "fn"))

    for special, slots in _SUBSCRIPT_SLOTS.items():
        for slot in filter(vars(TensorVariable).__contains__, slots):
            seams.wrap(TensorVariable, slot, functools.partial(hooks.call_slot_of_plain, special), ("self", "tx"))
    seams.wrap(SuperVariable, GETATTR_HOOK, hooks.super_getattr, ("self", "tx", "name"))
    seams.wrap(SuperVariable, "call_method", hooks.super_call_method, _METHOD_CALL)
    seams.wrap(UserDefinedObjectVariable, "call_method", hooks.look_up_function, _METHOD_CALL)
    seams.wrap(LazyVariableTracker, "realize_all", hooks.realize_all, ("value",))
    seams.wrap(BuiltinVariable, "_call_min_max_binary", refuse_ordering, ("self", "tx", "a", "b"))
    seams.wrap(key_wrapper(), "__init__", hooks.wrap_key, ("self", "vt"))
    seams.wrap(ConstDictVariable, "__contains__", search_unread, ("self", "vt"))
    hooks.precede_instructions(seams)
    for tracker in native_callable_trackers():
        seams.wrap(tracker, "call_function", calls.intercept, _CALL)
    _route_comparisons(seams)
    seams.wrap(TensorVariable, "call_method", calls.call_plain_method, _METHOD_CALL)
    for read in (data.read_plain_view, stale_facts.read_attribute):
        seams.wrap(TensorVariable, GETATTR_HOOK, read, ("self", "tx", "name"))
    for apply in (apply_unrecorded, stale_facts.apply_function):
        seams.wrap(AutogradFunctionVariable, "call_apply", apply, _CALL)
    seams.wrap(TensorVariable, "method_attr_data", data.read_plain_data, ("self", "tx"))
    seams.wrap(TensorVariable, "method_attr__version", data.read_plain_version, ("self", "tx"))
    if hasattr(TensorVariable, "method_attr_retain_grad"):
        seams.wrap(TensorVariable, "method_attr_retain_grad", activations.read_method, ("self", "tx"))
    seams.wrap(NNModuleVariable, "call_function", calls.call_module, _CALL)
    subgraphs.wrap_operators(seams)
    for hook in (plain.refuse_unmodelled_use, keep_dispatch_disabled):
        seams.wrap(SubgraphTracer, "create_proxy", hook, ("self", "kind", "target", "args", "kwargs"))

    for module in modules_that_run_fakes():
        seams.wrap(module, "get_fake_value", failures.fake_result, ("node", "tx"))

    seams.wrap(PyCodegen, "__call__", outputs.generate, ("self", "value"))
    if hasattr(codegen, "_contains_unrealized_lazy_constant"):
        seams.wrap(codegen, "_contains_unrealized_lazy_constant", holds_no_constant, ("value",))
    seams.wrap(source.TensorPropertySource, "reconstruct", arguments.load_size, ("self", "codegen"))
    seams.wrap(source.AttrSource, "reconstruct", arguments.load_attribute, ("self", "codegen"))
    if hasattr(NestedUserFunctionVariable, "_get_function_impl"):
        seams.wrap(NestedUserFunctionVariable, "get_function", keep_closure_unread, ("self",))
    for ending in (outputs.end_graph, settle_doubts):
        seams.wrap(OutputGraph, "compile_subgraph", ending, ("self", "tx"))
    for wrapper in (compile_or_keep, arguments.call_backend, arguments.attach_assumptions):
        seams.wrap(OutputGraph, "call_user_compiler", wrapper, ("self", "gm"))
    merger = seams.require(runtime_wrappers, "AOTSyntheticBaseWrapper")
    seams.wrap(merger, "post_compile", arguments.merge_overlapping_inputs, ("self", "compiled_fn"))
    seams.wrap(convert_frame, "_compile", compile_or_skip, ("code",))
    seams.wrap(OutputGraph, "cleanup", clean_up, ("self",))


def _route_comparisons(seams: Seams) -> None:
    """The table holds methods that were bound when torch was imported, so they miss a wrap of the class."""
    handlers = seams.require(symbolic_convert, "compare_op_handlers")
    for symbol, handler in handlers.items():
        if hasattr(handler, "__self__"):

            def late_bound(*args: object, tracker: Any = handler.__self__) -> object:
                return tracker.call_function(*args)

            seams.set_item(handlers, symbol, late_bound)
