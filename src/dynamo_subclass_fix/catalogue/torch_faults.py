"""Patches for faults of the compiler that any program can meet."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH, UP_TO_NEWEST_TORCH
from dynamo_subclass_fix.patching.patch import Patch

_INTEGRATIONS = "dynamo_subclass_fix.integrations"

PATCHES: tuple[Patch, ...] = (
    Patch(
        name="disallow-in-graph-message",
        cures="The error from `disallow_in_graph` on a plain function says what to use instead.",
        symptom="disallow_in_graph is expected to be used on an already allowed callable",
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.disallow_in_graph",
        supported={"torch": UP_TO_NEWEST_TORCH},
        needed={"torch": ">=2.1"},
    ),
    Patch(
        name="hidden-error-message",
        cures="An error whose first argument is not a string, such as a `KeyError` for a tuple, reaches the user.",
        symptom='TypeError: can only concatenate tuple (not "str") to tuple',
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.hidden_error",
        supported={"torch": ">=2.0"},
        needed={"torch": "<2.1"},
    ),
    Patch(
        name="parameter-attribute-guards",
        cures="Compiled code notices when an attribute of a module's parameter or buffer changes.",
        symptom="Silently wrong results, as with bitsandbytes' int8 layers from the second step on.",
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.parameter_guards",
        supported={"torch": TRACEABLE_TORCH},
        needed={"torch": ">=2.5,<2.12,!=2.7.*,!=2.8.*"},
    ),
    Patch(
        name="inductor-removed-operations",
        cures="Inductor compiles a backward pass that has a dead operation, as that of quantisation-aware training.",
        symptom="InductorError: KeyError: 'op19', in `get_fused_node`",
        targets=("torch._inductor.scheduler",),
        implementation=f"{_INTEGRATIONS}.removed_operations",
        supported={"torch": UP_TO_NEWEST_TORCH},
        needed={"torch": "==2.7.*"},
    ),
    Patch(
        name="concurrent-calls",
        cures="One thread may call compiled code while another thread compiles.",
        symptom="Detected that you are using FX to symbolically trace a dynamo-optimized function",
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.concurrent_calls",
        supported={"torch": TRACEABLE_TORCH},
        needed={"torch": "<2.14"},
    ),
)
