"""A model with plain subclass weights as a module over plain tensors, by way of the graph that `torch.compile` makes.

Export turns a weight into a fake without its class and its attributes, and so cannot run such a model's own code.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import Unsupported
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from dynamo_subclass_fix.exporting.errors import ExportError
from dynamo_subclass_fix.protocol.conversion import slots_in
from dynamo_subclass_fix.protocol.metadata import tensors_within
from dynamo_subclass_fix.torch_api.refusals import summary_of
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.tensors import is_flattenable, leaves_of, storages_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.state import IS_FOR_EXPORT, SWITCHES_GRAD_MODE

#: Among the flattened arguments, the position of a tensor and one of its dimensions.
Dimension = tuple[int, int]
_CONFIG: Any = torch._dynamo.config


def _call(model: nn.Module, args: Any, kwargs: Any) -> object:
    return model(*args, **kwargs)


def _layout(tensor: Tensor) -> object:
    with torch._C.DisableTorchFunction():
        leaves = leaves_of(tensor)
        return [(*storages_of(leaf), leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves]


class _Recorder:
    """A backend that keeps the graph, what it takes for granted of the sizes, and the tensors of its one call."""

    def __init__(self, arguments: Sequence[object], dynamic: Collection[Dimension]) -> None:
        self._arguments, self.dynamic = arguments, list(dynamic)
        self.graph: GraphModule | None = None
        self.inputs: Sequence[Any] = ()
        self.outputs: Sequence[Any] = ()

    def __call__(self, graph: GraphModule, _: object) -> Callable[..., object]:
        tx = Translator.current_tx()
        tracked = (each for each in tx.output.tracked_fakes if isinstance(each.fake, Tensor))
        fakes: dict[int, Any] = {id(value_in(tx, each.source)): each.fake for each in tracked}
        self.dynamic = [(at, dim) for at, dim in self.dynamic if id(self._arguments[at]) in fakes]
        sizes = [fakes[id(self._arguments[at])].size(dim) for at, dim in self.dynamic]
        for node in graph.graph.nodes:
            if getattr(node.target, "__name__", None) == "_get_data_attr":  # Export would not record it.
                node.target = torch.detach
        graph.recompile()
        self.graph, self.shape_env = graph, tx.output.shape_env
        self.has_lost_grad_modes = bool(SWITCHES_GRAD_MODE.peek(tx.output))
        self.size_guards = self.shape_env.produce_guards_expression(sizes, ignore_static=False) if sizes else None
        self.symbols = {str(size): dimension for size, dimension in zip(sizes, self.dynamic)}
        return self._run

    def _run(self, *inputs: object) -> object:
        """Export must not change the model, so the graph gets copies. It must run, as the model may keep a result."""
        assert self.graph is not None
        with torch._C.DisableTorchFunctionSubclass():
            self.inputs, self.copies = inputs, tree_map_only(Tensor, _copy, inputs)
        self.outputs = self.graph(*self.copies)
        return self.outputs


def _copy(tensor: Tensor) -> Tensor:
    return tensor if is_flattenable(tensor) else Tensor._make_subclass(Tensor, tensor).clone()


def _record(model: nn.Module, args: Any, kwargs: Any, dynamic: Collection[Dimension]) -> tuple[Any, Any, object]:
    # Dynamo keeps its marks on the tensors, and its graphs on the code.
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    call = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    arguments = tree_flatten((args, kwargs))[0]
    for at, dim in dynamic:
        torch._dynamo.maybe_mark_dynamic(arguments[at], dim)
    recorder, token = _Recorder(arguments, dynamic), IS_FOR_EXPORT.set(True)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=()), _CONFIG.patch(specialize_float=True):
            result = torch.compile(call, backend=recorder, fullgraph=True, dynamic=False)(model, args, kwargs)
    except Unsupported as error:
        refusal = getattr(error, "refusal", None)
        reason = summary_of(error) if refusal is None else refusal.happened
        raise ExportError(f"it is not one graph: {reason}. `explain` shows the place.") from error
    finally:
        IS_FOR_EXPORT.reset(token)
    if recorder.graph is None:
        raise ExportError("it computes nothing.")
    return recorder, arguments, result


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor that a module holds by any route, with the module's path and a name. Its own weights come first."""
    for path, module in model.named_modules():
        weights = {**module._parameters, **module._buffers}
        others = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        seen = (
            set(map(id, model.modules())) if any(type(each) is not nn.Parameter for each in weights.values()) else None
        )
        yield from ((path, name, weight) for name, weight in weights.items() if weight is not None)
        held = {**others, **{name: vars(weight) for name, weight in weights.items() if weight is not None}}
        for name, value in held.items() if seen is not None else ():
            for route, tensor in tensors_within(value, name, seen):
                yield path, re.sub(r"\W+", "_", route).strip("_"), tensor


def _keep(
    module: nn.Module, path: str, name: str, tensor: Tensor, weight: Tensor, is_frozen: bool
) -> Callable[[], Tensor]:
    for step in filter(None, path.split(".")):
        module = module._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
    plain = tensor if is_flattenable(tensor) else Tensor._make_subclass(Tensor, tensor)
    if isinstance(weight, nn.Parameter):
        module._parameters[name] = nn.Parameter(plain, requires_grad=weight.requires_grad and not is_frozen)
    else:
        module._buffers[name] = plain
    return functools.partial(getattr, module, name)


def captured(model: nn.Module, args: Any, kwargs: Any, dynamic: Collection[Dimension]) -> nn.Module:
    """It takes and returns what the model does, and holds the tensors that the graph reads, under like names."""
    buffers = {key: (slot, slot.tensor) for key, slot in slots_in(model) if slot.table is slot.module._buffers}
    try:
        recorder, arguments, result = _record(model, args, kwargs, dynamic)
        rebound = {key: slot.tensor for key, (slot, old) in buffers.items() if slot.tensor is not old}
    finally:
        for slot, old in buffers.values():
            slot.table[slot.name] = old
    module, names = nn.Module(), dict[str, tuple[str, str, Tensor]]()
    for named in _named_tensors(model):
        names.setdefault(str(_layout(named[2])), named)
    positions = {id(argument): at for at, argument in enumerate(arguments)}

    def supplier(place: int, node: torch.fx.Node, value: Any) -> Callable[[Sequence[Any]], object]:
        if not isinstance(value, Tensor):
            at, dim = recorder.symbols.get(str(node.meta["example_value"]), (None, None))
            return lambda given: value if at is None else given[at].size(dim)
        if id(value) in positions:
            return lambda given: given[positions[id(value)]]
        path, name, weight = names.get(str(_layout(value)), ("", f"constant_{place}", value))
        read = _keep(module, path, name, value, weight, is_frozen=recorder.has_lost_grad_modes)
        return lambda _: read()

    nodes = [node for node in recorder.graph.graph.nodes if node.op == "placeholder"]
    suppliers = [supplier(place, *pair) for place, pair in enumerate(zip(nodes, recorder.inputs))]
    results, spec = tree_flatten(result)
    returned = [names[key] for each in results if isinstance(each, Tensor) and (key := str(_layout(each))) in names]
    reads = [_keep(module, path, name, own, own, recorder.has_lost_grad_modes) for path, name, own in returned]
    known = [*recorder.outputs, *arguments, *(own for _, _, own in returned)]
    origins = [_origin(each, known, bool(dynamic)) for each in results]
    updates = {key: _origin(new, known, bool(dynamic)) for key, new in rebound.items()}
    for key in rebound:
        path, _, name = key.rpartition(".")
        _keep(module, path, name, buffers[key][1], buffers[key][1], is_frozen=True)

    @functools.wraps(model.forward)
    def forward(*args: object, **kwargs: object) -> object:
        given = tree_flatten((args, kwargs))[0]
        sizes = [given[at].size(dim) for at, dim in recorder.dynamic]
        # Export sees these tests as it would see the model's own, and refuses sizes that the graph is wrong for.
        if recorder.size_guards and not recorder.shape_env.evaluate_guards_expression(recorder.size_guards, sizes):
            raise ExportError("its graph does not hold for the example's own sizes.")
        values = [*recorder.graph.forward(*(supply(given) for supply in suppliers)), *given, *(f() for f in reads)]
        for key, at in updates.items():
            path, _, name = key.rpartition(".")
            setattr(module.get_submodule(path), name, None if at is None else values[at])
        return tree_unflatten([each if at is None else values[at] for each, at in zip(results, origins)], spec)

    module.forward = forward
    return module


def _origin(result: object, values: Sequence[object], has_dynamic_sizes: bool) -> int | None:
    """Its position among the values; None for a constant."""
    if isinstance(result, Tensor):
        found = (at for at, each in enumerate(values) if isinstance(each, Tensor) and _layout(each) == _layout(result))
        if (at := next(found, None)) is None or type(result) not in (Tensor, nn.Parameter):
            raise ExportError(f"it returns a {type(result).__name__} that is not a plain result of its computation.")
        return at
    if not isinstance(result, (type(None), bool, int, float, str)):
        raise ExportError(f"it returns a {type(result).__name__}. Return tensors, in tuples, lists and dictionaries.")
    if has_dynamic_sizes and type(result) in (int, float) and any(type(each) is type(result) for each in values):
        raise ExportError("it returns a number that may depend on a dynamic size. Return it as a tensor.")
    return None
