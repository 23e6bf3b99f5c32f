"""Views of a wrapper, and operators with no rule. Those compute on `dense()`, and write through `assign()` or raise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, fields_of, is_real, laid_out, rewrap, values_of
from dynamo_subclass_fix.torch_api import schemas
from dynamo_subclass_fix.torch_api.schemas import Args, OperatorCall
from dynamo_subclass_fix.torch_api.tensors import leaves_of

aten = torch.ops.aten
Result = TypeVar("Result")
Replay = Callable[[Tensor], Tensor]


class PassingView(Tensor):
    """A view with no rule, as torch takes inside `linear`, `matmul` or a backward pass. Users never get one.

    It holds the wrapper and not its values, so what autograd saves stays small and no write can miss the wrapper.
    """

    wrapper: Wrapper
    replay: Replay
    operator: OpOverload

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch._dynamo.disable
    def __torch_dispatch__(cls, operator: OpOverload, types: object, args: Args = (), kwargs: Any = None) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return fall_back(OperatorCall(operator, args, kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.operator} of {type(self.wrapper).__name__}>"


def _like_base(base: Tensor, make: Callable[[], Result]) -> Result:
    """A view is an inference tensor only if its base is: otherwise they could not share a version counter."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(base.is_inference()):
        return make()


def finish_view(call: OperatorCall, result: Any) -> object:
    """Tell torch that the wrappers which a rule returned are views of its first argument."""
    base = call.args[0]
    views = list(result) if isinstance(result, (list, tuple)) else [result]
    if not isinstance(base, Wrapper) or any(type(view) is not type(base) for view in views):
        return result
    views = _like_base(base, lambda: [rewrap(view) for view in views])
    result = views if isinstance(result, (list, tuple)) else views[0]
    # AOTAutograd would remake an output that shares its input's outer storage with as_strided, which no class can
    # pass on to its inner tensors. Those stay views of the input's without its help.
    if any(isinstance(leaf, FunctionalTensor) for leaf in leaves_of(base)):
        return result
    return return_and_correct_aliasing(call.operator, tuple(call.args), call.kwargs, result)


def _is_whole(view: Tensor, outer: Geometry) -> bool:
    """Whether a view of `outer.on_meta()` shows the same elements in the same places."""
    return (
        view.dtype == outer.dtype
        and not (view.is_conj() or view.is_neg())
        and view.dim() == len(outer.shape)
        and view.shape == outer.shape
        and view.storage_offset() == 0
        and all(have == want for have, want, length in zip(view.stride(), outer.stride, outer.shape) if length > 1)
    )


def _no_view_rule(wrapper: Wrapper, operator: OpOverload) -> NotImplementedError:
    name = type(wrapper).__name__
    return NotImplementedError(
        f"{name} has no rule for the view {operator}, and a view of dense() would not share its memory. "
        f"To read the values, take the view of `.dense()`. To support the view, add "
        f"`{name}.apply_to_inner(torch.ops.{operator})` or a rule with `{name}.implements`."
    )


def refuse_passing_views(*values: object) -> None:
    for value in values:
        if isinstance(value, PassingView):
            raise _no_view_rule(value.wrapper, value.operator)


def fall_back(call: OperatorCall) -> object:
    operator, args, kwargs = call
    if schemas.is_composite(operator):
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if schemas.is_view(operator) and isinstance(args[0], (Wrapper, PassingView)):
        return _view(call)
    written = [t for t in call.written_tensors() if isinstance(t, (Wrapper, PassingView))]
    if written:
        return _write(call, written)
    if operator is aten.set_.source_Tensor:
        raise _no_view_rule(_wrapper_behind(args[1]), operator)
    return call.run_on(_read)


def _wrapper_behind(tensor: Any) -> Wrapper:
    return tensor.wrapper if isinstance(tensor, PassingView) else tensor


def _read(value: object) -> object:
    if isinstance(value, PassingView):
        return value.replay(laid_out(values_of(value.wrapper), value.wrapper))
    return values_of(value) if isinstance(value, Wrapper) else value


def _view(call: OperatorCall) -> object:
    operator, (base, *rest), kwargs = call
    wrapper = _wrapper_behind(base)
    outer = Geometry.of(wrapper)

    def replay(values: Tensor) -> Any:
        return operator(base.replay(values) if isinstance(base, PassingView) else values, *rest, **kwargs)

    def passing_view(shaped: Tensor, replay: Replay) -> PassingView:
        size, strides, offset = shaped.shape, shaped.stride(), shaped.storage_offset()
        view = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            PassingView, size, strides=strides, storage_offset=offset, dtype=shaped.dtype, device=wrapper.device
        )
        view.wrapper, view.replay = wrapper, replay
        view.operator = base.operator if isinstance(base, PassingView) else operator
        return view

    def piece(index: int) -> Replay:
        return lambda values: replay(values)[index]

    result = replay(outer.on_meta())
    if not isinstance(result, Tensor):
        return _like_base(base, lambda: [passing_view(part, piece(index)) for index, part in enumerate(result)])
    if base is wrapper and _is_whole(result, outer):
        return finish_view(call, rewrap(wrapper, Geometry.of(result)))
    return _like_base(base, lambda: passing_view(result, replay))


def _write(call: OperatorCall, written: Sequence[Tensor]) -> object:
    operator, wrappers = call.operator, {id(wrapper): wrapper for wrapper in map(_wrapper_behind, written)}
    # DistributedDataParallel starts by sending every weight, even a frozen one, the values that rank 0 has.
    may_change_nothing = operator is aten.copy_.default or schemas.is_collective(operator)
    for wrapper in wrappers.values():
        if schemas.changes_geometry(operator):
            raise NotImplementedError(
                f"{operator} would change the shape or strides of a {type(wrapper).__name__} in place. "
                "Use the operator without the underscore."
            )
        if not hasattr(wrapper, "assign") and not (may_change_nothing and is_real(wrapper)):
            raise _no_write_rule(wrapper, operator)
    drafts = {key: laid_out(values_of(wrapper).clone(), wrapper) for key, wrapper in wrappers.items()}
    originals: dict[int, object] = {}

    def draft_of(value: object) -> object:
        draft = drafts.get(id(_wrapper_behind(value)))
        if draft is None:
            return _read(value)
        draft = value.replay(draft) if isinstance(value, PassingView) else draft
        originals[id(draft)] = value
        return draft

    result = call.run_on(draft_of)
    work = result[-1] if isinstance(result, tuple) and result else result
    if schemas.is_collective(operator) and work is not None:
        torch.distributed.Work.unbox(work).wait()
    for key, wrapper in wrappers.items():
        _store(wrapper, drafts[key], operator)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _store(wrapper: Wrapper, values: Tensor, operator: OpOverload) -> None:
    name = type(wrapper).__name__
    if values.shape != wrapper.shape:
        raise RuntimeError(f"{operator} cannot resize a {name} from {tuple(wrapper.shape)} to {tuple(values.shape)}")
    if not hasattr(wrapper, "assign"):
        if not torch.equal(values, values_of(wrapper)):
            raise _no_write_rule(wrapper, operator)
        return
    before = fields_of(wrapper)
    wrapper.assign(values)
    rebound = [field for field, value in fields_of(wrapper).items() if value is not before[field]]
    if rebound:
        wrapper.__dict__.update(before)
        raise RuntimeError(
            f"{name}.assign() rebinds `{rebound[0]}`, which neither views nor compiled code would see. "
            f"Write into the inner tensors, as in `self.{rebound[0]}.copy_(...)`."
        )


def _no_write_rule(wrapper: Wrapper, operator: OpOverload) -> NotImplementedError:
    name = type(wrapper).__name__
    return NotImplementedError(
        f"{name} has no rule for {operator}, which writes in place, and a write to dense() would be lost. "
        f"Define `{name}.assign(self, values)` to store new values in the inner tensors, or add a rule with "
        f"`{name}.implements(torch.ops.{operator})`."
    )
