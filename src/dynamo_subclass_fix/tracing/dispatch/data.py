"""An instance's `.data` and `_version`.

A graph holds values and not objects, so an assignment to `.data` is made after the graph. Eager's backward pass
reads whatever data a saved tensor has by then. Where that could differ, the graph breaks.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from dynamo_subclass_fix.torch_api.autograd import with_history_of
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.guards import guard_with
from dynamo_subclass_fix.torch_api.memory import (
    assigns_data,
    cuts_history,
    is_in_an_input,
    steps_in_one_memory,
    written_memory,
)
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.sources import value_in
from dynamo_subclass_fix.torch_api.targets import is_in_place, memory_written_by, targets_of
from dynamo_subclass_fix.torch_api.tensors import (
    base_of,
    has_history,
    is_trained_leaf,
    memory_of,
    storages_of,
    tensor_property,
    tensors_of,
    times_written,
)
from dynamo_subclass_fix.torch_api.trackers import DATA_HAS_OWN_VERSION, Original, Translator, const, is_a
from dynamo_subclass_fix.tracing.backward.assumptions import data_stays
from dynamo_subclass_fix.tracing.backward.later_writes import note_assigned
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.inference import (
    IS_CALLED_IN_INFERENCE_MODE,
    guard_inference_mode,
    is_in_inference_mode,
    made_in_inference_mode,
)
from dynamo_subclass_fix.tracing.boundary.journal import assume, record_write
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.dispatch.identity import note_attribute
from dynamo_subclass_fix.tracing.dispatch.plain import graph_call, layout_of, to_plain
from dynamo_subclass_fix.tracing.python import storage
from dynamo_subclass_fix.tracing.python.objects import held_tensors
from dynamo_subclass_fix.tracing.state import follows_an_instance, has_met_a_subclass, is_ours_by_the_end, state_of
from dynamo_subclass_fix.tracing.trackers import Instance, fake_of, is_input

_VIEWS = frozenset(("T", "mT", "H", "mH", "real", "imag", "data"))


def is_own_data(tensor: VariableTracker, value: VariableTracker) -> bool:
    """As after `w.data *= mask`, whose assignment changes nothing."""
    old, new, node = fake_of(tensor), fake_of(value), value.as_proxy().node
    if not (type(old) is type(new) is FakeTensor and layout_of(tensor) == layout_of(value)):
        return False
    if (old.dtype, old.is_conj(), old.is_neg()) != (new.dtype, new.is_conj(), new.is_neg()):
        return False
    # Another input may share the memory in this call alone.
    return any(step.meta.get("example_value") is old for step in steps_in_one_memory(node))


def assign_data(tx: Translator, instance: Instance, value: VariableTracker) -> None:
    """The object keeps its identity and its place in autograd, and takes over the storage of `value`."""
    if is_own_data(instance, value):
        return
    note_assigned(tx, instance)
    old, new, name = fake_of(instance), fake_of(value), instance.class_type.__name__
    if type(old) is not type(new) or (
        old.requires_grad and (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device)
    ):
        break_graph(Cause.TENSOR_PROPERTY, f"`data` of a {name} is set to another kind of tensor")

    refuse_inference_data(tx, instance, value)

    def is_saved() -> bool:
        saved, graph = SavedTensors.of(tx.output), tx.output.root_tracer.graph
        is_written_input = times_written(value.as_proxy().node) and is_in_an_input(graph, new)
        # AOTAutograd would remake a view of the new data from the input that it lies in, and lose its history.
        if (
            old.requires_grad
            and is_in_an_input(graph, new)
            and any(fake._base is assigned for fake in tensors_of(*graph.nodes))
        ):
            return True
        if instance.real is not None and tensor_property(assigned, "grad_fn") is not history:
            return True  # A later write is recorded, and the object would not gain that history.
        if old.requires_grad and _is_held_apart(tx.output, instance) and storages_of(new) & written_memory(graph):
            return True
        if is_written_input and saved.holds_a_view_of(assigned):
            return True  # The next call writes it again, and eager's view would show that.
        if not is_fullgraph(tx):
            return saved.holds(old) or saved.holds(assigned)
        if saved.holds(assigned) and instance.real is not None:
            assume(tx, data_stays, instance)
        return saved.holds(old)

    if proved_wrong(tx, Cause.DATA_AFTER_USE, is_saved):
        break_graph(Cause.DATA_AFTER_USE, f"`data` of a {name} is assigned, and the backward pass needs that tensor")
    note_assignment(tx, instance, value)
    values = graph_call(tx, torch.detach, to_plain(value))
    values.as_proxy().node.meta["example_value"] = fake_of(values).data  # Each object counts its own writes.
    _refuse_overwriting_saved(tx, value, values.as_proxy().node)
    _NEW_DATA.of(tx.output).setdefault(instance, []).append(values)
    storage.note_write(tx, instance, "data", values)
    state_of(tx.output).reassigned.add(id(instance.real))
    if old.requires_grad:
        instance.hold(tx, graph_call(tx, with_history_of, instance, values))
    else:
        instance.hold(tx, graph_call(tx, torch.detach, values))
    assigned = fake_of(instance)
    history = tensor_property(assigned, "grad_fn")
    if is_trained_leaf(old) or any(old is leaf for leaf in leaves_with_new_data(tx.output)):
        leaves_with_new_data(tx.output).append(assigned)


def _is_held_apart(output: OutputGraph, instance: Instance) -> bool:
    """Whether an alias of it is kept, which the compiler would cut off from the assigned data once that is written."""
    aliases = (each.as_proxy().node for each in held_tensors(output) if each is not instance)
    return any(instance.as_proxy().node in steps_in_one_memory(alias) for alias in aliases)


_NEW_DATA: Note[dict[Instance, list[VariableTracker]]] = Note("new data", dict)


#: The fakes that have stood for a leaf which requires grad, once its data was assigned.
leaves_with_new_data = Note[list[Tensor]]("leaves with new data", list).of


def has_new_data(tx: Translator, instance: Instance) -> bool:
    """Its fake then has a step of ours in its history, which the object has not."""
    return instance in _NEW_DATA.of(tx.output)


def count_writes_to_new_data(tx: Translator) -> None:
    """Call this when the graph ends. The graph makes these writes to the assigned values, and not to the object."""
    for instance, assigned in _NEW_DATA.of(tx.output).items():
        if instance.real is not None and (count := sum(times_written(each.as_proxy().node) or 0 for each in assigned)):
            record_write(tx, instance.real, instance, "_version", const(count))


#: For plain tensors and for instances, the memory that assignments to their data have replaced or given.
_ASSIGNED: Note[tuple[set[int], set[int]]] = Note("memory of assigned data", lambda: (set(), set()))


def note_assignment(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Dynamo assigns a plain tensor's data within the graph, ahead of every assignment of ours."""
    of_plain, of_instances = _ASSIGNED.of(tx.output)
    (of_instances if is_a(tensor, Instance) else of_plain).update(_memory_of(tensor, value))
    if proved_wrong(tx, Cause.DATA_ORDER, lambda: of_plain & of_instances):
        break_graph(Cause.DATA_ORDER, "`data` of a subclass and of a plain tensor are assigned from the same memory")


def note_plain_assignment(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Dynamo goes on to trace `tensor.data = value`, unless the compiler would get it wrong."""
    note_assigned(tx, tensor)
    refuse_another_shape_or_dtype(tx, tensor, value)
    refuse_losing_old_data(tx, tensor, value)
    refuse_replacing_saved_data(tx, tensor, value)
    refuse_inference_data(tx, tensor, value)
    refuse_sharing_new_data(tx, tensor, value)
    note_assignment(tx, tensor, value)


def refuse_another_shape_or_dtype(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Dynamo's `set_` fails for another dtype, and the tensor's size may go on being read as it was."""
    if not isinstance(value, TensorVariable):
        return
    old, new = fake_of(tensor), fake_of(value)
    is_other = old.dtype != new.dtype or str(old.shape) != str(new.shape)  # Comparing symbols would add guards.
    is_rearranged = bool(storages_of(old) & storages_of(new)) and layout_of(tensor) != layout_of(value)
    if (is_other or is_rearranged) and is_ours_by_the_end(tx, refuse_another_shape_or_dtype):
        what = "shape or dtype" if is_other else "layout of its own memory"
        break_graph(Cause.INPUT_CHANGE, f"`data` of a plain tensor is given another {what}")


def refuse_losing_old_data(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Once a plain tensor's `.data` is assigned, the compiler takes an earlier view of it for one of the new data."""
    memory = storages_of(fake_of(tensor))
    is_viewed = any(storages_of(fake) & memory for fake in tensors_of(*tensor.as_proxy().node.users))
    if not is_viewed or (isinstance(value, TensorVariable) and storages_of(fake_of(value)) & memory):
        return
    if _is_held(tx.output, memory, beside=tensor) and is_ours_by_the_end(tx, refuse_losing_old_data):
        break_graph(Cause.DATA_ORDER, "`data` of a plain tensor is assigned while its old value is still held")


def _is_held(output: OutputGraph, memory: set[int], beside: VariableTracker) -> bool:
    """Whether the program can still reach another tensor that the graph has made in this memory."""
    others = (each for each in held_tensors(output) if fake_of(each) is not fake_of(beside) and not is_input(each))
    return any(storages_of(fake_of(each)) & memory for each in others)


def data_holder(tx: Translator, tensor: VariableTracker) -> VariableTracker:
    """What to take `.data` from. The compiler cannot tell that an instance shares the memory that it was assigned."""
    is_assigned = is_a(tensor, Instance) and tensor.as_proxy().node.target is with_history_of
    return _NEW_DATA.of(tx.output)[tensor][-1] if is_assigned and tensor in _NEW_DATA.of(tx.output) else tensor


def refuse_replacing_saved_data(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Dynamo assigns a plain tensor's `.data` with a write, which autograd counts. Torch alone would break sooner."""
    memory = _memory_of(tensor, value)

    def is_saved() -> bool:
        return follows_an_instance(tx.output) and any(storages_of(fake) & memory for fake in SavedTensors.of(tx.output))

    if proved_wrong(tx, refuse_replacing_saved_data, is_saved):
        break_graph(Cause.DATA_AFTER_USE, "`data` of a plain tensor is assigned, and the backward pass needs it")


def refuse_inference_data(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """Being an inference tensor goes with the data, and having a version stays with the object. No fake shows that."""
    if is_in_inference_mode(tx.output):
        # Dynamo's `set_` leaves a plain tensor as it was.
        if not is_a(tensor, Instance) and is_ours_by_the_end(tx, refuse_inference_data):
            break_graph(Cause.TENSOR_PROPERTY, "`data` of a plain tensor is assigned in inference mode")
        if is_a(tensor, Instance) and fake_of(tensor).requires_grad and not IS_CALLED_IN_INFERENCE_MODE.get():
            break_graph(Cause.TENSOR_PROPERTY, "`data` of an instance that requires grad is assigned in inference mode")
        return
    memory = _memory_of(tensor, value)
    inputs = (node for node in tx.output.root_tracer.graph.nodes if node.op == "placeholder")
    examples = (
        node.meta["grapharg"].example for node in inputs if any(storages_of(f) & memory for f in tensors_of(node))
    )
    given = [*examples, tensor.real] if is_a(tensor, Instance) else examples
    with torch._C.DisableTorchFunction():
        is_given = any(isinstance(example, Tensor) and Tensor.is_inference(example) for example in given)
    if is_given and is_ours_by_the_end(tx, refuse_inference_data):
        break_graph(Cause.TENSOR_PROPERTY, "an assignment to `data` involves an inference tensor, outside that mode")


def refuse_sharing_new_data(tx: Translator, tensor: VariableTracker, value: VariableTracker) -> None:
    """AOTAutograd would give the tensor a copy, if the graph goes on to write to that memory or returns it."""
    memory, graph = _memory_of(value), tx.output.root_tracer.graph
    # An input keeps its memory, into which the compiler copies the new values at the end.
    is_given = bool(memory) and is_in_an_input(graph, fake_of(value))
    earlier = set() if is_given else set(graph.nodes)

    def is_shared() -> bool:
        if not follows_an_instance(tx.output):
            return False
        written = memory_written_by(node for node in graph.nodes if node not in earlier and not assigns_data(node))
        return bool(memory & written) or (not is_given and _is_held(tx.output, memory, beside=tensor))

    if memory and proved_wrong(tx, refuse_sharing_new_data, is_shared):
        break_graph(
            Cause.DATA_ORDER, "`data` of a plain tensor is assigned, and the graph writes to or keeps that memory"
        )


def _memory_of(*trackers: VariableTracker) -> set[int]:
    return set().union(*(storages_of(fake_of(each)) for each in trackers if isinstance(each, TensorVariable)))


def read_plain_view(original: Original, tensor: VariableTracker, tx: Translator, name: str) -> VariableTracker:
    """Dynamo would read `x.T` again after the graph: as another object, and in the grad mode that holds by then."""
    note_attribute(tx, tensor, name)
    if name == "_base" and has_met_a_subclass(tx.output) and base_of(fake_of(tensor)) is not fake_of(tensor):
        break_graph(Cause.TENSOR_PROPERTY, "`_base` of a view is read, which may be an instance")
    view = original(tensor, tx, name)
    is_reread = name in _VIEWS and type(view) is TensorVariable and view.source is not None
    if is_reread and is_ours_by_the_end(tx, read_plain_view):
        vars(view)["source"] = None
    return view


def note_data_read(tx: Translator, instance: VariableTracker, data: VariableTracker) -> None:
    alias = data.as_proxy().node
    if not DATA_HAS_OWN_VERSION:
        alias.meta["example_value"] = alias.meta["example_value"].data
    _refuse_overwriting_saved(tx, instance, alias)
    _DATA_NODES.of(tx.output).add(alias)


#: The results of `.data` at whose write the graph can break. After a break at the read, nothing would be compiled.
_BREAKS_AT_WRITE: Note[set[Node]] = Note("results of data that break at their write", set)


def _is_saved_after_its_writes(output: OutputGraph, alias: Node) -> bool:
    saved = SavedTensors.of(output)
    first = saved.first_to_save(alias.meta["example_value"])
    # Any of the uses may be what writes.
    return first is not None and all(saved.positions.get(user, 0) < first for _, user in _uses_of(alias))


def _refuse_overwriting_saved(tx: Translator, instance: VariableTracker, alias: Node) -> None:
    """A write through `.data` passes autograd by: it neither invalidates a saved tensor nor spares it."""
    node = instance.as_proxy().node

    def overwrites_saved() -> bool:
        if not _is_written(alias):
            return False
        if has_history(alias.meta["example_value"]) and any(map(cuts_history, alias.users)):
            return True  # The compiler would give the history to neither.
        steps = (step for step in alias.graph.nodes if not is_in_place(step))
        if has_history(node.meta["example_value"]) and memory_written_by(steps) & memory_of(alias):
            return True  # No result needs the steps that made it, so the compiler would put them off until backward.
        if SavedTensors.of(tx.output).first_to_save(node.meta["example_value"]) is None:
            return False
        is_seen_to = is_fullgraph(tx) or alias in _BREAKS_AT_WRITE.of(tx.output)
        return not (is_seen_to and _is_saved_after_its_writes(tx.output, alias))

    if proved_wrong(tx, _refuse_overwriting_saved, overwrites_saved):
        happened = f"a {instance.python_type().__name__} is written through `.data`, and the backward pass needs it"
        break_graph(Cause.DATA_AFTER_USE, happened)


def refuse_write_before_use(tx: Translator, target: Node) -> None:
    """As by weight clipping. The next call writes again, and a backward pass that is still pending must see that."""
    if is_fullgraph(tx) or target not in (_DATA_NODES.peek(tx.output) or ()):
        return
    if proved_wrong(tx, refuse_write_before_use, lambda: _is_saved_after_its_writes(tx.output, target)):
        break_graph(Cause.DATA_AFTER_USE, "a tensor is written through `.data`, and the backward pass needs it")
    _BREAKS_AT_WRITE.of(tx.output).add(target)


def read_plain_data(original: Original, tensor: VariableTracker, tx: Translator) -> VariableTracker:
    """Torch alone would be right about a plain tensor here, by breaking the graph at the subclass."""
    data = original(tensor, tx)
    if type(data) is TensorVariable and _is_beside_an_instance(tx, read_plain_data):
        note_data_read(tx, tensor, data)
    if is_users_wrapper(type(fake_of(tensor))) and isinstance(data, TensorVariable):
        _refuse_history_through_data(tx, data)
    return data


def _refuse_history_through_data(tx: Translator, data: VariableTracker) -> None:
    """After `w.data += update` only the alias depends on the update. AOTAutograd would give `w` that history."""
    fake = fake_of(data)
    if proved_wrong(tx, _refuse_history_through_data, lambda: fake.requires_grad and has_history(fake)):
        happened = f"a value that requires grad is written to `data` of a {type(fake).__name__}"
        break_graph(Cause.DATA_AFTER_USE, happened, "Write it under `torch.no_grad()`")


def read_plain_version(original: Original, tensor: VariableTracker, tx: Translator) -> VariableTracker:
    """Dynamo gives that of the fake, which is wrong for the alias of an instance too."""
    return read_version(tx, tensor) if _is_beside_an_instance(tx, read_plain_version) else original(tensor, tx)


def _is_beside_an_instance(tx: Translator, topic: object) -> bool:
    """Whether the program itself asks this of a plain tensor, in a graph that has an instance sooner or later."""
    if follows_an_instance(tx.output):
        return not state_of(tx.output).on_plain
    if not proved_wrong(tx, topic, lambda: follows_an_instance(tx.output)):
        return False
    return not state_of(tx.output).on_plain  # Having a state, the graph is watched from here on.


_DATA_NODES: Note[set[Node]] = Note("results of data", set)


def is_written_through_data(output: OutputGraph, tensor: Node) -> bool:
    memory = memory_of(tensor)
    return any(memory & memory_of(node) and _is_written(node) for node in _DATA_NODES.of(output))


def _is_written(alias: Node) -> bool:
    """By way of this alias. Some writes count on no fake, such as that to the statistics of a batch norm."""
    return bool(times_written(alias)) or any(each in targets_of(user) for each, user in _uses_of(alias))


def is_view_of_data(output: OutputGraph, tensor: VariableTracker) -> bool:
    """The graph would return it as an ordinary view, through which a write makes the saved original invalid."""
    reads, node = _DATA_NODES.peek(output), tensor.as_proxy().node
    if not reads or fake_of(tensor).requires_grad:
        return False
    return not reads.isdisjoint(steps_in_one_memory(node))


def _uses_of(alias: Node) -> Iterator[tuple[Node, Node]]:
    """The alias and each view of it, with each node that takes that."""
    memory, views = memory_of(alias), {alias}
    waiting = [alias]
    while waiting:
        for user in (view := waiting.pop()).users:
            yield view, user
            if user not in views and memory & memory_of(user):
                views.add(user)
                waiting.append(user)


def read_version(tx: Translator, instance: VariableTracker) -> VariableTracker:
    """It changes at each step of an optimiser, so a guard on it is the last resort."""
    count = times_written(node := instance.as_proxy().node)
    is_given = is_input(instance) or is_in_an_input(tx.output.root_tracer.graph, fake_of(instance))
    if count is not None and not is_given:
        guard_inference_mode(tx)
        graph = tx.output.root_tracer.graph
        if IS_CALLED_IN_INFERENCE_MODE.get() or memory_of(node) & made_in_inference_mode(graph):
            break_graph(Cause.TENSOR_PROPERTY, "`_version` of an inference tensor is read")
        return const(count)  # The graph has made it, and so every write to it.
    source = node.meta["grapharg"].source if node.op == "placeholder" and "grapharg" in node.meta else None
    if count is None or source is None or not is_fullgraph(tx):
        break_graph(Cause.TENSOR_PROPERTY, f"`_version` of a {instance.python_type().__name__} is read")
    version = tensor_property(value_in(tx, source), "_version")
    guard_with(
        source,
        lambda real: tensor_property(real, "_version") == version,
        lambda place: f"{place}._version == {version}",
    )
    return const(version + count)
