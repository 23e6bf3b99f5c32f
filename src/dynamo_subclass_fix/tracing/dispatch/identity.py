"""Calls on a plain tensor that return the very object, such as `x.float()`, beside an instance.

Dynamo takes the result for a new tensor without attributes. Torch alone would be right, by breaking at the subclass.
"""

from __future__ import annotations

import operator

from torch import Tensor
from torch._dynamo.variables import TensorVariable, TupleVariable, VariableTracker

from dynamo_subclass_fix.torch_api.compilation import Note, proved_wrong
from dynamo_subclass_fix.torch_api.trackers import (
    Arguments,
    Keywords,
    Translator,
    new_tuple,
    read_facts_again,
    unwrapped,
)
from dynamo_subclass_fix.tracing.state import follows_an_instance
from dynamo_subclass_fix.tracing.trackers import fake_of

#: The ids of the fakes on which the program has read or set an attribute that Tensor lacks.
_WITH_ATTRIBUTES: Note[set[int]] = Note("with attributes", set)


def note_attribute(tx: Translator, tensor: VariableTracker, name: object) -> None:
    if isinstance(name, str) and not hasattr(Tensor, name):
        _WITH_ATTRIBUTES.of(tx.output).add(id(fake_of(tensor)))


def same_objects(tx: Translator, args: Arguments, kwargs: Keywords, result: VariableTracker) -> VariableTracker:
    """The result, with an argument in place of each tensor that is that very object, if its attributes matter."""
    if type(result) is TensorVariable:
        return _same_object(tx, [*args, *kwargs.values()], result)
    if type(result) is TupleVariable and result.source is None and result.items:
        items = [_same_object(tx, args, each) if type(each) is TensorVariable else each for each in result.items]
        return result if all(map(operator.is_, items, result.items)) else new_tuple(items)
    return result


def _same_object(tx: Translator, operands: Arguments, result: VariableTracker) -> VariableTracker:
    fake = fake_of(result)

    def matters() -> bool:
        return id(fake) in _WITH_ATTRIBUTES.of(tx.output) and follows_an_instance(tx.output)

    for given in map(unwrapped, operands):
        if type(given) is TensorVariable and given is not result and fake_of(given) is fake:
            if not proved_wrong(tx, _same_object, matters):
                break
            read_facts_again(given)
            return given
    return result
