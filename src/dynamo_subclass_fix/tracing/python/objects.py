"""Ordinary Python objects within a trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import AttributeMutationNew
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import DeletedVariable, TensorVariable, UserDefinedObjectVariable, VariableTracker

from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.trackers import MUTATION_FIELD, Translator, is_a, lazy, pending_writes

if TYPE_CHECKING:
    from typing_extensions import TypeGuard


def is_ordinary_object(tracker: VariableTracker) -> TypeGuard[UserDefinedObjectVariable]:
    return type(tracker).__name__ in ("UserDefinedObjectVariable", "FrozenDataClassVariable")


def is_new_object(tracker: VariableTracker) -> bool:
    """Whether traced code made this object, whose attributes are then in Dynamo's record of side effects alone."""
    is_object = is_a(tracker, UserDefinedObjectVariable)
    return is_object and isinstance(vars(tracker)[MUTATION_FIELD], AttributeMutationNew)


def is_tracked(tx: Translator, tracker: VariableTracker) -> bool:
    """Whether Dynamo records writes to the attributes of this object, which existed before the call."""
    return tracker.source is not None and tx.output.side_effects.is_attribute_mutation(tracker)


def is_changed(tx: Translator, tracker: VariableTracker) -> bool:
    if (mutation := vars(tracker)[MUTATION_FIELD]) is None:
        return False
    # Torch 2.6 cannot answer for a container that traced code has made.
    return type(mutation).__name__ == "ValueMutationNew" or bool(tx.output.side_effects.is_modified(tracker))


def stored_values(tx: Translator) -> list[list[Any]]:
    """All that traced code has put into objects and containers which outlive it."""
    effects = tx.output.side_effects
    changed = [tracker for tracker in effects.id_to_variable.values() if is_changed(tx, tracker)]
    return [changed, list(effects.store_attr_mutations.values())]


def _is_new_cell(owner: object) -> bool:
    return "Cell" in type(owner).__name__ and isinstance(vars(owner).get(MUTATION_FIELD), AttributeMutationNew)


def held_tensors(output: OutputGraph) -> list[VariableTracker]:
    """The tensors that the program can still reach."""
    held: list[VariableTracker] = []
    is_returning = output.root_tx.current_instruction.opname.startswith("RETURN_")
    frames = [[frame.stack, {} if is_returning else frame.symbolic_locals] for frame in frames_of(output.current_tx)]
    changed, written = stored_values(output.root_tx)[0], dict(output.side_effects.store_attr_mutations)
    # A cell that the traced code has made counts only if something holds it.
    cells = {id(each): written.pop(each) for each in list(written) if _is_new_cell(each)}
    waiting = [frames, [each for each in changed if not is_a(each, TensorVariable) and id(each) not in cells], written]
    while waiting:
        VariableTracker.visit(held.append, waiting)
        waiting = [cells.pop(id(each)) for each in held if id(each) in cells]
    return [each for each in held if is_a(each, TensorVariable)]


def traced_attributes(tx: Translator, tracker: UserDefinedObjectVariable) -> dict[str, VariableTracker]:
    """The object's fields at this point of the trace."""
    found = {}
    if tracker.source is not None:
        fields = stored_attributes(tracker.value)
        names = list(fields)
        guard_with(
            tracker.source, lambda value: list(stored_attributes(value)) == names, lambda place: f"{place} has {names}"
        )
        found = {name: lazy(value, AttrSource(tracker.source, name)) for name, value in fields.items()}
    found.update(pending_writes(tx, tracker))
    return {name: value for name, value in found.items() if not is_a(value, DeletedVariable)}
