"""What we remember while one graph is traced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.compilation import Note


@dataclasses.dataclass
class GraphState:
    #: The tracker of each subclass instance that entered the graph, by the id of the object.
    inputs: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: By id, the plain tensors that torch was shown in their place, each with the class that it hides.
    stand_ins: dict[int, tuple[Any, type]] = dataclasses.field(default_factory=dict)
    #: The stand-in of each instance, by the id of the instance.
    stand_in_of: dict[int, Any] = dataclasses.field(default_factory=dict)
    input_sources: set[Any] = dataclasses.field(default_factory=set)
    #: Graph nodes that hold an instance whose class affects computation, and the class.
    owned_nodes: dict[Any, type] = dataclasses.field(default_factory=dict)
    #: How many calls deep stock Dynamo is working on plain stand-ins.
    plain_depth: int = 0
    class_guards: dict[type, Any] = dataclasses.field(default_factory=dict)
    class_writes: dict[tuple[type, str], Any] = dataclasses.field(default_factory=dict)
    journal: Any = None
    #: Which of "backward" and "grad" the program has used, on an input in the second case.
    gradient_uses: set[str] = dataclasses.field(default_factory=set)
    guards_modes: bool = False
    #: By id, each metadata object on a fake wrapper, and the tracker of the program's object that it stands for.
    metadata_origins: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    #: The node of each wrapper whose inner tensor is an input too, by the wrapper's source and that tensor's name.
    inner_inputs: dict[tuple[Any, str], Any] = dataclasses.field(default_factory=dict)
    has_wrappers: bool = False
    returns_trainable_wrapper: bool = False
    #: How many of the wrappers' own methods are being inlined.
    wrapper_method_depth: int = 0
    #: How many of the wrappers' own `__torch_function__` are being inlined.
    wrapper_override_depth: int = 0


_STATE = Note("subclasses", GraphState)
state_of = _STATE.of
#: None while the program has shown no subclass.
existing_state = _STATE.peek


def has_met_a_subclass(output: OutputGraph) -> bool:
    return existing_state(output) is not None


def clean_up(original: Callable[..., None], output: Any) -> None:
    """Dynamo's graph object lives until the next collection, so drop the user's tensors. Guards are built later."""
    if (state := existing_state(output)) is not None:
        _STATE.set(output, GraphState(returns_trainable_wrapper=state.returns_trainable_wrapper))
    original(output)
