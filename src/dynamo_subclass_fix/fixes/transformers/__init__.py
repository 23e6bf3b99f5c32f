"""The patches for transformers."""

from dynamo_subclass_fix.patching.patch import Patch

PATCHES = (
    Patch(
        name="transformers-warning-once",
        cures="transformers' logger.warning_once does not break the graph, and its message appears once",
        symptom="Logger not supported for non-export cases\na graph break at logger.warning_once",
        targets=("torch._dynamo", "transformers.utils.logging"),
        requires=("deferred-output",),
        upstream="https://github.com/pytorch/pytorch/issues/132635",
    ),
    Patch(
        name="transformers-input-gradients",
        cures="The hook that gradient checkpointing puts on a frozen embedding is traced.",
        symptom="Unsupported ... Tensor.requires_grad_\nreturning intermediate with requires_grad_()",
        targets=("torch._dynamo", "transformers"),
        upstream="https://github.com/pytorch/pytorch/issues/170487",
    ),
    Patch(
        name="transformers-model-output",
        cures="A transformers model's result is built inside the graph.",
        symptom="Unsupported: call_function UserDefinedClassVariable(<class '...BaseModelOutput...'>)",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": "==2.4.*"},
    ),
    Patch(
        name="model-output-from-dict",
        cures="A `ModelOutput` that is made from a dict, as accelerate's device hooks do, has the dict's fields.",
        symptom="output.loss is a dict of all the outputs",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": "<2.7"},
    ),
)
