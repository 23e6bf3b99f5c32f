"""Faults of old releases that only get in the way once subclasses are traced. Each fix knows its releases."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules, variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.guards import guard_instance_entry
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.trackers import Translator, const, is_a, pending_writes
from dynamo_subclass_fix.tracing.state import has_met_a_subclass


def let_torch_functions_be_compiled(seams: Seams) -> None:
    """Up to 2.6, `torch.compile(F.relu)` trips an assertion where it should give the function a frame to trace."""

    def check(original: Callable[..., bool], obj: Any, is_inlined_call: bool = False) -> bool:
        is_function = isinstance(obj, types.FunctionType) and not is_inlined_call
        return (is_function and trace_rules.lookup(obj) is variables.TorchInGraphFunctionVariable) or original(
            obj, is_inlined_call
        )

    if RELEASE < (2, 7):
        seams.wrap(trace_rules, "check", check, ("obj", "is_inlined_call"))


def keep_shape_guards_from_overrides(seams: Seams) -> None:
    """Shape guards call `x.size()` in Python. From 2.6 torch turns `__torch_function__` off around every guard."""

    def add_guard(original: Callable[..., None], builder: Any, parts: list[str], *args: Any, **kwargs: Any) -> None:
        if not parts or not has_met_a_subclass(builder.check_fn_manager.output_graph):
            return original(builder, parts, *args, **kwargs)
        names = kwargs.pop("closure_vars", None) or (args[1] if len(args) > 1 else torch._dynamo.guards.CLOSURE_VARS)
        check = eval(f"lambda L: ({') and ('.join(parts)})", {**names, "G": builder.scope["G"]})

        def quiet_check(frame_locals: object) -> bool:
            with torch._C.DisableTorchFunctionSubclass():
                return check(frame_locals)

        return original(builder, ["___check(L)"], args[0], {"___check": quiet_check}, *args[2:], **kwargs)

    if RELEASE < (2, 6):
        expected = ("self", "code_parts", "verbose_code_parts", "closure_vars")
        seams.wrap(GuardBuilder, "add_python_lambda_leaf_guard_to_root", add_guard, expected)


def let_tensors_answer_hasattr(seams: Seams) -> None:
    """2.4 breaks the graph at `hasattr(tensor, name)`, with which overrides tell their own arguments from others."""

    def call_hasattr(original: Callable[..., Any], tensor: Any, tx: Translator, name: str) -> VariableTracker:
        if not has_met_a_subclass(tx.output):
            return original(tensor, tx, name)
        if hasattr(tensor.python_type(), name):
            return const(True)
        if name in (writes := pending_writes(tx, tensor)):
            return const(not is_a(writes[name], variables.DeletedVariable))
        if tensor.source is None:
            fake = tensor.as_proxy().node.meta["example_value"]
            return const(hasattr(fake, "__tensor_flatten__") and name in vars(fake))
        real = value_in(tx, tensor.source)
        guard_instance_entry(tensor.source, name, present=name in vars(real))
        return const(name in vars(real))

    if RELEASE < (2, 5):
        seams.wrap(variables.TensorVariable, "call_hasattr", call_hasattr, ("self", "tx", "name"))
