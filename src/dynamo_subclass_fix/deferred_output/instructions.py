"""Stepping in ahead of the instructions that format a value or compute with it."""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.trackers import const

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "ADD": operator.add,
    "SUBTRACT": operator.sub,
    "MULTIPLY": operator.mul,
    "TRUE_DIVIDE": operator.truediv,
    "REMAINDER": operator.mod,
    "MODULO": operator.mod,
}


def wrap_formatting(seams: Seams, format_field: Callable[[Any, Any, Any, int], Any]) -> None:
    """Offer each f-string field to `format_field(tx, value, spec, conversion)`, which may answer None."""
    translator = symbolic_convert.InstructionTranslatorBase

    def offer(tx: Any, spec: Any, flags: int, depth: int) -> bool:
        result = format_field(tx, tx.stack[-depth], spec, flags & 3)
        if result is not None:
            tx.popn(depth)
            tx.push(result)
        return result is not None

    def format_value(original: Callable[..., None], tx: Any, spec: Any, flags: int) -> None:
        if not offer(tx, spec, flags, depth=1):
            original(tx, spec, flags)

    if "CONVERT_VALUE" in dis.opmap:  # From Python 3.13, the `!r` of a field is an instruction of its own.
        precede_instruction(seams, "CONVERT_VALUE", lambda tx, step: offer(tx, const(""), step.arg, depth=1))
    if hasattr(translator, "_format_value"):
        seams.wrap(translator, "_format_value", format_value, expects=("self", "fmt_spec", "flags"))
        return

    def format_instruction(tx: Any, instruction: Any) -> bool:
        has_spec = bool(instruction.arg & 4)
        spec = tx.stack[-1] if has_spec else const("")
        return offer(tx, spec, instruction.arg, depth=1 + has_spec)

    precede_instruction(seams, "FORMAT_VALUE", format_instruction)


def wrap_arithmetic(seams: Seams, operate: Callable[[Any, Callable[..., Any], Any, Any], Any]) -> None:
    """Offer each binary operation to `operate(tx, function, left, right)`, which may answer None."""

    def offer(tx: Any, instruction: Any) -> bool:
        is_general = instruction.opname == "BINARY_OP"
        name = vars(dis)["_nb_ops"][instruction.arg][0] if is_general else instruction.opname
        function = _OPERATORS.get(name.partition("_")[2])
        result = operate(tx, function, *tx.stack[-2:]) if function else None
        if result is not None:
            tx.popn(2)
            tx.push(result)
        return result is not None

    for opname in ("BINARY_OP", *(f"BINARY_{name}" for name in _OPERATORS)):
        if opname in dis.opmap:
            precede_instruction(seams, opname, offer)
