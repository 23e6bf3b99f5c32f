"""The patches for transformers."""

from dynamo_subclass_fix.patching.patch import Audience, LibraryCode, Patch
from dynamo_subclass_fix.patching.releases import TRACEABLE_TORCH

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
        symptom="Unsupported ... Tensor.requires_grad_\nreturning intermediate with requires_grad_()\n"
        "output.requires_grad_(True)\nposition_bias.requires_grad = True",
        targets=("torch._dynamo", "transformers"),
        upstream="https://github.com/pytorch/pytorch/issues/170487",
    ),
    Patch(
        name="transformers-idioms",
        cures="The Python that newer releases of transformers use is traced on older releases of torch.",
        symptom="has no attribute 'is_exporting'\nco_varnames\nnon-function or method super: <method 'get'\n"
        "custom dict: call_method unimplemented\n_PerLayerConfigView\n__func__ [UnspecializedNNModuleVariable",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": "==2.6.*"},  # transformers 5 is not supported on older releases.
    ),
    Patch(
        name="transformers-layer-configs",
        cures="transformers 5 makes its cache inside the graph.",
        symptom="zip(layer_types, layer_configs)",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": ">=2.6,<2.9"},
    ),
    Patch(
        name="transformers-block-caches",
        cures="Quantised blocks that are compiled one by one share their graphs in `generate`.",
        symptom="Recompiling function ... layer_idx",
        targets=("torch._dynamo", "transformers"),
        requires=("subclass-tracing",),
        supported={"torch": TRACEABLE_TORCH, "transformers": "<=5.27.1"},
        needed={"torch": ">=2.5"},  # Before, modules never share a graph.
        relies_on=(LibraryCode("transformers.cache_utils", "Cache.update", "ac62cefbe56a"),),
        audience=Audience("transformers.cache_utils", "Cache", "a compilation for each block in `generate`"),
    ),
    Patch(
        name="transformers-regular-expressions",
        cures="The search with which transformers 4.46 and 4.47 find a model's loss function is traced.",
        symptom="re.findall(loss_groups",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": "<2.13"},
    ),
    Patch(
        name="transformers-repeated-hooks",
        cures="Switching checkpointing on again, as TRL's DPOTrainer does at each step, compiles nothing anew.",
        symptom="Recompiling function ... _forward_hooks\nthe embedding has ... hooks that do the same",
        targets=("torch._dynamo", "transformers.modeling_utils"),
    ),
    Patch(
        name="transformers-layer-drop",
        cures="A model with layer drop, such as OPT, BART or Whisper, is one graph where that probability is 0.",
        symptom="Dynamic control flow ... dropout_probability\nData-dependent ... dropout_probability",
        targets=("torch._dynamo", "transformers"),
    ),
    Patch(
        name="transformers-problem-type",
        cures="A classifier chooses its `problem_type` while it is traced, so the second step is not compiled again.",
        symptom="builtin: setattr ... problem_type\nRecompiling function ... problem_type",
        targets=("torch._dynamo", "transformers"),
        needed={"torch": ">=2.6"},  # Older releases may not guard on a configuration, so there the break must stay.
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
