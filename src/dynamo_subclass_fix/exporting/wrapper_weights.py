"""Shows export a model whose weights are the inner tensors of its wrappers, which its `forward` puts together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dynamo_subclass_fix.exporting.errors import ExportError
from dynamo_subclass_fix.exporting.lowering import Lowering, rebuilder
from dynamo_subclass_fix.protocol.conversion import WeightSlot, slots_in
from dynamo_subclass_fix.torch_api.tensors import inner_names, is_flattenable
from dynamo_subclass_fix.tracing.classes import is_users_wrapper


class _Unpacked(NamedTuple):
    slot: WeightSlot
    names: list[str]
    rebuild: Callable[[Iterator[Tensor]], Tensor]


def named_leaves(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if not is_flattenable(tensor):
        yield name, tensor
        return
    for field in inner_names(tensor):
        if isinstance(inner := getattr(tensor, field), Tensor):
            yield from named_leaves(f"{name}_{field}", inner)


def _unpack(slot: WeightSlot, plain: dict[int, Tensor], undo: contextlib.ExitStack) -> _Unpacked:
    """`plain` has what stands for each inner tensor so far, so that tied weights stay tied."""
    table, module = slot.table, slot.module
    undo.callback(table.update, dict(table))
    undo.callback(table.clear)
    wrapper = table.pop(slot.name)
    leaves = dict(named_leaves(slot.name, wrapper))
    for name, leaf in leaves.items():
        if hasattr(module, name):
            raise ExportError(f"a {type(module).__name__} has an attribute `{name}`, the name that a field would get.")
        is_parameter = table is module._parameters
        table[name] = plain.setdefault(id(leaf), nn.Parameter(leaf.detach(), False) if is_parameter else leaf)
    return _Unpacked(slot, list(leaves), rebuilder(wrapper))


@contextlib.contextmanager
def lowered(model: nn.Module) -> Iterator[Lowering]:
    """The model is as it was afterwards."""
    mode, call, plain = Lowering(), model._call_impl, dict[int, Tensor]()
    slots = {(id(slot.table), slot.name): slot for _, slot in slots_in(model) if is_users_wrapper(type(slot.tensor))}

    def lowering_call(*args: Any, **kwargs: Any) -> object:
        """It goes round the model's own hooks too."""
        with contextlib.ExitStack() as steps, mode:
            for slot, names, rebuild in weights:
                vars(slot.module)[slot.name] = rebuild(getattr(slot.module, name) for name in names)
                steps.callback(vars(slot.module).pop, slot.name)
            result = call(*args, **kwargs)
        for each in tree_leaves(result):
            if is_users_wrapper(type(each)):
                raise ExportError(f"it returns a {type(each).__name__}. Return its values or its fields.")
        return result

    with contextlib.ExitStack() as undo:
        weights = [_unpack(slot, plain, undo) for slot in slots.values()]
        own, name = vars(model), "_compiled_call_impl"  # `Module.__call__` prefers this to its usual way.
        undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
        own[name] = lowering_call
        yield mode
