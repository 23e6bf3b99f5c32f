"""Views of a wrapper: those that a rule makes, and those that torch takes for its own use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, fields_of
from dynamo_subclass_fix.torch_api.tensors import leaves_of


def like_base(base: torch.Tensor, make: Callable[[], Any]) -> Any:
    """A view is an inference tensor only if its base is: otherwise they could not share a version counter."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(base.is_inference()):
        return make()


def finish_view(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """Tell torch that the wrappers which a rule returned are views of its first argument."""
    base = args[0]
    views = list(result) if isinstance(result, (list, tuple)) else [result]
    if not isinstance(base, Wrapper) or any(type(view) is not type(base) for view in views):
        return result
    views = like_base(base, lambda: [assemble(type(view), fields_of(view), Geometry.of(view)) for view in views])
    result = views if isinstance(result, (list, tuple)) else views[0]
    # AOTAutograd would remake an output that shares its input's outer storage with as_strided, which no class can
    # pass on to its inner tensors. Those stay views of the input's without its help.
    if any(isinstance(leaf, FunctionalTensor) for leaf in leaves_of(base)):
        return result
    return return_and_correct_aliasing(operator, tuple(args), kwargs, result)


def is_whole(view: torch.Tensor, outer: Geometry) -> bool:
    """Whether a view of `outer.on_meta()` shows the same elements in the same places."""
    return (
        view.dtype == outer.dtype
        and not (view.is_conj() or view.is_neg())
        and view.dim() == len(outer.shape)
        and view.shape == outer.shape
        and view.storage_offset() == 0
        and all(have == want for have, want, length in zip(view.stride(), outer.stride, outer.shape) if length > 1)
    )


def no_view_rule(wrapper: Wrapper, operator: OpOverload) -> NotImplementedError:
    name = type(wrapper).__name__
    return NotImplementedError(
        f"{name} has no rule for the view {operator}, and a view of dense() would not share its memory. "
        f"To read the values, take the view of `.dense()`. To support the view, add "
        f"`{name}.apply_to_inner(torch.ops.{operator})` or a rule with `{name}.implements`."
    )
