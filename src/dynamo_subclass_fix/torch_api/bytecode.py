"""The bytecode that Dynamo runs around a graph, and stepping in ahead of its handler of an instruction."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo import symbolic_convert
from torch._dynamo.bytecode_transformation import Instruction, create_call_function, create_instruction
from torch._dynamo.codegen import PyCodegen

from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.patching.stacks import Site
from dynamo_subclass_fix.torch_api.trackers import Translator, pin


def emit_call(codegen: PyCodegen, function: Callable[..., object], *arguments: object) -> None:
    """Leave `function(*arguments)` on the stack. An argument is a tracker, a source or a partial that emits it."""
    name = pin(codegen.tx, function).global_name
    codegen.extend_output(codegen.load_function_name(name, True))
    for argument in arguments:
        codegen.clear_tos()
        argument() if isinstance(argument, functools.partial) else codegen(argument)
    codegen.extend_output(create_call_function(len(arguments), False))
    codegen.clear_tos()


def emit_pop(codegen: PyCodegen) -> None:
    codegen.extend_output([create_instruction("POP_TOP")])


def precede_instruction(seams: Seams, opname: str, handle: Callable[[Translator, Instruction], bool]) -> None:
    """Leave to Dynamo only the instructions that `handle` declines."""

    def handler(original: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
        if not handle(tx, instruction):
            original(tx, instruction)

    wrap_instruction(seams, opname, handler)


def wrap_instruction(seams: Seams, opname: str, handler: Callable[..., None]) -> None:
    """Each translator class has its own table."""
    for name in ("InstructionTranslator", "InliningInstructionTranslator", "InliningGeneratorInstructionTranslator"):
        table = seams.require(seams.require(symbolic_convert, name), "dispatch_table")
        seams.wrap_site(Site(table, dis.opmap[opname]), handler)


def variable_loaded_by(step: Any) -> str:
    """The local one that the instruction leaves on top of the stack. Empty if it leaves something else."""
    names = step.argval if step.opname.startswith("LOAD_FAST") else ""
    return names if isinstance(names, str) else names[-1]
