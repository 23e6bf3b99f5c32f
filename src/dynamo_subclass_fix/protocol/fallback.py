"""An operator with no rule computes on `dense()`. What it writes goes through `assign()`, or it raises."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map, tree_map_only

from dynamo_subclass_fix.protocol import schemas
from dynamo_subclass_fix.protocol.views import finish_view, is_whole, like_base, no_view_rule
from dynamo_subclass_fix.protocol.wrapper import Geometry, Wrapper, assemble, fields_of, is_real, laid_out, values_of

aten = torch.ops.aten
Replay = Callable[[torch.Tensor], torch.Tensor]


class PassingView(torch.Tensor):
    """A view with no rule, as torch takes inside `linear`, `matmul` or a backward pass. Users never get one.

    It holds the wrapper and not its values, so what autograd saves stays small and no write can miss the wrapper.
    """

    wrapper: Wrapper
    replay: Replay
    operator: OpOverload

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    @torch._dynamo.disable
    def __torch_dispatch__(cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return fall_back(operator, args, kwargs or {})

    def __repr__(self) -> str:
        return f"<{self.operator} of {type(self.wrapper).__name__}>"


def refuse_passing_views(*values: Any) -> None:
    for value in values:
        if isinstance(value, PassingView):
            raise no_view_rule(value.wrapper, value.operator)


def fall_back(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if schemas.is_composite(operator):
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if schemas.is_view(operator) and isinstance(args[0], (Wrapper, PassingView)):
        return _view(operator, args, kwargs)
    written = [t for t in schemas.written_tensors(operator, args, kwargs) if isinstance(t, (Wrapper, PassingView))]
    if written:
        return _write(operator, args, kwargs, written)
    if operator is aten.set_.source_Tensor:
        raise no_view_rule(_wrapper_behind(args[1]), operator)
    dense_args, dense_kwargs = tree_map(_read, (args, kwargs))
    return operator(*dense_args, **dense_kwargs)


def _wrapper_behind(tensor: Any) -> Wrapper:
    return tensor.wrapper if isinstance(tensor, PassingView) else tensor


def _read(value: Any) -> Any:
    if isinstance(value, PassingView):
        return value.replay(laid_out(values_of(value.wrapper), Geometry.of(value.wrapper)))
    return values_of(value) if isinstance(value, Wrapper) else value


def _view(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    base, rest = args[0], args[1:]
    wrapper = _wrapper_behind(base)
    outer = Geometry.of(wrapper)

    def replay(values: torch.Tensor) -> Any:
        return operator(base.replay(values) if isinstance(base, PassingView) else values, *rest, **kwargs)

    def passing_view(shaped: torch.Tensor, replay: Replay) -> PassingView:
        view = torch.Tensor._make_wrapper_subclass(
            PassingView,
            shaped.shape,
            strides=shaped.stride(),
            storage_offset=shaped.storage_offset(),
            dtype=shaped.dtype,
            device=wrapper.device,
        )
        view.wrapper, view.replay = wrapper, replay
        view.operator = base.operator if isinstance(base, PassingView) else operator
        return view

    def piece(index: int) -> Replay:
        return lambda values: replay(values)[index]

    result = replay(outer.on_meta())
    if not isinstance(result, torch.Tensor):
        return like_base(base, lambda: [passing_view(part, piece(index)) for index, part in enumerate(result)])
    if base is wrapper and is_whole(result, outer):
        return finish_view(operator, args, kwargs, assemble(type(wrapper), fields_of(wrapper), Geometry.of(result)))
    return like_base(base, lambda: passing_view(result, replay))


def _write(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], written: list[Any]) -> Any:
    wrappers = {id(wrapper): wrapper for wrapper in map(_wrapper_behind, written)}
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
    drafts = {key: laid_out(values_of(wrapper).clone(), Geometry.of(wrapper)) for key, wrapper in wrappers.items()}
    originals: dict[int, Any] = {}

    def draft_of(value: Any) -> Any:
        draft = drafts.get(id(_wrapper_behind(value)))
        if draft is None:
            return _read(value)
        draft = value.replay(draft) if isinstance(value, PassingView) else draft
        originals[id(draft)] = value
        return draft

    draft_args, draft_kwargs = tree_map(draft_of, (args, kwargs))
    result = operator(*draft_args, **draft_kwargs)
    if schemas.is_collective(operator):
        _wait_for(result)
    for key, wrapper in wrappers.items():
        _store(wrapper, drafts[key], operator)
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _wait_for(result: Any) -> None:
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        torch.distributed.Work.unbox(work).wait()


def _store(wrapper: Wrapper, values: torch.Tensor, operator: OpOverload) -> None:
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
