"""Laws on what a wrapper says about itself."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dynamo_subclass_fix.protocol import TraceableTensor
from dynamo_subclass_fix.protocol.metadata import own_attributes, tensors_within
from dynamo_subclass_fix.testing import observing
from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.observing import content, difference, distance, magnitude, picture
from dynamo_subclass_fix.testing.programs import EVERY_READ, Program, attempt
from dynamo_subclass_fix.testing.subject import Case
from dynamo_subclass_fix.torch_api.introspection import equals_its_copy
from dynamo_subclass_fix.torch_api.tensors import is_flattenable

# A rule may quantise its other operands or its result, so only an error as large as the values proves it wrong.
_RULE_TOLERANCE = 0.3


def _wrapper(case: Case, *, flattenable: bool = False) -> Any:
    x = case.make()
    if not observing.is_wrapper(x):
        raise NotApplicable("it has no __torch_dispatch__, so it is not a wrapper")
    if flattenable and not is_flattenable(x):
        raise NotApplicable("it lacks the flatten protocol")
    return x


def _rebuilt(x: Any, change: Callable[[Tensor], Tensor]) -> Any:
    names, context = x.__tensor_flatten__()
    inner = {name: getattr(x, name) for name in names}
    inner = {name: change(value) if isinstance(value, Tensor) else value for name, value in inner.items()}
    return type(x).__tensor_unflatten__(inner, context, x.shape, x.stride())


def _moved(tensor: Tensor) -> Tensor:
    """The same values and layout in other memory."""
    return _rebuilt(tensor, _moved) if is_flattenable(tensor) else copy.deepcopy(tensor.detach())


@law(
    "Unflattening what `__tensor_flatten__` returns gives the same tensor.",
    cure="Put all state other than inner tensors in the context, and pass all of it back in `__tensor_unflatten__`. "
    "For a class without these methods, call `TraceableTensor.adopt(cls)`.",
)
def flatten_round_trip(case: Case) -> None:
    x = _wrapper(case)
    if not is_flattenable(x):
        raise Broken(f"{type(x).__name__} lacks __tensor_flatten__ or __tensor_unflatten__, so it cannot be compiled")
    names, _ = x.__tensor_flatten__()
    for name in names:
        if not isinstance(name, str) or getattr(x, name, None) is None:
            raise Broken(f"__tensor_flatten__ lists {name!r}, which is not the name of a tensor attribute")
    y = _rebuilt(x, lambda inner: inner)
    seen = difference(picture(y), picture(x))
    if seen is None and y.stride() != x.stride():
        seen = f"the strides are {y.stride()}, not {x.stride()}"
    if seen := seen or observing.content_difference(y, x):
        raise Broken(f"after the round trip, {seen}")
    rebuilt = observing.data_of([getattr(y, name) for name in names])
    for where, data in observing.data_of([getattr(x, name) for name in names]).items():
        if data.layout == torch.strided and not observing.shares_memory(data, rebuilt[where]):
            raise Broken("__tensor_unflatten__ copies or recomputes an inner tensor, and must only wrap them")


@law(
    "Every tensor that the wrapper holds is named by `__tensor_flatten__`, or is derived from those that are.",
    cure="Make it an attribute of its own and list its name in `__tensor_flatten__`. "
    "Compiled code treats anything else as a constant, or loses it.",
)
def inner_tensors_declared(case: Case) -> None:
    x = _wrapper(case, flattenable=True)
    names, _ = x.__tensor_flatten__()

    def undeclared(wrapper: Tensor) -> dict[str, Tensor]:
        others = {name: value for name, value in own_attributes(wrapper).items() if name not in names}
        return dict(found for name, value in others.items() for found in tensors_within(value, f"x.{name}"))

    held = undeclared(x)
    rebuilt = undeclared(_rebuilt(x, _moved)) if held else {}
    for where, tensor in held.items():
        if rebuilt.get(where) is tensor or difference(picture(rebuilt.get(where)), picture(tensor)):
            raise Broken(f"{where} is a tensor, and __tensor_flatten__ lists only {list(names)}")


@law(
    "The flatten context holds no tensor, and equals a copy of itself.",
    cure="Keep to numbers, strings, tuples, enums and dataclasses, or define `__eq__` on your own types. "
    "Dynamo's guard compares the context with a deep copy on every call.",
)
def metadata_comparable(case: Case) -> None:
    x = _wrapper(case, flattenable=True)
    _, context = x.__tensor_flatten__()
    if hasattr(x, "__metadata_guard__"):
        if not x.__metadata_guard__(copy.deepcopy(context), x.__tensor_flatten__()[1]):
            raise Broken("__metadata_guard__ rejects the tensor's own context")
        return
    for where, _ in tensors_within(context, "context"):
        raise Broken(f"{where} is a tensor")
    if not equals_its_copy(context):
        raise Broken(f"the context {context!r} does not equal a deep copy of itself")
    if x.__tensor_flatten__()[1] != context:
        raise Broken("two calls of __tensor_flatten__ give different contexts")


@law(
    "The wrapper's shape, strides and dtype are those of the values that operators get from it.",
    cure="Pass the true size, `strides=` and `dtype=` to `_make_wrapper_subclass`. "
    "Autograd and the compiler believe the wrapper.",
)
def outer_matches_content(case: Case) -> None:
    x = _wrapper(case)
    shape, operands = tuple(x.shape), observing.operands_of(x)
    results = [attempt(read, x) for read in (torch.sin, torch.clone)]
    results = [result for result in results if isinstance(result, Tensor)]
    contents = content(x)
    if not contents and not results:
        raise NotApplicable("no operator shows its values")
    for values in [*([] if operands else contents), *results]:
        if values.shape != shape:
            raise Broken(f"x.shape is {shape}, but its values have shape {tuple(values.shape)}")
    for values in [*operands, *(results if x.is_floating_point() else [])]:
        if values.dtype != x.dtype:
            raise Broken(f"x.dtype is {x.dtype}, but its values are {values.dtype}")
    inner = [tensor for _, tensor in tensors_within(own_attributes(x))]
    for values in operands:
        # An inner tensor may be smaller than the wrapper if the class leaves it to broadcasting.
        is_broadcast = values.dim() == x.dim() and all(have in (want, 1) for have, want in zip(values.shape, shape))
        if not is_broadcast:
            raise Broken(f"x.shape is {shape}, but its values have shape {tuple(values.shape)}")
        is_stored = values.shape == shape and any(values is tensor for tensor in inner)
        if is_stored and any(a != b for a, b, length in zip(values.stride(), x.stride(), shape) if length > 1):
            _check_reshape(x, values)


def _check_reshape(x: Tensor, values: Tensor) -> None:
    """Wrong strides do harm once the class passes views on, since torch picks views by the strides."""
    flat = attempt(lambda: x.reshape(-1))
    refuses_views = isinstance(getattr(flat, "error", None), NotImplementedError)
    is_misled = not isinstance(flat, Tensor) and not refuses_views and "view size is not" in str(flat.error)
    made_contiguous = attempt(lambda: observing.operands_of(x.contiguous()))
    stays_strided = isinstance(made_contiguous, list) and any(not v.is_contiguous() for v in made_contiguous)
    if is_misled or (stays_strided and not isinstance(x, TraceableTensor)):
        raise Broken(f"x.stride() is {x.stride()}, but the tensor that it hands to operators has {values.stride()}")


@law(
    "An operator gives about the same values on a `TraceableTensor` as on its `dense()`.",
    cure="Correct the rule for this operator. `apply_to_inner` suits only operators that commute with `dense()`.",
    programs=[EVERY_READ],
)
def rules_match_dense(case: Case, program: Program) -> None:
    x = case.make()
    if not isinstance(x, TraceableTensor):
        raise NotApplicable("it is not a TraceableTensor")
    for step in program.steps:
        one_step, operands = Program((step,)).fit(copy.deepcopy(x.detach()))
        if not one_step.steps or not isinstance(x, TraceableTensor):
            continue
        want = one_step.function()(x.dense().clone(), *operands)
        result = one_step.function()(x, *operands)
        (got, *_) = content(result.dense() if isinstance(result, TraceableTensor) else result) or [want]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise Broken(f"{step}: {difference({'the result': got}, {'the result': want})}")
        (want,) = content(want)[:1]
        # Sums cancel, so the inputs set the scale where the result is small.
        scale = max(magnitude(want), *(magnitude(p) * magnitude(content(x)[0]) for p in operands), 0)
        if distance(got, want) > _RULE_TOLERANCE * scale + 1e-3:
            raise Broken(f"{step} is off by up to {distance(got, want):.3g}, among values up to {scale:.3g}")
        x = x if program.side_by_side else result
