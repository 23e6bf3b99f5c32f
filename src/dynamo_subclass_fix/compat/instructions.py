"""Stepping in ahead of Dynamo's handler of a bytecode instruction."""

from __future__ import annotations

import dis
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert

from dynamo_subclass_fix.patching.seams import Seams


def precede_instruction(seams: Seams, opname: str, handle: Callable[[Any, Any], bool]) -> None:
    """Leave to Dynamo only the instructions that `handle` declines. Each translator class has its own table."""

    def precede(table: list[Any], opcode: int = dis.opmap[opname]) -> None:
        stock = table[opcode]

        def handler(tx: Any, instruction: Any) -> None:
            if not handle(tx, instruction):
                stock(tx, instruction)

        seams.change(lambda: table.__setitem__(opcode, handler), lambda: table.__setitem__(opcode, stock))

    for name in ("InstructionTranslator", "InliningInstructionTranslator", "InliningGeneratorInstructionTranslator"):
        precede(seams.require(seams.require(symbolic_convert, name), "dispatch_table"))
