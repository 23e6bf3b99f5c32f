"""Tracing into modules and into torch's skipped functions, which differs much between torch 2.1 and later releases."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection
from typing import Any

import torch._dynamo
from torch._dynamo import variables
from torch._dynamo.source import Source
from torch._dynamo.symbolic_convert import InliningInstructionTranslator

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.release import RELEASE
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator


def trace_into_modules(seams: Seams, is_chosen: Callable[[torch.nn.Module], bool]) -> None:
    """Trace the Python of the chosen modules, as is the default from 2.5. Before, each of torch's is one node."""

    def check(original: Callable[..., bool], cls: type, module: object) -> bool:
        return original(cls, module) or (isinstance(module, torch.nn.Module) and is_chosen(module) and _is_compiling())

    tracker = torch._dynamo.mutation_guard.GenerationTracker
    if isinstance(tracker, type):  # It became an object when tracing into modules had long been the only way.
        seams.wrap(tracker, "check", check, expects=("obj",))


def _is_compiling() -> bool:
    """Whether Dynamo is tracing, and not for export."""
    if RELEASE < (2, 2):
        context = torch._guards.TracingContext.get()
        return context is not None and not context.fake_mode.allow_non_fake_inputs
    tx = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return tx is not None and not tx.export


def module_of(tx: Translator, variable: Any) -> Any:
    if isinstance(variable, variables.NNModuleVariable):
        return tx.output.get_submodule(variable.module_key)
    return variable.value


def depends_on_size(tx: Translator, tensor: torch.Tensor) -> bool:
    """Whether the trace already depends on this real tensor's size."""
    if any(tensor is registered for registered in tx.output.nn_modules.values()):
        return True
    return tensor in tx.output.side_effects


def guard_value(tx: Translator, source: Source, value: object) -> None:
    builder = torch._dynamo.guards.GuardBuilder
    if RELEASE < (2, 4):  # These drop the guards on whatever was reached through a module.
        source = torch._dynamo.source.NotNNModuleSource(source)  # type: ignore[attr-defined]
    guard = source.make_guard(builder.CONSTANT_MATCH if isinstance(value, (int, float, str)) else builder.ID_MATCH)
    if RELEASE < (2, 2):
        tx.output.guards.add(guard)
    else:
        torch._dynamo.guards.install_guard(guard)


def allow_inlining(seams: Seams, is_allowed: Callable[[types.CodeType], bool], functions: Collection[object]) -> None:
    """Let Dynamo trace calls into skipped code. Unlike its lists of files, this compiles no frame of that code alone.

    `functions` are those that are reached as values, not as methods.
    """

    def check_inlineable(original: Callable[..., object], function: Any) -> object:
        if not is_allowed(function.get_code()):
            return original(function)
        if RELEASE < (2, 2):
            return None
        rules = getattr(torch._dynamo, "skipfiles" if RELEASE < (2, 3) else "trace_rules")
        return rules.SkipResult(False, "allowed by dynamo_subclass_fix")

    def call_skipped(
        original: Callable[..., object], skipped: Any, tx: Translator, args: Arguments, kwargs: Keywords
    ) -> object:
        if tx.export or not any(skipped.value is function for function in functions):
            return original(skipped, tx, args, kwargs)
        return variables.UserFunctionVariable(skipped.value, source=skipped.source).call_function(tx, args, kwargs)

    if RELEASE < (2, 2):
        skipped_function = seams.require(variables, "TorchVariable")
    elif RELEASE < (2, 3):
        skipped_function = seams.require(variables.misc, "SkipFilesVariable")
    else:
        skipped_function = variables.SkipFunctionVariable
    seams.wrap(InliningInstructionTranslator, "check_inlineable", check_inlineable, expects=("func",))
    seams.wrap(skipped_function, "call_function", call_skipped, expects=("self", "tx", "args", "kwargs"))
