"""Making the lasting changes of a layer's first call on the real layer, just before Dynamo traces it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, NNModuleSource, Source
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import NNModuleVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.sources import is_in_frame
from dynamo_subclass_fix.torch_api.trackers import Translator


class Change(NamedTuple):
    source: Source
    kind: type
    #: `condition_of` the layer, just before.
    condition: tuple[object, ...]
    make: Callable[[Any], object]


class _Record(NamedTuple):
    changes: list[Change]
    #: The layers that the latest pass over the frame has called.
    entered: set[Source]


_RECORD: Note[_Record] = Note("first calls", lambda: _Record([], set()), Lifetime.FUNCTION)


class TracedCall:
    """A call of a layer's `forward(self, x)` whose first instruction has not been traced yet."""

    def __init__(self, tx: Translator) -> None:
        self._tx, self._output = tx, tx.output
        self._layer: Any = tx.symbolic_locals["self"].realize()
        #: Such a graph serves this very layer. Any other may also run for layers of the same structure.
        self._is_specialised = isinstance(self._layer, NNModuleVariable)

    def real_layer(self) -> torch.nn.Module | None:
        """None if the traced code built it or has written to it."""
        if isinstance(self._layer, NNModuleVariable):
            return self._output.get_submodule(self._layer.module_key)
        if self._layer.source is None or self._output.side_effects.has_pending_mutation(self._layer):
            return None
        return self._layer.value

    def has_read(self, tensor: torch.Tensor) -> bool:
        """Whether the trace already depends on this real tensor's size and dtype."""
        return tensor in self._output.tracing_context.tensor_to_context

    def may_have_read(self, attribute: str) -> bool:
        """Whether the trace may already depend on this attribute of the layer."""
        if any(attribute in caller.f_code.co_names for caller in list(frames_of(self._tx))[1:]):
            return True  # A value that has been read but not yet used has no guard.
        owner = self._layer.source
        return any(_is_attribute(guard.originating_source, owner, attribute) for guard in self._output.guards)

    def guard_bias_dtype(self) -> None:
        """Compile again if the bias changes its dtype in place."""
        if self._is_specialised:  # Such a module's parameters are guarded by identity alone.
            dtype = AttrSource(AttrSource(self._layer.source, "bias"), "dtype")
            install_guard(dtype.make_guard(GuardBuilder.EQUALS_MATCH))

    def change(self, layer: torch.nn.Module, make: Callable[[Any], object]) -> None:
        """Call `make(layer)`, and note that a layer in the same place and condition needs the same."""
        change = Change(self._layer.source, type(layer), condition_of(layer), make)
        make(layer)
        if not self._is_specialised and is_in_frame(change.source):
            _RECORD.of(self._output).changes.append(change)

    def cast_bias(self, layer: torch.nn.Module, dtype: torch.dtype) -> None:
        self.change(layer, lambda each: replace_data(each, "bias", each.bias.data.to(dtype)))

    def note_entry(self) -> None:
        _RECORD.of(self._output).entered.add(self._layer.source)


def condition_of(layer: Any) -> tuple[object, ...]:
    """All that the changes of a first call depend on, but for the input."""
    return (
        layer.training,
        *map(vars(layer).get, ("compute_type_is_set", "compute_dtype", "support_avx512bf16_for_cpu")),
        None if layer.bias is None else layer.bias.dtype,
        getattr(layer.weight, "CB", None) is None,
        getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False),
    )


def take_changes(frame_state: dict[str, Any] | None) -> list[Change]:
    """Those of the compilation that has just ended. Its guards say nothing of a layer that only an earlier pass met."""
    record = _RECORD.take_from(frame_state) or _Record([], set())
    return [change for change in record.changes if change.source in record.entered]


def _is_attribute(source: Any, owner: Source, attribute: str) -> bool:
    if isinstance(source, NNModuleSource):  # Names the same place as its base.
        return _is_attribute(source.base, owner, attribute)
    return getattr(source, "member", None) == attribute and source.base == owner


def before_tracing(seams: Seams, forward: Callable[..., object], prepare: Callable[..., bool]) -> None:
    """Call `prepare(call, real layer, fake x)` whenever Dynamo enters `forward`. It says whether it changed anything.

    The function is known by its code, so this also sees calls through a method that was bound long ago,
    such as the `_old_forward` that accelerate's hooks keep.
    """
    code = inspect.unwrap(forward).__code__

    def enter(tx: Translator) -> None:
        if tx.f_code is not code:
            return
        call = TracedCall(tx)
        layer, proxy = call.real_layer(), vars(tx.symbolic_locals["x"].realize()).get("proxy")
        x = None if proxy is None else proxy.node.meta.get("example_value")
        if layer is not None and x is not None:
            call.note_entry()
            if prepare(call, layer, x):
                seams.count_use()

    def run_outermost(original: Callable[..., object], tx: Translator, *args: object, **kwargs: object) -> object:
        if record := _RECORD.peek(tx.output):
            record.entered.clear()
        enter(tx)
        return original(tx, *args, **kwargs)

    # Wrapping `run` for inlined calls too would deepen Python's stack at every level of a model.
    def start_inlined(original: Callable[..., None], tx: Translator, *args: object, **kwargs: object) -> None:
        original(tx, *args, **kwargs)
        enter(tx)

    seams.wrap(Translator, "run", run_outermost, expects=("self",))
    seams.wrap(InliningInstructionTranslator, "__init__", start_inlined, expects=("self", "parent", "code"))


def replace_data(layer: torch.nn.Module, name: str, data: torch.Tensor) -> None:
    """Give a parameter new data in a way that code compiled earlier will notice."""
    getattr(layer, name).data = data
    # Guards may skip the tensors of a dictionary that has not been written to since they last passed.
    parameters = layer._parameters
    if name in parameters:
        parameter, parameters[name] = parameters[name], None
        parameters[name] = parameter
