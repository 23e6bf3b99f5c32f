"""Laws on state outside the tensor. A wrapper's own code runs once while compiling, and not at each call."""

from __future__ import annotations

import torch

from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.observing import difference, is_wrapper, only_data, picture
from dynamo_subclass_fix.testing.programs import EVERY_READ, Program
from dynamo_subclass_fix.testing.subject import Case
from dynamo_subclass_fix.tracing.wrappers.own_code.recording import CodeRecorder, Unrepeatable


@law(
    "The same operators on an equal tensor, with the same seed, give the same values.",
    cure="Keep counters and statistics in inner tensors, and draw random numbers with torch.",
    plain_cure="Keep counters and statistics in tensors, and draw random numbers with torch.",
    examples=6,
    programs=[EVERY_READ],
)
def no_hidden_state(case: Case, program: Program) -> None:
    pictures = []
    with torch.no_grad():
        program, operands = program.fit(case.make())
        for x in (case.make(), case.make()):
            torch.default_generator.manual_seed(0)
            pictures.append(only_data(picture(program.function()(x, *operands), "result")))
    if seen := difference(*reversed(pictures)):
        raise Broken(f"the second time, {seen}")


@law(
    "Once it has run, a wrapper's own code changes no Python state, prints nothing and reads no clock.",
    cure="Such code breaks the graph at each operator. Keep state in inner tensors, and log from the caller.",
    examples=6,
    programs=[EVERY_READ],
)
def no_side_effects(case: Case, program: Program) -> None:
    x, recorder = case.make(), CodeRecorder()
    if not is_wrapper(x):
        raise NotApplicable("it is no wrapper, so its effects are traced")
    with torch.no_grad():
        program, operands = program.fit(x)  # This also fills its caches.
        function = program.function()
        recorder.footprint.reach(x)
        try:
            recorder.run(lambda: function(x, *operands))
        except Unrepeatable as error:
            raise Broken(f"its code {error}") from None
    for place in recorder.footprint.changes():
        raise Broken(f"its code changes `{place.label}`")
