"""Which gradients a `backward` always leaves out. A graph must know that before it runs, and cannot run it to see."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Sequence


def always_none(backward: object, count: int) -> set[int]:
    """The positions at which every `return` in its own code has `None`, if each spells out `count` items."""
    code = getattr(inspect.unwrap(backward), "__code__", None)  # type: ignore[arg-type]
    steps = list(dis.get_instructions(code)) if code else []
    stores = [(before, step) for before, step in zip(steps, steps[1:]) if "STORE_FAST" in step.opname]
    others = {name for before, step in stores if step.is_jump_target or not _is_none(before) for name in _names(step)}
    nones = (
        {name for _, step in stores for name in _names(step)}
        - others
        - set(code.co_varnames[: code.co_argcount] if code else ())
    )
    ends = [end for end, step in enumerate(steps) if step.opname.startswith("RETURN_")]
    found = [set(_nones_returned(steps[: end + 1], count, nones)) for end in ends]
    return set.intersection(*found) if found else set()


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_none(step: dis.Instruction) -> bool:
    return step.opname.endswith("_CONST") and step.argval is None


def _nones_returned(steps: Sequence[dis.Instruction], count: int, nones: set[str]) -> Iterator[int]:
    """`steps` end with a return. They are read backwards, and the depth of the stack tells where each item starts."""
    steps = steps if steps[-1].opname == "RETURN_CONST" else steps[:-1] if not steps[-1].is_jump_target else []
    if steps and steps[-1].opname.endswith("_CONST"):
        items = steps[-1].argval if isinstance(steps[-1].argval, tuple) else (steps[-1].argval,)
        yield from (position for position, item in enumerate(items) if item is None and len(items) == count)
    elif steps and steps[-1].opname in ("BUILD_TUPLE", "BUILD_LIST") and steps[-1].arg == count:
        position, depth, is_last = count - 1, 0, True
        for step, following in zip(steps[-2::-1], steps[:0:-1]):
            if following.is_jump_target or position < 0 or depth > 1:
                return
            if is_last and (_is_none(step) or (step.opname.startswith("LOAD_FAST") and step.argval in nones)):
                yield position
            depth += dis.stack_effect(step.opcode, step.arg, jump=False)
            position, depth, is_last = (position - 1, 0, True) if depth == 1 else (position, depth, False)
