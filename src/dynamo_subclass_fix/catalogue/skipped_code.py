"""Patches for code that Dynamo skips: quantisation-aware training and output."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH, UP_TO_NEWEST_TORCH
from dynamo_subclass_fix.patching.patch import Patch

_INTEGRATIONS = "dynamo_subclass_fix.integrations"
_QAT_TORCH = f">=2.1,{UP_TO_NEWEST_TORCH}"

PATCHES: tuple[Patch, ...] = (
    Patch(
        name="deferred-output",
        cures="print, warnings.warn, logging and tqdm compile under fullgraph=True, and emit their output on each call",
        symptom="builtin: print\n"
        "Failed to trace builtin operator\n"
        "Attempted to call function marked as skipped\n"
        "Logger not supported for non-export cases",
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
    Patch(
        name="overwritten-inputs",
        cures="backward sees the old value of a buffer that forward reads and then updates",
        symptom="wrong gradients under Inductor, or: modified by an inplace operation",
        targets=("torch._functorch.partitioners",),
        implementation=f"{_INTEGRATIONS}.overwritten_inputs",
        supported={"torch": _QAT_TORCH},
        waits_for=("torch._dynamo", "torch._functorch.aot_autograd"),
    ),
    Patch(
        name="qat",
        cures="a model fresh from prepare_qat_fx or prepare_qat trains in one graph",
        symptom="output with shape [1] doesn't match the broadcast shape [64]\n"
        "inline in skipfiles: FusedMovingAvgObsFakeQuantize.forward\n"
        "Attempted to inline function marked as skipped",
        targets=("torch._dynamo", "torch.ao.quantization"),
        implementation=f"{_INTEGRATIONS}.qat.tracing",
        supported={"torch": _QAT_TORCH},
    ),
    Patch(
        name="qat-compiled-model",
        cures="prepare_qat_fx and prepare_fx accept a model that is compiled, whole or in part",
        symptom='Module [OptimizedModule] is missing the required "forward" function',
        targets=("torch.ao.quantization.quantize_fx",),
        implementation=f"{_INTEGRATIONS}.qat.compiled_model",
        supported={"torch": _QAT_TORCH},
    ),
)
