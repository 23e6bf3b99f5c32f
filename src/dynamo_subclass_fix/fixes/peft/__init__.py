"""The patches for peft."""

from dynamo_subclass_fix.patching.patch import Audience, LibraryCode, Patch
from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH, UP_TO_NEWEST_TORCH

_RELEASES = {"torch": TRACEABLE_TORCH, "peft": "<=0.22.0"}
_DORA, _LORA = "peft.tuners.lora.dora", "peft.tuners.lora.layer"
PATCHES = (
    Patch(
        name="peft-forward-hooks",
        cures="A peft model's forward pass is traced through the context manager that it always enters.",
        symptom="inline in skipfiles: PeftModel._enable_peft_forward_hooks | helper .../contextlib.py",
        targets=("torch._dynamo", "peft"),
        supported=_RELEASES,
        needed={"torch": "<2.7", "peft": ">=0.10"},
        relies_on=(
            LibraryCode("peft.peft_model", "PeftModel._enable_peft_forward_hooks", "2d4043aebdf3"),
            LibraryCode("peft.tuners.lora.model", "LoraModel._enable_peft_forward_hooks", "062c5a83d2b0"),
        ),
        audience=Audience("peft.peft_model", "PeftModel", "a graph break at the start of the forward pass"),
        upstream="https://github.com/pytorch/pytorch/issues/130559",
    ),
    Patch(
        name="peft-dora",
        cures="A DoRA layer on a 4-bit weight is traced, inside a checkpointed region too.",
        symptom="HOP: Unsafe side effect ... _dora_cache\nMutating a variable not in the current scope ... dora.py",
        targets=("torch._dynamo", "peft"),
        supported=_RELEASES,
        needed={"peft": ">=0.18"},
        relies_on=(
            LibraryCode("peft.utils.integrations", "dequantize_module_weight", "ed60e2694c84"),
            LibraryCode(_DORA, "DoraLinearLayer._cache_clear", "a2b2b21f29f0"),
        ),
        audience=Audience(_DORA, "DoraLinearLayer", "graph breaks in each DoRA layer under checkpointing"),
    ),
    Patch(
        name="peft-adalora",
        cures="AdaLoRA's penalty on its adapters is traced.",
        symptom="I.requires_grad = False",
        targets=("torch._dynamo", "peft"),
    ),
    Patch(
        name="peft-target-parameters",
        cures="An adapter on a bare parameter, such as the fused experts of transformers 5, is traced.",
        symptom="register_parametrization\nParamWrapper._activate_lora\nwith self._activate_lora(",
        targets=("torch._dynamo", "peft"),
        supported={"torch": f">=2.5,{UP_TO_NEWEST_TORCH}", "peft": ">=0.22,<=0.22.0"},
        needed={"torch": ">=2.5", "peft": ">=0.17"},
        relies_on=(
            LibraryCode(_LORA, "ParamWrapper.forward", "163e27175aa6"),
            LibraryCode(_LORA, "ParamWrapper._activate_lora", "d5b584b49c13"),
            LibraryCode(_LORA, "ParamWrapper._check_forward_args", "acffa11da0c9"),
        ),
        audience=Audience(_LORA, "ParamWrapper", "graph breaks in each layer that `target_parameters` names"),
    ),
)
