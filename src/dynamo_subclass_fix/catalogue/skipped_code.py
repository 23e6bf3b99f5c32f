"""Patches for code that Dynamo skips: quantisation-aware training and output."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH
from dynamo_subclass_fix.patching.patch import Patch

_INTEGRATIONS = "dynamo_subclass_fix.integrations"

PATCHES: tuple[Patch, ...] = (
    Patch(
        name="deferred-output",
        cures="print, warnings.warn, logging and tqdm compile under fullgraph=True, and emit their output on each call",
        symptom="Attempted to call function marked as skipped; Logger not supported for non-export cases",
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.deferred_output.routing",
        supported={"torch": TRACEABLE_TORCH},
    ),
    Patch(
        name="reorderable-logging",
        cures="a function in reorderable_logging_functions can be called from a called function, and with keywords",
        symptom="the message is lost, or 'InliningInstructionTranslator' object has no attribute 'debug_locals'",
        targets=("torch._dynamo",),
        implementation=f"{_INTEGRATIONS}.deferred_output.reorderable",
        supported={"torch": TRACEABLE_TORCH},
    ),
    Patch(
        name="transformers-warning-once",
        cures="transformers' logger.warning_once does not break the graph, and its message appears once",
        symptom="Logger not supported for non-export cases, in a model's forward or loss_function",
        targets=("torch._dynamo", "transformers.utils.logging"),
        implementation=f"{_INTEGRATIONS}.transformers_logging",
        supported={"torch": TRACEABLE_TORCH},
        requires=("deferred-output",),
    ),
)
