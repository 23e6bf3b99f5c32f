"""Patches that trace tensor subclasses."""

from dynamo_subclass_fix.catalogue.releases import TRACEABLE_TORCH
from dynamo_subclass_fix.patching.patch import Patch

PATCHES = (
    Patch(
        name="subclass-tracing",
        cures="Tensor and Parameter subclasses break the graph, or are traced without their own methods and overrides.",
        symptom="call_method UserDefinedObjectVariable(Params4bit) t\nsilently wrong results",
        targets=("torch._dynamo",),
        implementation="dynamo_subclass_fix.tracing.patch",
        supported={"torch": TRACEABLE_TORCH},
        waits_for=("torch._functorch._aot_autograd.runtime_wrappers",),
    ),
    Patch(
        name="wrapper-subclasses",
        cures="A wrapper subclass cannot have ordinary objects as metadata, or change it, or override `is_contiguous`.",
        symptom="call_function args: TensorVariable() UserDefinedObjectVariable(Recipe)\n"
        "call_function UserDefinedClassVariable\n"
        "Failed to convert args/kwargs to proxy",
        targets=("torch._dynamo",),
        implementation="dynamo_subclass_fix.tracing.wrappers.patch",
        supported={"torch": TRACEABLE_TORCH},
        requires=("subclass-tracing",),
        waits_for=("torch._functorch.aot_autograd",),
    ),
)
