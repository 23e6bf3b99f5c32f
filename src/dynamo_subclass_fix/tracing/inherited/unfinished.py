"""From torch 2.7, Dynamo uses up a generator that outlives the graph, and closes a dropped one late or never."""

from __future__ import annotations

import dis
import inspect
import types
from typing import Any, NoReturn

from torch._dynamo.exc import SkipFrame
from torch._dynamo.variables import NestedUserFunctionVariable, UserFunctionVariable, VariableTracker

from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.compilation import is_fullgraph, proved_wrong
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Original, Translator
from dynamo_subclass_fix.tracing.python.contents import outliving
from dynamo_subclass_fix.tracing.state import is_ours, is_ours_to_mend

IS_UNFINISHED = "is left unfinished"
_DEFINE_IT = "Use a `with` block around the steps in it"


def cleans_up(code: types.CodeType) -> bool:
    """Whether a generator may run on when Python drops it. An `except` for other errors does not."""
    steps = [step for step in dis.get_instructions(code) if not step.opname.startswith(("LOAD_", "BUILD_TUPLE"))]
    checks = {step.offset for step in steps if step.opname == "DUP_TOP"}  # That is how one starts up to Python 3.10.
    return not {"GeneratorExit", "BaseException"}.isdisjoint(code.co_names) or any(
        step.opname == "SETUP_WITH"
        or (step.opname == "SETUP_FINALLY" and step.argval not in checks)
        or (step.opname == "PUSH_EXC_INFO" and following.opname != "CHECK_EXC_MATCH")
        for step, following in zip(steps, steps[1:])
    )


def refuse_generator(maker: Translator, code: types.CodeType, reason: str) -> NoReturn:
    happened = f"the generator `{code.co_name}` {reason}"
    if reason == IS_UNFINISHED and cleans_up(code) and maker is maker.output.root_tx and not is_fullgraph(maker):
        raise SkipFrame(f"dynamo_subclass_fix: {happened}")  # After a break, the frame would keep it alive to its end.
    break_graph(Cause.GENERATOR, happened)


def make_finishing(
    original: Original, function: Any, tx: Translator, args: Arguments, kwargs: Keywords
) -> VariableTracker:
    """Wraps the call of a generator function."""
    generator: Any = original(function, tx, args, kwargs)

    def is_wrong() -> bool:
        if not is_ours(tx.output) or _is_finished(generator):
            return False
        if id(generator) in outliving(tx.output.root_tx) and not is_fullgraph(tx):
            return True
        return cleans_up(generator.get_code())

    if proved_wrong(tx, make_finishing, is_wrong):
        refuse_generator(tx, generator.get_code(), IS_UNFINISHED)
    return generator


def _is_finished(generator: Any) -> bool:
    return (getattr(generator, "_frame_state_finished", None) or generator._is_generator_exhausted)()


def decorate(original: Original, context: Any, tx: Translator, args: Arguments, kwargs: Keywords) -> VariableTracker:
    """Wraps `@torch.no_grad()` and the like. Dynamo has left the context by the time that a generator's body runs."""
    function: Any = args[0].realize() if args else None
    is_per_step = type(context).__name__ != "AutocastModeVariable"  # That one leaves the body alone in eager too.
    if is_per_step and issubclass(type(function), (UserFunctionVariable, NestedUserFunctionVariable)):
        code = function.get_code()
        if code.co_flags & inspect.CO_GENERATOR and is_ours_to_mend(tx, decorate):
            break_graph(Cause.GENERATOR, f"the generator `{code.co_name}` is decorated with a context", _DEFINE_IT)
    return original(context, tx, args, kwargs)
