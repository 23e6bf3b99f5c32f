"""The patches for accelerate."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES = (
    Patch(
        name="accelerate-device-hooks",
        cures="The hooks with which accelerate moves a layer's arguments to its device are traced.",
        symptom="Unsupported: hasattr ConstDictVariable to",
        targets=("torch._dynamo", "accelerate"),
        needed={"torch": "==2.4.*"},
        upstream="https://github.com/huggingface/accelerate/issues/3000",
    ),
)
