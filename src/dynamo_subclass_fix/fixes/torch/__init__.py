"""The patches for torch itself."""

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.releases import TORCH_FROM_2_1, UP_TO_NEWEST_TORCH

PATCHES = (
    Patch(
        name="subclass-tracing",
        cures="Tensor and Parameter subclasses break the graph, or are traced without their own methods and overrides.",
        symptom="call_method UserDefinedObjectVariable(Params4bit)\nsilently wrong results\n"
        "Multiple dispatch failed ... _AnalyzeCustomOpInputOutputMode",
        waits_for=("torch._functorch._aot_autograd.runtime_wrappers",),
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1578",
    ),
    Patch(
        name="wrapper-subclasses",
        cures="What a wrapper subclass's code reads is guarded, and it may have any metadata, gradient and alias.",
        symptom="call_function args: TensorVariable() UserDefinedObjectVariable(Recipe)\n"
        "call_function UserDefinedClassVariable\n"
        "Failed to convert args/kwargs to proxy",
        requires=("subclass-tracing",),
        waits_for=("torch._functorch.aot_autograd",),
        upstream="https://github.com/pytorch/pytorch/issues/133858",
    ),
    Patch(
        name="subclass-export",
        cures="`torch.export` takes a model with subclass weights, which stay packed in the program.",
        symptom="the program ignores the weight's class",
        targets=("torch._dynamo", "torch.export._trace"),
        needed={"torch": ">=2.6"},
        requires=("subclass-tracing",),
    ),
    Patch(
        name="disallow-in-graph-message",
        cures="The error from `disallow_in_graph` on a plain function says what to use instead.",
        symptom="disallow_in_graph is expected to be used on an already allowed callable",
        supported={"torch": UP_TO_NEWEST_TORCH},
        needed={"torch": ">=2.1"},
    ),
    Patch(
        name="hidden-error-message",
        cures="An error whose first argument is not a string, such as a `KeyError` for a tuple, reaches the user.",
        symptom='TypeError: can only concatenate tuple (not "str") to tuple',
        supported={"torch": ">=2.0"},
        needed={"torch": "<2.1"},
    ),
    Patch(
        name="parameter-attribute-guards",
        cures="Compiled code notices when an attribute of a module's parameter or buffer changes.",
        symptom="silently wrong results after an attribute of a parameter has changed",
        needed={"torch": ">=2.5,<2.12,!=2.7.*,!=2.8.*"},
        upstream="https://github.com/pytorch/pytorch/issues/139476",
    ),
    Patch(
        name="inductor-removed-operations",
        cures="Inductor compiles a backward pass that has a dead operation, as that of quantisation-aware training.",
        symptom="KeyError: 'op...'",
        targets=("torch._inductor.scheduler",),
        supported={"torch": UP_TO_NEWEST_TORCH},
        needed={"torch": "==2.7.*"},
    ),
    Patch(
        name="concurrent-calls",
        cures="One thread may call compiled code while another thread compiles.",
        symptom="Detected that you are using FX to symbolically trace a dynamo-optimized function",
        needed={"torch": "<2.14"},
        upstream="https://github.com/pytorch/pytorch/issues/126024",
    ),
    Patch(
        name="deferred-output",
        cures="print, warnings.warn, logging and tqdm compile under fullgraph=True, and emit their output on each call",
        symptom="builtin: print\nFailed to trace builtin operator\n"
        "Attempted to call function marked as skipped\n"
        "Logger not supported for non-export cases",
        upstream="https://github.com/pytorch/pytorch/issues/93739",
    ),
    Patch(
        name="reorderable-logging",
        cures="a function in reorderable_logging_functions can be called from a called function, and with keywords",
        symptom="the message is silently lost\n'InliningInstructionTranslator' object has no attribute 'debug_locals'",
        requires=("deferred-output",),
        upstream="https://github.com/pytorch/pytorch/pull/190840",
    ),
    Patch(
        name="overwritten-inputs",
        cures="backward sees the old value of a buffer that forward reads and then updates",
        symptom="wrong gradients under Inductor\nmodified by an inplace operation",
        targets=("torch._functorch.partitioners",),
        supported={"torch": TORCH_FROM_2_1},
        waits_for=("torch._dynamo", "torch._functorch.aot_autograd"),
        upstream="https://github.com/pytorch/pytorch/pull/197039",
    ),
)
