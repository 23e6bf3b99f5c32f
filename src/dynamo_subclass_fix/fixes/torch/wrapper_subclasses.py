"""Guard what a wrapper subclass's own code reads, trace its methods and its metadata, and never crash on it.

This is every place where the package `tracing.wrappers` steps into Dynamo.
"""

from __future__ import annotations

import torch
from torch._dynamo import convert_frame
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.variables import SuperVariable, TensorVariable, UserDefinedClassVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.meta_utils import MetaTensorDescriber

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.trackers import (
    GETATTR_HOOK,
    HASATTR_HOOK,
    modules_that_run_fakes,
    native_callable_trackers,
)
from dynamo_subclass_fix.tracing.backward.wrappers import assume_wrappers_stay
from dynamo_subclass_fix.tracing.boundary.arguments import attach_assumptions
from dynamo_subclass_fix.tracing.wrappers import attributes, calls, compiling, inner_tensors, inputs, metadata
from dynamo_subclass_fix.tracing.wrappers.control_flow import pass_inner_tensors
from dynamo_subclass_fix.tracing.wrappers.frames import is_worth_compiling
from dynamo_subclass_fix.tracing.wrappers.meeting import swap_tensors
from dynamo_subclass_fix.tracing.wrappers.old_releases import guard_metadata, mend_old_releases

_CALL = ("self", "tx", "args", "kwargs")


def install(seams: Seams) -> None:
    seams.wrap(VariableBuilder, "wrap_tensor", inputs.wrap_tensor, ("self", "value"))
    seams.wrap(MetaTensorDescriber, "describe_tensor", inputs.describe_for_faking, ("self", "t"))
    guard_metadata(seams, inputs.metadata_check)
    seams.wrap(convert_frame, "has_tensor_in_frame", is_worth_compiling, ("frame",))
    seams.wrap(torch.utils, "swap_tensors", swap_tensors, ("t1", "t2"))
    mend_old_releases(seams)
    seams.wrap(UserDefinedClassVariable, "call_function", calls.construct, _CALL)
    for tracker in native_callable_trackers():
        seams.wrap(tracker, "call_function", calls.call_builtin_on_wrapper, _CALL)
    seams.wrap(TensorVariable, "call_method", calls.call_method, ("self", "tx", "name", "args", "kwargs"))
    seams.wrap(TensorVariable, GETATTR_HOOK, attributes.get_attribute, ("self", "tx", "name"))
    seams.wrap(TensorVariable, HASATTR_HOOK, attributes.has_attribute, ("self", "tx", "name"))
    seams.wrap(SuperVariable, GETATTR_HOOK, attributes.get_inherited, ("self", "tx", "name"))
    seams.wrap(TensorVariable, "specialize", calls.describe_tensor, ("value",))
    for hook in (pass_inner_tensors, metadata.refresh_arguments):
        seams.wrap(SubgraphTracer, "create_proxy", hook, ("self", "kind", "target", "args", "kwargs"))
    for module in modules_that_run_fakes():
        seams.wrap(module, "get_fake_value", compiling.fake_result, ("node", "tx"))
    for ending in (
        compiling.end_graph,
        metadata.prepare_results,
        inner_tensors.check_for_writes,
        assume_wrappers_stay,
    ):
        seams.wrap(OutputGraph, "compile_subgraph", ending, ("self", "tx"))
    for wrapper in (compiling.call_backend, attach_assumptions):
        seams.wrap(OutputGraph, "call_user_compiler", wrapper, ("self", "gm"))
    seams.wrap(PyCodegen, "__call__", metadata.generate, ("self", "value"))
