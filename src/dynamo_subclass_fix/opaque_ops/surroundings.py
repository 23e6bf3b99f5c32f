"""State that a function shares with the traced code through its globals and its closure, past its arguments.

The graph does not know of it. So it breaks if the function would miss one of the program's writes, and the call raises
if the function makes a write that the graph would miss.
"""

from __future__ import annotations

import copy
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Node

from dynamo_subclass_fix.opaque_ops.declaration import Declaration
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.frames import frames_of, has_except_clause
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import chain_of
from dynamo_subclass_fix.torch_api.targets import memory_written_by
from dynamo_subclass_fix.torch_api.tensors import leaves_of, memory_of, storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.wrappers.own_code.footprint import Footprint
from dynamo_subclass_fix.tracing.wrappers.own_code.guarding import unseen_writes
from dynamo_subclass_fix.tracing.wrappers.own_code.places import Content, StatePlace, digest, entries_of, tensor_state
from dynamo_subclass_fix.tracing.wrappers.snapshots import has_buffer

#: By the function's name.
_SURROUNDINGS: Note[dict[str, Surroundings]] = Note("surroundings", dict)


class Surroundings:
    """Those of one function in one graph."""

    def __init__(self, output: OutputGraph, declaration: Declaration) -> None:
        self._output, self.footprint = output, Footprint()
        self.footprint.read_ahead(declaration.function)

    def _inputs_reached(self) -> dict[Node, Tensor]:
        reached = [value for value, _ in self.footprint.reached.values()]
        memory = {
            key for each in reached if isinstance(each, Tensor) and not is_fake(each) for key in storages_of(each)
        }
        addresses = [each.ctypes.data for each in reached if type(each).__name__ == "ndarray" and has_buffer(each)]  # type: ignore[attr-defined]
        nodes = (
            node
            for node in self._output.root_tracer.graph.nodes
            if node.op in ("placeholder", "get_attr") and node.users
        )
        inputs = {node: self._value_of(node) for node in nodes} if memory or addresses else {}
        tensors = {node: real for node, real in inputs.items() if isinstance(real, Tensor)}
        return {node: real for node, real in tensors.items() if storages_of(real) & memory or _holds(real, addresses)}

    def _value_of(self, node: Node) -> object:
        """Older releases make a module's weights attributes of the graph."""
        return node.meta["grapharg"].example if node.op == "placeholder" else self._output.get_submodule(node.target)

    def is_written_by_the_graph(self) -> bool:
        fakes = tensors_of(*self._inputs_reached())
        written = written_memory(self._output.root_tracer.graph) if fakes else set()
        return any(storages_of(fake) & written for fake in fakes)

    def read_by_the_graph(self) -> list[Callable[[], StatePlace]]:
        """For each place, a way to take it as it is before a call."""
        sources = [source for guard in self._output.guards for source in chain_of(guard.originating_source)]
        kinds = ("member", "global_name", "local_name", "index")
        names = {name for source in sources for kind in kinds if isinstance(name := getattr(source, kind, None), str)}
        places = [used for key, place in self.footprint.all_places() for used in self._parts_used(key, place, names)]
        tensors = (functools.partial(tensor_state, real) for real in self._inputs_reached().values())
        return [
            *(functools.partial(_renewed, place) for place in places),
            *(functools.partial(digest, "a tensor", each) for each in tensors),
        ]

    def _parts_used(self, key: Any, place: StatePlace, names: set[str]) -> list[StatePlace]:
        """`names` are those by which the graph's guards find anything."""
        tracked = self._output.side_effects.id_to_variable
        if isinstance(place, Content):
            content: Any = place.views[0]
            is_only_read = key in tracked and not is_changed(self._output.root_tx, tracked[key])
            if is_only_read and type(content) is dict and (keys := content.keys() & names):
                entries = entries_of(place.label, content)
                return [entries.size(), *map(entries.place, keys)]
            return [place] if key in tracked else []
        owner, _ = self.footprint.reached.get(key[0], (None, False)) if isinstance(key, tuple) else (None, False)
        is_met = owner is None or isinstance(owner, (type, types.ModuleType)) or id(owner) in tracked
        return [place] if key in tracked or (is_met and place.label.rpartition(".")[2] in names) else []

    def is_written_after(self, name: str, site: int) -> bool:
        """Whether the graph goes on to write to a result of this call, or to one of its arguments."""
        tracers = (
            self._output.root_tracer.graph,
            *(getattr(part, "graph", None) for part in self._output.nn_modules.values()),
        )
        for graph in filter(None, tracers):
            nodes = list(
                itertools.dropwhile(
                    lambda node: [each for each in node.args[:2] if not isinstance(each, Node)] != [name, site],
                    graph.nodes,
                )
            )
            if nodes:
                return bool(memory_of(nodes[0], *nodes[0].all_input_nodes) & memory_written_by(nodes[1:]))
        return False


def _holds(tensor: Tensor, addresses: list[int]) -> bool:
    storages = (
        leaf.untyped_storage()
        for leaf in leaves_of(tensor)
        if addresses and leaf.is_cpu and leaf.layout is torch.strided
    )
    return any(0 <= address - each.data_ptr() < each.nbytes() for each in storages for address in addresses)


def _renewed(place: StatePlace) -> StatePlace:
    renewed = copy.copy(place)
    renewed.held = place.read()
    return renewed


def check_surroundings(tx: Translator, declaration: Declaration) -> None:
    known = _SURROUNDINGS.of(tx.output)
    if declaration.name not in known:
        known[declaration.name] = Surroundings(tx.output, declaration)
    surroundings, subject = known[declaration.name], f"the opaque function `{declaration.title}`"
    declaration.surroundings = weakref.ref(surroundings)
    if not is_fullgraph(tx) and any(map(has_except_clause, frames_of(tx))) and surroundings.footprint.has_raise():
        break_graph(Cause.CAUGHT_ERROR, f"{subject} is called under `except`, which could not catch the graph's error")
    for what in unseen_writes(tx.output, surroundings.footprint):
        break_graph(Cause.OPAQUE_READS_CHANGE, f"{subject} may read {what}, which the compiled code has changed")
    if proved_wrong(tx, check_surroundings, surroundings.is_written_by_the_graph):
        break_graph(Cause.OPAQUE_READS_CHANGE, f"{subject} may read a tensor that the compiled code writes to")
