"""Have print, warnings, logging and tqdm compile under `fullgraph=True`.

This is every place where the package `deferred_output` steps into Dynamo.
"""

from __future__ import annotations

import dis
import operator
from collections.abc import Callable

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from dynamo_subclass_fix.deferred_output import recovery, text
from dynamo_subclass_fix.deferred_output.capture import note_formatting
from dynamo_subclass_fix.deferred_output.old_releases import FORMATS_SYMBOLS_BY_VALUE
from dynamo_subclass_fix.deferred_output.routing import call_function, is_in_deferred_call, read_attribute
from dynamo_subclass_fix.deferred_output.script import Script, note_end
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.compilation import settle_doubts
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK, Translator, const

_OPERATORS = {
    "ADD": operator.add,
    "SUBTRACT": operator.sub,
    "MULTIPLY": operator.mul,
    "TRUE_DIVIDE": operator.truediv,
    "REMAINDER": operator.mod,
    "MODULO": operator.mod,
}


def install(seams: Seams) -> None:
    seams.wrap(InstructionTranslatorBase, "call_function", call_function, expects=("self", "fn", "args", "kwargs"))
    seams.wrap(UserDefinedObjectVariable, GETATTR_HOOK, read_attribute, ("self", "tx", "name"))
    seams.wrap(StringFormatVariable, "__init__", note_formatting, expects=("self", "format_string"))
    seams.wrap(OutputGraph, "call_user_compiler", recovery.call_user_compiler, expects=("self", "gm"))
    seams.require(OutputGraph, "install_global", expects=("self", "prefix", "value"))
    for hook in (note_end, settle_doubts):
        seams.wrap(OutputGraph, "compile_subgraph", hook, expects=("self", "tx"))
    precede_instruction(seams, "IS_OP", text.refuse_identity_test)
    if "CONVERT_VALUE" in dis.opmap:  # From Python 3.13, the `!r` of a field is an instruction of its own.
        precede_instruction(seams, "CONVERT_VALUE", _format_instruction)
    if hasattr(InstructionTranslatorBase, "_format_value"):
        seams.wrap(InstructionTranslatorBase, "_format_value", _format_value, expects=("self", "fmt_spec", "flags"))
    else:
        precede_instruction(seams, "FORMAT_VALUE", _format_instruction)
    for opname in ("BINARY_OP", *(f"BINARY_{name}" for name in _OPERATORS)):
        if opname in dis.opmap:
            precede_instruction(seams, opname, _operate)


def _format_value(original: Callable[..., None], tx: Translator, spec: VariableTracker, flags: int) -> None:
    if not _format_field(tx, spec, flags, depth=1):
        original(tx, spec, flags)


def _format_instruction(tx: Translator, instruction: Instruction) -> bool:
    flags = instruction.arg or 0
    has_spec = bool(flags & 4)
    return _format_field(tx, tx.stack[-1] if has_spec else const(""), flags, depth=1 + has_spec)


def _format_field(tx: Translator, spec: VariableTracker, flags: int, depth: int) -> bool:
    """Postpone the f-string field whose value is `depth` down the stack, if only a deferred call needs it."""
    value = tx.stack[-depth]
    if is_in_deferred_call(tx) and _replace_operands(tx, depth, text.postpone_field(tx, value, spec, flags & 3)):
        return True
    if not FORMATS_SYMBOLS_BY_VALUE and isinstance(value, SymNodeVariable) and not str(value.sym_num).isdigit():
        Script.of(tx).symbol_names.add(str(value.sym_num))
    return False


def _operate(tx: Translator, instruction: Instruction) -> bool:
    name = vars(dis)["_nb_ops"][instruction.arg][0] if instruction.opname == "BINARY_OP" else instruction.opname
    function, (left, right) = _OPERATORS.get(name.partition("_")[2]), tx.stack[-2:]
    if not (function and text.operation_needs_values(function, left, right) and is_in_deferred_call(tx)):
        return False
    return _replace_operands(tx, 2, text.postpone(tx, function, [left, right], gives_text=text.is_text(left)))


def _replace_operands(tx: Translator, count: int, result: VariableTracker | None) -> bool:
    if result is not None:
        tx.popn(count)
        tx.push(result)
    return result is not None
