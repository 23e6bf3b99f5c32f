"""Making the lasting changes of a layer's first call on the real layer, just before Dynamo traces it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, NNModuleSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables import NNModuleVariable

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.compilation import Lifetime, Note
from dynamo_subclass_fix.torch_api.frames import frames_of

_LAYERS_MET: Note[set[object]] = Note("layers met", set, Lifetime.FUNCTION)


class TracedCall:
    """A call whose first instruction has not been traced yet."""

    def __init__(self, translator: Any) -> None:
        self._translator = translator
        self._output = translator.output

    def argument(self, name: str) -> Any:
        """Dynamo's tracker of an argument."""
        return self._translator.symbolic_locals[name].realize()

    def module(self, name: str) -> Any:
        """The real module behind an argument; None if the traced code built it or has written to it."""
        tracker = self.argument(name)
        if isinstance(tracker, NNModuleVariable):
            return self._output.get_submodule(tracker.module_key)
        if tracker.source is None or self._output.side_effects.has_pending_mutation(tracker):
            return None
        return tracker.value

    def example(self, name: str) -> Any:
        """The fake tensor that stands for an argument; None if the argument is not traced as a tensor."""
        proxy = vars(self.argument(name)).get("proxy")
        return None if proxy is None else proxy.node.meta.get("example_value")

    def has_read(self, tensor: Any) -> bool:
        """Whether the trace already depends on this real tensor's size and dtype."""
        return tensor in self._output.tracing_context.tensor_to_context

    def may_have_read(self, name: str, attribute: str) -> bool:
        """Whether the trace may already depend on this attribute of an argument."""
        callers = list(frames_of(self._translator))[1:]
        if any(attribute in caller.f_code.co_names for caller in callers):
            return True  # A value that has been read but not yet used has no guard.
        owner = self.argument(name).source
        return any(_is_attribute(guard.originating_source, owner, attribute) for guard in self._output.guards)

    def serves_other_modules(self, name: str) -> bool:
        """Whether the graph may also run for another module of the same structure."""
        return not isinstance(self.argument(name), NNModuleVariable)

    def guard_dtype(self, name: str, parameter: str) -> None:
        """Compile again if this parameter of a module changes its dtype in place."""
        if not self.serves_other_modules(name):  # Such a module's parameters are guarded by identity alone.
            dtype = AttrSource(AttrSource(self.argument(name).source, parameter), "dtype")
            install_guard(dtype.make_guard(GuardBuilder.EQUALS_MATCH))

    @property
    def allows_side_effects(self) -> bool:
        """False inside a checkpointed region or another higher-order operator."""
        return bool(self._output.is_root_tracer())

    def is_one_of_many(self, layer: torch.nn.Linear, *details: object) -> bool:
        """Whether this code was compiled before for a layer just like this one, as when each block is compiled alone.

        If each were changed, each would fail the guards and be compiled again. One more graph serves them as they are.
        """
        place = (self.argument("self").source, layer.in_features, layer.out_features, *details)
        met = _LAYERS_MET.of(self._output)
        is_repeat = place in met
        met.add(place)
        return is_repeat and self.serves_other_modules("self")


def _is_attribute(source: Any, owner: Any, attribute: str) -> bool:
    if isinstance(source, NNModuleSource):  # Names the same place as its base.
        return _is_attribute(source.base, owner, attribute)
    return getattr(source, "member", None) == attribute and source.base == owner


def before_tracing(seams: Seams, function: Callable[..., Any], prepare: Callable[[TracedCall], bool]) -> None:
    """Call `prepare` whenever Dynamo enters `function`. It answers whether it changed anything.

    The function is known by its code, so this also sees calls through a method that was bound long ago,
    such as the `_old_forward` that accelerate's hooks keep.
    """
    code = inspect.unwrap(function).__code__

    def run_outermost(original: Callable[..., Any], translator: Any, *args: Any, **kwargs: Any) -> Any:
        if translator.f_code is code and prepare(TracedCall(translator)):
            seams.count_use()
        return original(translator, *args, **kwargs)

    # Wrapping `run` for inlined calls too would deepen Python's stack at every level of a model.
    def start_inlined(original: Callable[..., Any], translator: Any, *args: Any, **kwargs: Any) -> None:
        original(translator, *args, **kwargs)
        if translator.f_code is code and prepare(TracedCall(translator)):
            seams.count_use()

    seams.wrap(InstructionTranslator, "run", run_outermost, expects=("self",))
    seams.wrap(InliningInstructionTranslator, "__init__", start_inlined, expects=("self", "parent", "code"))


def replace_data(layer: torch.nn.Module, name: str, data: torch.Tensor) -> None:
    """Give a parameter new data in a way that code compiled earlier will notice."""
    getattr(layer, name).data = data
    # Guards may skip the tensors of a dictionary that has not been written to since they last passed.
    parameters = layer._parameters
    if name in parameters:
        parameter, parameters[name] = parameters[name], None
        parameters[name] = parameter
