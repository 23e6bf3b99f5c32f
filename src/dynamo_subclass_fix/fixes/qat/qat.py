"""Trace fake-quantisers, which Dynamo skips or runs with buffers of the wrong size."""

from __future__ import annotations

import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.source import AttrSource, Source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.nn_module import NNModuleVariable, UnspecializedNNModuleVariable
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize, MovingAveragePerChannelMinMaxObserver

from dynamo_subclass_fix.fixes.qat import buffers, old_releases, unfused
from dynamo_subclass_fix.fixes.qat.old_releases import depends_on_size, guard_value, module_of
from dynamo_subclass_fix.fixes.qat.operators import Recipe
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, Translator, const

_FUSED = FusedMovingAvgObsFakeQuantize.forward.__code__
_UNFUSED = FakeQuantize.forward.__code__
_AO = os.path.dirname(torch.ao.__file__)
_FOLDING = os.path.join(_AO, "nn", "intrinsic", "qat")
_PLAIN_CODE = (
    _FOLDING,
    os.path.join(_AO, "nn", "qat"),
    os.path.join(_AO, "nn", "quantized", "modules", "functional_modules.py"),
    os.path.join(_AO, "quantization", "stubs.py"),
)
_folded_norms: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def install(seams: Seams) -> None:
    # `prepare_qat` attaches its fake-quantisers with these.
    workflow = sys.modules["torch.ao.quantization.quantize"]
    hooks = [seams.require(workflow, name) for name in ("_observer_forward_hook", "_observer_forward_pre_hook")]
    allowed = {_FUSED, *(hook.__code__ for hook in hooks)}

    def is_allowed(code: types.CodeType) -> bool:
        return code in allowed or code.co_filename.startswith(_PLAIN_CODE)

    old_releases.allow_inlining(seams, is_allowed, hooks)
    seams.wrap(InstructionTranslatorBase, "inline_user_function_return", inline, ("self", "fn", "args", "kwargs"))
    old_releases.trace_into_modules(seams, is_traced_into)
    for kind in (NNModuleVariable, UnspecializedNNModuleVariable):
        seams.wrap(kind, GETATTR_HOOK, read_attribute, expects=("self", "tx", "name"))
    skip_code(buffers.observe.__code__)
    # TorchScript compiles `forward` from its source, and never looks at `__call__`.
    seams.add(MovingAveragePerChannelMinMaxObserver, "__call__", buffers.observe)


def inline(
    original: Callable[..., object], tx: Translator, function: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
) -> object:
    code = function.get_code()
    if tx.export or (code is not _FUSED and code is not _UNFUSED):
        return original(tx, function, args, kwargs, *rest, **more)
    module, x = args[0], args[1] if len(args) > 1 else kwargs["X"]
    quantiser = module_of(tx, module)
    if not tx.output.is_root_tracer():
        _refuse(Cause.QUANTISER_IN_SUBGRAPH, quantiser, "it updates its buffers inside a higher-order operator")
    if code is _UNFUSED and (obstacle := unfused.obstacle_in(quantiser)):
        _refuse(Cause.OBSERVER, quantiser, obstacle)
    if any(depends_on_size(tx, buffer) for buffer in buffers.unsized_buffers(quantiser)):
        _refuse(Cause.FRESH_QUANTISER, quantiser, "its first call resizes buffers that have been read")
    if (
        code is _UNFUSED
        and module.source
        and buffers.unsized_buffers(quantiser)
        and buffers.is_not_observing(quantiser)
    ):
        # Eager leaves them empty, and could not resume from a checkpoint with sized ones.
        guard_with(module.source, buffers.is_not_observing, lambda place: f"{place} is not observing")
    else:
        buffers.size_buffers(quantiser, x.as_proxy().node.meta["example_value"].shape)
    if code is _FUSED:
        return original(tx, function, args, kwargs, *rest, **more)
    recipe = unfused.recipe_of(quantiser)
    _guard_recipe(tx, module.source, quantiser, recipe)
    constants = map(const, (recipe.register(), recipe.observer_buffers))
    return original(tx, UserFunctionVariable(unfused.forward), [module, x, *constants], {})


def _guard_recipe(tx: Translator, source: Source | None, quantiser: FakeQuantize, recipe: Recipe) -> None:
    """The graph will also serve other quantisers of this class."""
    if source is None:
        _refuse(Cause.FRESH_QUANTISER, quantiser, "it was made in compiled code")
    observer = AttrSource(source, "activation_post_process")
    guard_value(tx, AttrSource(observer, "__class__"), type(quantiser.activation_post_process))
    for name, value in recipe.observer_settings:
        guard_value(tx, AttrSource(observer, name), value)
    for name in ("is_per_channel", "ch_axis"):
        guard_value(tx, AttrSource(source, name), getattr(quantiser, name))


def is_traced_into(module: torch.nn.Module) -> bool:
    """Left as one node of the graph, such a module would hide its quantisers, and list shared buffers twice."""
    if isinstance(module, FakeQuantize) or _is_folded_norm(module):
        return True
    if not type(module).__module__.startswith("torch.ao."):
        return False
    has_quantiser = any(isinstance(inner, FakeQuantize) for inner in module.modules())
    if has_quantiser and isinstance(norm := module._modules.get("bn"), torch.nn.Module):
        _folded_norms.add(norm)
    return has_quantiser


def _is_folded_norm(module: object) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module in _folded_norms


def _refuse(cause: Cause, quantiser: FakeQuantize, reason: str) -> NoReturn:
    break_graph(cause, f"a {type(quantiser).__name__} has to run outside the graph: {reason}")


def read_attribute(
    original: Callable[..., Any], module: VariableTracker, tx: Translator, name: str, *args: object, **kwargs: object
) -> object:
    """A folded batch norm's statistics are read, and then updated.

    With a break between the two, the first graph cannot know of the update, and its backward would read the new values.
    """
    value = original(module, tx, name, *args, **kwargs)
    if name == "training" and module.source and _is_folded_norm(module_of(tx, module)):
        # `freeze_bn_stats` changes this on the norm alone, where old releases do not look.
        guard_value(tx, AttrSource(module.source, name), value.as_python_constant())
    if name not in ("running_mean", "running_var") or not tx.f_code.co_filename.startswith(_FOLDING):
        return value
    may_break = not (tx.export or tx.output.root_tx.one_graph)
    if not (may_break and torch.is_grad_enabled() and isinstance(value, TensorVariable)):
        return value
    snapshot = torch.ops.dynamo_subclass_fix.snapshot.default
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", snapshot, (value.as_proxy(),), {}))
