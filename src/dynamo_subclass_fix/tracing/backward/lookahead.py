"""What a frame goes on to do after the break at which its graph ends, as far as its instructions show."""

from __future__ import annotations

import dis
from collections.abc import Iterator

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.torch_api.bytecode import variable_loaded_by
from dynamo_subclass_fix.torch_api.trackers import Translator, const

_COPIES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def steps_ahead(tx: Translator) -> list[Instruction]:
    """From the start of the current statement. Dynamo ends no graph within a loop, so nothing before can run again."""
    done = tx.instructions[: tx.indexof[tx.current_instruction]]
    ends = [at for at, step in enumerate(done) if step.opname.startswith(("POP_TOP", "STORE_"))]
    return tx.instructions[ends[-1] + 1 if ends else 0 :]


def before_last_backward(steps: list[Instruction]) -> list[Instruction]:
    """All of them, unless one calls `backward` and frees what the graph has saved."""
    calls = [at for at, step in enumerate(steps) if step.opname in _ATTRIBUTE_LOADS and step.argval == "backward"]
    keeps_graph = any(_keywords(step) & {"retain_graph", "create_graph"} for step in steps)
    return steps[: calls[-1]] if calls and not keeps_graph else steps


def _keywords(step: Instruction) -> set[object]:
    return set(step.argval) if step.opname in ("LOAD_CONST", "KW_NAMES") and type(step.argval) is tuple else set()


def values_of_keyword(tx: Translator, name: str) -> Iterator[VariableTracker | None]:
    """One for each call ahead that has it. None stands for a value that is yet to be computed."""
    steps = steps_ahead(tx)
    assigned = {step.argval for step in steps if step.opname == "STORE_FAST"}
    for at, step in enumerate(steps):
        if name not in _keywords(step):
            continue
        loads = steps[at - len(step.argval) + step.argval.index(name) : at]
        if not all(each.opname.startswith(("LOAD_CONST", "LOAD_FAST")) and not each.is_jump_target for each in loads):
            yield None
        elif loads[0].opname == "LOAD_CONST":
            yield const(loads[0].argval)
        else:
            yield None if loads[0].argval in assigned else tx.symbolic_locals.get(loads[0].argval)


def owners_of_changed_data(steps: list[Instruction]) -> Iterator[str]:
    """The `x` of `x.data = ...`, `x.data += ...`, `x.data[...] = ...` and `x.data.mul_(...)`. Empty for no variable."""
    for at, step in enumerate(steps):
        if step.argval == "data" and step.opname in ("STORE_ATTR", "LOAD_ATTR"):
            is_augmented = steps[at - 1].opname in _COPIES
            owner = steps[at - 1 - is_augmented]
            if is_augmented or step.opname == "STORE_ATTR" or _writes_to_top(steps[at + 1 :]):
                yield variable_loaded_by(owner)


def _writes_to_top(steps: list[Instruction]) -> bool:
    """Whether they write to the value on top of the stack, or to what its methods and subscripts give."""
    above = 0
    for step in steps:
        if above == 0 and step.opname in _ATTRIBUTE_LOADS and step.argval.endswith("_") and step.argval[0] != "_":
            return True
        if (above == 1 and step.opname in (*_COPIES, "STORE_SUBSCR")) or (above, step.opname) == (2, "STORE_SLICE"):
            return True
        above += dis.stack_effect(step.opcode, (step.arg or 0) if step.opcode >= dis.HAVE_ARGUMENT else None)
        if above < 0 or step.opname.startswith(("STORE_", "POP_TOP", "RETURN_")):
            break
    return False
