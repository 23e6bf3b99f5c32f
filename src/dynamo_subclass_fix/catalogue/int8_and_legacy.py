"""Patches for int8 models, and for bitsandbytes before 0.46."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH
from dynamo_subclass_fix.patching.patch import Patch

_INTEGRATIONS = "dynamo_subclass_fix.integrations"

PATCHES: tuple[Patch, ...] = (
    Patch(
        name="bitsandbytes-legacy-kernels",
        cures="The 4-bit and blockwise kernels that bitsandbytes calls through ctypes stay in the graph.",
        symptom="Graph breaks at `data_ptr`, `c_void_p` and `c_int` in bitsandbytes/functional.py",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_legacy",
        supported={"torch": TRACEABLE_TORCH, "bitsandbytes": ">=0.43"},
        needed={"bitsandbytes": "<0.46"},
    ),
    Patch(
        name="bitsandbytes-int8",
        cures="A frozen `Linear8bitLt`, outliers included, is one operator in a graph that is compiled once.",
        symptom="dynamic shape operator: bitsandbytes.int8_vectorwise_quant; a recompilation for `weight.CB`",
        targets=("torch._dynamo", "bitsandbytes"),
        implementation=f"{_INTEGRATIONS}.bnb_int8.layer",
        supported={"torch": TRACEABLE_TORCH, "bitsandbytes": "<0.51"},
        needed={"bitsandbytes": ">=0.45"},
    ),
    Patch(
        name="accelerate-device-hooks",
        cures="The hooks with which accelerate moves a layer's arguments to its device are traced.",
        symptom="Unsupported: hasattr ConstDictVariable to",
        targets=("torch._dynamo", "accelerate"),
        implementation=f"{_INTEGRATIONS}.accelerate_hooks",
        supported={"torch": TRACEABLE_TORCH},
        needed={"torch": "==2.4.*"},
    ),
    Patch(
        name="model-output-from-dict",
        cures="A `ModelOutput` that is made from a dict, as accelerate's device hooks do, has the dict's fields.",
        symptom="Inside compiled code, `model(**batch).loss` is a dict of all the outputs.",
        targets=("torch._dynamo", "transformers"),
        implementation=f"{_INTEGRATIONS}.model_output_from_dict",
        supported={"torch": TRACEABLE_TORCH},
        needed={"torch": "<2.7"},
    ),
)
