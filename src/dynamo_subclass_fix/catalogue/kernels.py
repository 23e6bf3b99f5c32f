"""Patches for code that uses raw pointers."""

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
        needed={"torch": ">=2.5,<2.7"},
    ),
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
