"""Trace a `Linear4bit` whose weight FSDP has gathered into a plain tensor.

At each call, the layer then makes a new `Params4bit` to hold its `quant_state`, which a graph cannot do. FSDP drops
that object again, so traced code leaves the weight as it is, and finds the state on the layer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

from bitsandbytes.nn import Linear4bit, Params4bit, modules
from torch._dynamo.variables import TensorVariable, VariableTracker

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, Original, Translator, call_builtin, const


def install(seams: Seams) -> None:
    forward = inspect.unwrap(seams.require(Linear4bit, "forward", expects=("self", "x"))).__code__

    def read(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
        if name == "quant_state" and tx.f_code is forward and not issubclass(tensor.python_type(), Params4bit):
            return call_builtin(tx, getattr, tx.symbolic_locals["self"], const(name))
        return original(tensor, tx, name)

    seams.wrap(modules, "fix_4bit_weight_quant_state_from_module", _restore_state, expects=("module",))
    seams.wrap(TensorVariable, GETATTR_HOOK, read, expects=("self", "tx", "name"))


@never_a_root_frame
def _restore_state(original: Callable[..., None], module: Linear4bit) -> None:
    is_gathered = is_dynamo_tracing() and not isinstance(module.weight, Params4bit)
    if not (is_gathered and getattr(module, "_is_fsdp_managed_module", False) and module.quant_state is not None):
        original(module)
