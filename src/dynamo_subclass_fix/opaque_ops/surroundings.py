"""State that a function shares with the traced code through its globals and its closure, past its arguments.

The graph does not know of it. So it breaks if the function would miss one of the program's writes, and the call raises
if the function makes a write that the graph would miss.
"""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Node

from dynamo_subclass_fix.opaque_ops.declaration import Declaration
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, proved_wrong
from dynamo_subclass_fix.torch_api.memory import is_writing, written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import chain_of
from dynamo_subclass_fix.torch_api.tensors import storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.wrappers.own_code.footprint import Footprint
from dynamo_subclass_fix.tracing.wrappers.own_code.guarding import unseen_writes
from dynamo_subclass_fix.tracing.wrappers.own_code.places import Content, Place, digest, tensor_state

#: By the function's name.
_SURROUNDINGS: Note[dict[str, Surroundings]] = Note("surroundings", dict)


class Surroundings:
    """Those of one function in one graph."""

    def __init__(self, output: OutputGraph, declaration: Declaration) -> None:
        self._output, self.footprint = output, Footprint()
        self.footprint.read_ahead(declaration.function)

    def _inputs_reached(self) -> dict[Node, Tensor]:
        reached = (value for value, _ in self.footprint.reached.values() if isinstance(value, Tensor))
        memory = {storage for tensor in reached if not is_fake(tensor) for storage in storages_of(tensor)}
        nodes = (node for node in self._output.root_tracer.graph.nodes if node.op == "placeholder" and node.users)
        inputs = {node: node.meta["grapharg"].example for node in nodes} if memory else {}
        return {node: real for node, real in inputs.items() if isinstance(real, Tensor) and storages_of(real) & memory}

    def is_written_by_the_graph(self) -> bool:
        fakes = tensors_of(*self._inputs_reached())
        written = written_memory(self._output.root_tracer.graph) if fakes else set()
        return any(storages_of(fake) & written for fake in fakes)

    def read_by_the_graph(self) -> list[Callable[[], Place]]:
        """For each place, a way to take it as it is before a call."""
        sources = (source for guard in self._output.guards for source in chain_of(guard.originating_source))
        names = {getattr(source, kind, None) for source in sources for kind in ("member", "global_name", "local_name")}
        tracked = self._output.side_effects.id_to_variable
        places = [
            place
            for key, place in self.footprint.all_places()
            if key in tracked or (not isinstance(place, Content) and place.label.rpartition(".")[2] in names)
        ]
        tensors = (functools.partial(tensor_state, real) for real in self._inputs_reached().values())
        return [
            *(functools.partial(_renewed, place) for place in places),
            *(functools.partial(digest, "a tensor", each) for each in tensors),
        ]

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
                memory = {
                    storage for fake in tensors_of(nodes[0], *nodes[0].all_input_nodes) for storage in storages_of(fake)
                }
                targets = [node.all_input_nodes[0] for node in nodes[1:] if is_writing(node)]
                return any(storages_of(fake) & memory for fake in tensors_of(*targets))
        return False


def _renewed(place: Place) -> Place:
    renewed = copy.copy(place)
    renewed.held = place.read()
    return renewed


def check_surroundings(tx: Translator, declaration: Declaration) -> None:
    known = _SURROUNDINGS.of(tx.output)
    if declaration.name not in known:
        known[declaration.name] = Surroundings(tx.output, declaration)
    surroundings, subject = known[declaration.name], f"the opaque function `{declaration.title}`"
    declaration.surroundings = weakref.ref(surroundings)
    for what in unseen_writes(tx.output, surroundings.footprint):
        break_graph(Cause.OPAQUE_READS_CHANGE, f"{subject} may read {what}, which the compiled code has changed")
    if proved_wrong(tx, check_surroundings, surroundings.is_written_by_the_graph):
        break_graph(Cause.OPAQUE_READS_CHANGE, f"{subject} may read a tensor that the compiled code writes to")
