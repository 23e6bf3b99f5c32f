"""Have print, warnings, logging and tqdm compile under `fullgraph=True`.

This is every place where the package `deferred_output` steps into Dynamo.
"""

from __future__ import annotations

from torch._dynamo import variables
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.misc import StringFormatVariable

from dynamo_subclass_fix.deferred_output import recovery, text
from dynamo_subclass_fix.deferred_output.capture import note_formatting
from dynamo_subclass_fix.deferred_output.instructions import wrap_arithmetic, wrap_formatting
from dynamo_subclass_fix.deferred_output.routing import call_function, format_field, operate, read_attribute
from dynamo_subclass_fix.deferred_output.script import note_end
from dynamo_subclass_fix.patching.seams import Seams
from dynamo_subclass_fix.torch_api.bytecode import precede_instruction
from dynamo_subclass_fix.torch_api.trackers import GETATTR_HOOK


def install(seams: Seams) -> None:
    seams.wrap(InstructionTranslatorBase, "call_function", call_function, expects=("self", "fn", "args", "kwargs"))
    seams.wrap(variables.UserDefinedObjectVariable, GETATTR_HOOK, read_attribute, ("self", "tx", "name"))
    seams.wrap(StringFormatVariable, "__init__", note_formatting, expects=("self", "format_string"))
    seams.wrap(OutputGraph, "call_user_compiler", recovery.call_user_compiler, expects=("self", "gm"))
    seams.require(OutputGraph, "install_global", expects=("self", "prefix", "value"))
    seams.wrap(OutputGraph, "compile_subgraph", note_end, expects=("self", "tx"))
    precede_instruction(seams, "IS_OP", text.refuse_identity_test)
    wrap_formatting(seams, format_field)
    wrap_arithmetic(seams, operate)
