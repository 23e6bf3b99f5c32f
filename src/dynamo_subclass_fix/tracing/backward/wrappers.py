"""A saved wrapper's code runs again in eager's backward pass, on the metadata as it is by then."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph

from dynamo_subclass_fix.torch_api.autograd import has_saved_tensor_hooks
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph
from dynamo_subclass_fix.torch_api.introspection import stored_attributes
from dynamo_subclass_fix.torch_api.memory import written_memory
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.tensors import has_history, has_values_of, leaves_of, storages_of, tensors_of
from dynamo_subclass_fix.torch_api.trackers import pending_writes
from dynamo_subclass_fix.tracing.backward.assumptions import Check, changed
from dynamo_subclass_fix.tracing.backward.saved import SavedTensors
from dynamo_subclass_fix.tracing.boundary.journal import assume
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.mentions import names_used
from dynamo_subclass_fix.tracing.python.objects import is_changed
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.wrappers.metadata import materialise, origin_of, tracked_within
from dynamo_subclass_fix.tracing.wrappers.snapshots import is_mutable, is_record, snapshot

_COMPUTES_NOTHING = frozenset(("__new__", "__init__", "__repr__", "__tensor_flatten__", "__tensor_unflatten__"))


class _MetadataStays(NamedTuple):
    what: str
    #: The attributes that the wrapper's code may read. Others, such as a history, are free to change.
    names: frozenset[str]

    def __call__(self, metadata: object) -> Check:
        before = self.content(metadata)
        return lambda: None if self.content(metadata) == before else changed(self.what)

    def content(self, metadata: object) -> object:
        if is_record(metadata):
            return snapshot({name: item for name, item in stored_attributes(metadata).items() if name in self.names})
        return snapshot(metadata)


def _names_read_by(cls: type) -> frozenset[str]:
    """The attributes that the class's methods name, apart from those methods which only build or show a wrapper."""
    members = (
        getattr(member, "__func__", None) or getattr(member, "fget", member)
        for base in cls.__mro__
        if base not in Tensor.__mro__
        for name, member in vars(base).items()
        if name not in _COMPUTES_NOTHING
    )
    return frozenset().union(*(names_used(member) for member in members if isinstance(member, types.FunctionType)))


class _InnerTensorsStay(NamedTuple):
    """Eager's backward pass reads whatever inner tensors the wrapper has by then. They may move, but not change."""

    #: A compiled backward pass keeps a copy of an input that the graph writes to, and so would miss a later write.
    is_written: bool

    def __call__(self, wrapper: Tensor) -> Check:
        # Hooks on saved tensors keep the values that they were given, and may want the memory freed.
        before = [] if has_saved_tensor_hooks() else list(leaves_of(wrapper))
        copies = [leaf.detach().clone() for leaf in before] if self.is_written else before

        def check() -> str | None:
            pairs = zip(copies, leaves_of(wrapper))
            stays = all(old is now or has_values_of(old, now) for old, now in pairs)
            return None if stays else changed(f"an inner tensor of a {type(wrapper).__name__}")

        return check


def assume_wrappers_stay(
    original: Callable[..., object], output: OutputGraph, *args: object, **kwargs: object
) -> object:
    state = existing_state(output)
    if state is not None and state.wrapper_inputs and not output.export:
        saved = SavedTensors.of(output)
        written = written_memory(output.root_tracer.graph, state.written_by_wrappers)
        for source, (_, fake) in state.wrapper_inputs.items():
            is_written = bool(storages_of(fake) & written)
            if saved.holds(fake) or (is_written and saved.holds_a_view_of(fake)):
                assume(output.root_tx, _InnerTensorsStay(is_written), source)
    if state is not None and any(is_mutable(value) for value, _ in state.metadata_origins.values()):
        tx, seen = output.root_tx, set()
        # A gradient is like its result, so it has the metadata of a wrapper that is not saved too.
        trained = filter(has_history, tensors_of(*output.root_tracer.graph.nodes))
        for wrapper in (each for each in (*SavedTensors.of(output), *trained) if is_users_wrapper(type(each))):
            for name, value in vars(wrapper).items():
                origin = origin_of(tx, value)
                if origin is None or origin.source is None or not is_mutable(value) or id(value) in seen:
                    continue
                seen.add(id(value))
                # Dynamo may replay the graph's own changes after the journal has taken its picture.
                rewritten = [tracker for tracker in tracked_within(tx, value) if is_changed(tx, tracker)]
                names, what = _names_read_by(type(wrapper)), f"`{name}` of a {type(wrapper).__name__}"
                if name in names and not rewritten:
                    assume(tx, _MetadataStays(what, names), origin.source)
                elif name in names and SavedTensors.of(output).holds(wrapper):
                    stays = _MetadataStays(what, names)
                    is_read = any(not (w := pending_writes(tx, each)) or w.keys() & names for each in rewritten)
                    if is_read and (
                        not is_fullgraph(tx) or stays.content(value) != stays.content(materialise(tx, origin))
                    ):
                        break_graph(
                            Cause.BACKWARD_READS_CHANGE, f"the compiled code changes {what}, which backward reads"
                        )
    return original(output, *args, **kwargs)
