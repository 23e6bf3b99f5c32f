"""A backward that asks whether a gradient is a wrapper. Dynamo answers from a guess; only AOTAutograd can know."""

from __future__ import annotations

from collections.abc import Hashable

from torch._dynamo.variables import TensorVariable, VariableTracker
from torch.fx.node import has_side_effect

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import Note, has_failed, site_of
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Translator, is_a, known_value, sequence_items
from dynamo_subclass_fix.tracing.backward.overrides import current_backward
from dynamo_subclass_fix.tracing.classes import is_users_wrapper
from dynamo_subclass_fix.tracing.state import existing_state
from dynamo_subclass_fix.tracing.trackers import fake_of

#: The places where the backend has shown the guess to be wrong.
WRONG_GUESSES: Note[list[Hashable]] = Note("wrong guesses", list)


def note_question(tx: Translator, callee: VariableTracker, args: Arguments) -> None:
    # At the end of a loop, torch 2.5 calls `StopIteration` with the iterator in the place of `tx`.
    # One release passes the bare text of an exception in place of a tracker.
    is_asked = bool(args) and current_backward(tx.output) is not None and not isinstance(args[0], str)
    if not is_asked or not is_a(tensor := args[0].realize(), TensorVariable):
        return
    function, state = known_value(callee), existing_state(tx.output)
    if function is isinstance and len(args) == 2:
        asked = [known_value(each.realize()) for each in sequence_items(args[1].realize()) or args[1:]]
        is_about_wrappers = any(isinstance(cls, type) and is_users_wrapper(cls) for cls in asked)
    else:
        is_about_wrappers = function in (type, hasattr) and state is not None and state.has_wrappers
    if not is_about_wrappers:
        return
    site, guess, wrong = (note_question, site_of(tx)), _wrapper_class(fake_of(tensor)), WRONG_GUESSES.of(tx.output)
    if has_failed(tx, site):
        break_graph(Cause.GRADIENT_CLASS, "a backward tests the class of a gradient, which tracing cannot foresee")

    def expect_class(gradient: object) -> None:
        if _wrapper_class(gradient) is not guess:
            wrong.append(site)
            raise RuntimeError(
                f"dynamo_subclass_fix: a backward tests its gradient's class, is given a {type(gradient).__name__}, "
                "and was traced for another. Keep that `autograd.Function` under `torch.compiler.disable`."
            )

    tx.output.create_proxy("call_function", has_side_effect(expect_class), (tensor.as_proxy(),), {})


def _wrapper_class(tensor: object) -> type | None:
    return type(tensor) if is_users_wrapper(type(tensor)) else None
