"""Calls on a plain tensor that return the very object, such as `x.float()`, beside an instance.

Dynamo takes the result for a new tensor without attributes. Torch alone would be right, by breaking at the subclass.
"""

from __future__ import annotations

from torch import Tensor
from torch._dynamo.variables import TensorVariable, VariableTracker

from dynamo_subclass_fix.torch_api.compilation import Note, proved_wrong
from dynamo_subclass_fix.torch_api.trackers import Translator
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import fake_of

#: The ids of the fakes on which the program has read or set an attribute that Tensor lacks.
_WITH_ATTRIBUTES: Note[set[int]] = Note("with attributes", set)


def note_attribute(tx: Translator, tensor: VariableTracker, name: object) -> None:
    if isinstance(name, str) and not hasattr(Tensor, name):
        _WITH_ATTRIBUTES.of(tx.output).add(id(fake_of(tensor)))


def same_object(tx: Translator, argument: VariableTracker, result: VariableTracker) -> VariableTracker:
    """The argument in place of the result, if they are one object and its attributes matter."""
    given = argument.unwrap()
    if type(given) is not TensorVariable or given is result or (fake := fake_of(result)) is not fake_of(given):
        return result

    def matters() -> bool:
        return id(fake) in _WITH_ATTRIBUTES.of(tx.output) and follows_an_instance(tx.output)

    if given.as_proxy().tracer is not result.as_proxy().tracer or not proved_wrong(tx, same_object, matters):
        return result
    vars(given).update(TensorVariable.specialize(fake))  # A write may have changed its size or `requires_grad`.
    return given
