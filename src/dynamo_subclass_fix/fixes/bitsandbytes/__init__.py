"""The patches for bitsandbytes."""

import functools

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.releases import BITSANDBYTES_RELEASES, TRACEABLE_TORCH

_patch = functools.partial(Patch, targets=("torch._dynamo", "bitsandbytes"), supported=BITSANDBYTES_RELEASES)
PATCHES = (
    _patch(
        name="bitsandbytes-compute-dtype",
        cures="A 4-bit layer chooses its compute dtype before it is traced, so the second step is not compiled again.",
        symptom="Recompiling function ... compute_type_is_set\nMutating a variable ... set_compute_type",
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1184",
    ),
    _patch(
        name="bitsandbytes-bias-cast",
        cures="A 4-bit layer whose bias has another dtype than its input is traced.",
        symptom="Could not set tensor of type c10::BFloat16\nFailed to mutate tensor data attribute to different dtype",
        upstream="https://github.com/pytorch/pytorch/issues/152162",
    ),
    _patch(
        name="bitsandbytes-cpu-repacking",
        cures="A 4-bit layer that repacks its weight at its first evaluation on a CPU is compiled once.",
        symptom="Recompiling function ... ['weight']' size mismatch\nA must be a vector with leading dimensions of 1\n"
        "`bitsandbytes::gemv_4bit` would be given only the values of a Params4bit",
        needed={"bitsandbytes": ">=0.49"},
    ),
    _patch(
        name="bitsandbytes-state-attributes",
        cures="A 4-bit layer that asks its `QuantState` for an optional attribute is traced.",
        symptom="Unsupported: hasattr with custom __getattr__",
        needed={"torch": "==2.4.*", "bitsandbytes": ">=0.50"},
    ),
    _patch(
        name="bitsandbytes-weight-marks",
        cures="Adapters can be merged into, and accelerate can move, quantised weights that have been compiled.",
        symptom="__new__() got an unexpected keyword argument '_dynamo_static_input_type'",
        needed={"bitsandbytes": "<0.50"},
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1900",
    ),
    _patch(
        name="bitsandbytes-backward-memory",
        cures="Compiled training keeps no dequantised 4-bit weight for the backward pass.",
        symptom="a compiled step needs more memory than an eager one, as it keeps the dequantised weights",
        needed={"bitsandbytes": "<0.50"},
    ),
    _patch(
        name="bitsandbytes-cpu-kernels",
        cures="On x86 CPUs, Inductor generates vectorised loops for 4-bit dequantisation and the one-token product.",
        symptom="compiled code is slow in bitsandbytes::dequantize_4bit",
        targets=("torch._inductor.graph", "bitsandbytes"),
        needed={"bitsandbytes": ">=0.46,<0.49"},
        upstream="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1789",
    ),
    _patch(
        name="bitsandbytes-legacy-kernels",
        cures="The 4-bit and blockwise kernels that bitsandbytes calls through ctypes stay in the graph.",
        symptom="unsupported builtin None._SimpleCData.__new__\nct.c_void_p(A...data_ptr())",
        supported={"torch": TRACEABLE_TORCH, "bitsandbytes": ">=0.43"},
        needed={"bitsandbytes": "<0.46"},
        upstream="https://github.com/pytorch/pytorch/issues/128095",
    ),
    _patch(
        name="bitsandbytes-int8",
        cures="A frozen `Linear8bitLt`, outliers included, is one operator in a graph that is compiled once.",
        symptom="dynamic shape operator: bitsandbytes.int8_vectorwise_quant\n"
        "Dynamic shape operator ... bitsandbytes.int8_vectorwise_quant\nan int8 layer is compiled again\n"
        "`data` of a Int8Params is assigned, and the backward pass needs that tensor",
        supported={"torch": TRACEABLE_TORCH, "bitsandbytes": "<0.51"},
        needed={"bitsandbytes": ">=0.45"},
    ),
)
