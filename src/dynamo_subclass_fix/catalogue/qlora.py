"""Patches for the libraries of the QLoRA stack."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH, UP_TO_NEWEST_TORCH
from dynamo_subclass_fix.patching.patch import Patch

_INTEGRATIONS = "dynamo_subclass_fix.integrations"
_BITSANDBYTES = {"torch": TRACEABLE_TORCH, "bitsandbytes": ">=0.43,<0.51"}

PATCHES: tuple[Patch, ...] = (
    Patch(
        name="peft-forward-hooks",
        cures="A peft model's forward pass is traced through the context manager that it always enters.",
        symptom="'inline in skipfiles: PeftModel._enable_peft_forward_hooks | helper .../contextlib.py'",
        targets=("torch._dynamo", "peft"),
        implementation=f"{_INTEGRATIONS}.peft_forward_hooks",
        supported={"torch": TRACEABLE_TORCH, "peft": "<0.23"},
        needed={"torch": "<2.7", "peft": ">=0.10"},
    ),
    Patch(
        name="peft-dora",
        cures="A DoRA layer on a 4-bit weight is traced, inside a checkpointed region too.",
        symptom="HOP: Unsafe side effect, at `self._dora_cache.clear()`; on a CPU, a graph break in `Params4bit.to`",
        targets=("torch._dynamo", "peft"),
        implementation=f"{_INTEGRATIONS}.peft_dora",
        supported={**_BITSANDBYTES, "peft": "<0.23"},
        needed={"peft": ">=0.18"},
    ),
    Patch(
        name="transformers-input-gradients",
        cures="The hook that gradient checkpointing puts on a frozen embedding is traced.",
        symptom="Unsupported: Tensor.requires_grad_\nreturning intermediate with requires_grad_()",
        targets=("torch._dynamo", "transformers"),
        implementation=f"{_INTEGRATIONS}.input_gradients",
        supported={"torch": TRACEABLE_TORCH},
    ),
    Patch(
        name="transformers-model-output",
        cures="A transformers model's result is built inside the graph.",
        symptom="Unsupported: call_function UserDefinedClassVariable(<class '...BaseModelOutputWithPast'>)",
        targets=("torch._dynamo", "transformers"),
        implementation=f"{_INTEGRATIONS}.model_output",
        supported={"torch": TRACEABLE_TORCH},
        needed={"torch": "==2.4.*"},
    ),
    Patch(
        name="hub-kernels-checkpointing",
        cures="A layer that takes functions from the `kernels` package is traced inside a checkpointed region.",
        symptom="HOP: Unsafe side effect: Attempted to mutate UserDefinedObjectVariable(CompileableContextVar)",
        targets=("torch._dynamo", "kernels._internals.layer.layer"),
        implementation=f"{_INTEGRATIONS}.hub_kernels",
        supported={"torch": f">=2.8,{UP_TO_NEWEST_TORCH}", "kernels": "<0.20"},
        waits_for=("kernels",),
    ),
    Patch(
        name="bitsandbytes-compute-dtype",
        cures="A 4-bit layer chooses its compute dtype before it is traced, so the second step is not compiled again.",
        symptom="A recompilation for `compute_type_is_set`; under checkpointing, 'Mutating a variable not in the "
        "current scope'",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.compute_dtype",
        supported=_BITSANDBYTES,
    ),
    Patch(
        name="bitsandbytes-bias-cast",
        cures="A 4-bit layer whose bias has another dtype than its input is traced.",
        symptom="Could not set tensor of type c10::BFloat16\nFailed to mutate tensor data attribute to different dtype",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.bias_cast",
        supported=_BITSANDBYTES,
    ),
    Patch(
        name="bitsandbytes-cpu-repacking",
        cures="A 4-bit layer that repacks its weight at its first evaluation on a CPU is compiled once.",
        symptom="A graph break or a recompilation at `_convert_weight_packed_for_cpu`",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.cpu_repacking",
        supported=_BITSANDBYTES,
        needed={"bitsandbytes": ">=0.49"},
    ),
    Patch(
        name="bitsandbytes-state-attributes",
        cures="A 4-bit layer that asks its `QuantState` for an optional attribute is traced.",
        symptom="Unsupported: hasattr with custom __getattr__",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.state_attributes",
        supported=_BITSANDBYTES,
        needed={"torch": "==2.4.*", "bitsandbytes": ">=0.50"},
    ),
    Patch(
        name="bitsandbytes-weight-marks",
        cures="Adapters can be merged into, and accelerate can move, quantised weights that have been compiled.",
        symptom="TypeError: Params4bit.__new__() got an unexpected keyword argument '_dynamo_static_input_type'",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.weight_marks",
        supported=_BITSANDBYTES,
        needed={"bitsandbytes": "<0.50"},
    ),
    Patch(
        name="bitsandbytes-backward-memory",
        cures="Compiled training keeps no dequantised 4-bit weight for the backward pass.",
        symptom="A compiled step needs more memory than an eager one: about that of the unquantised weights more.",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.backward_memory",
        supported=_BITSANDBYTES,
        needed={"bitsandbytes": "<0.50"},
    ),
    Patch(
        name="bitsandbytes-cpu-kernels",
        cures="On x86 CPUs, Inductor generates vectorised loops for 4-bit dequantisation and the one-token product.",
        symptom="On a CPU, a compiled 4-bit model spends much of its time in `bitsandbytes::dequantize_4bit`.",
        targets=("torch._inductor.graph", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_4bit.cpu_kernels",
        supported=_BITSANDBYTES,
        needed={"bitsandbytes": ">=0.46,<0.49"},
    ),
)
