"""The patches for quantisation-aware training with `torch.ao.quantization`."""

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.releases import TORCH_FROM_2_1

PATCHES = (
    Patch(
        name="qat",
        cures="a model fresh from prepare_qat_fx or prepare_qat trains in one graph",
        symptom="output with shape [1] doesn't match the broadcast shape [...]\n"
        "inline in skipfiles: FusedMovingAvgObsFakeQuantize.forward\n"
        "Attempted to inline function marked as skipped",
        targets=("torch._dynamo", "torch.ao.quantization"),
        supported={"torch": TORCH_FROM_2_1},
        requires=("overwritten-inputs",),
        upstream="https://github.com/pytorch/pytorch/issues/157998",
    ),
    Patch(
        name="qat-fusion",
        cures="on a CPU, Inductor fuses fake quantisation with the operations around it",
        symptom="eager's fake-quantising kernel is given the whole tensor",
        targets=("torch._inductor.graph", "torch.ao.quantization"),
        needed={"torch": ">=2.4"},  # Older releases compile C++ with flags that change rounding.
        requires=("qat",),
    ),
    Patch(
        name="qat-compiled-model",
        cures="prepare_qat_fx and prepare_fx accept a model that is compiled, whole or in part",
        symptom='Module [OptimizedModule] is missing the required "forward" function',
        targets=("torch.ao.quantization.quantize_fx",),
        supported={"torch": TORCH_FROM_2_1},
    ),
)
