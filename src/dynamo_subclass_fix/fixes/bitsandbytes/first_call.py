"""Making the lasting changes of a layer's first call on the real layer, just before Dynamo traces it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, NNModuleSource, Source
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import NNModuleVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import Translator

_LAYERS_MET: Note[set[object]] = Note("layers met", set, Lifetime.FUNCTION)


class TracedCall:
    """A call of a layer's `forward(self, x)` whose first instruction has not been traced yet."""

    def __init__(self, tx: Translator) -> None:
        self._tx, self._output = tx, tx.output
        self._layer: Any = tx.symbolic_locals["self"].realize()
        #: Such a graph serves this very layer. Any other may also run for layers of the same structure.
        self._is_specialised = isinstance(self._layer, NNModuleVariable)
        #: False inside a checkpointed region or another higher-order operator.
        self.allows_side_effects = self._output.is_root_tracer()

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

    def is_one_of_many(self, layer: torch.nn.Linear, *details: object) -> bool:
        """Whether this code was compiled before for a layer just like this one, as when each block is compiled alone.

        If each were changed, each would fail the guards and be compiled again. One more graph serves them as they are.
        """
        place = (self._layer.source, layer.in_features, layer.out_features, *details)
        met = _LAYERS_MET.of(self._output)
        is_repeat = place in met
        met.add(place)
        return is_repeat and not self._is_specialised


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
        if layer is not None and x is not None and prepare(call, layer, x):
            seams.count_use()

    def run_outermost(original: Callable[..., object], tx: Translator, *args: object, **kwargs: object) -> object:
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
