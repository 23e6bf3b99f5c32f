"""The bytecode that Dynamo runs around a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import create_call_function, create_instruction

from dynamo_subclass_fix.compat.trackers import pin


def emit_call(codegen: Any, function: Callable[..., Any], *arguments: Any) -> None:
    """Leave `function(*arguments)` on the stack. An argument is a tracker, a source or a partial that emits it."""
    name = pin(codegen.tx, function).global_name
    codegen.extend_output(codegen.load_function_name(name, True))
    for argument in arguments:
        codegen.clear_tos()
        argument() if isinstance(argument, functools.partial) else codegen(argument)
    codegen.extend_output(create_call_function(len(arguments), False))
    codegen.clear_tos()


def emit_pop(codegen: Any) -> None:
    codegen.extend_output([create_instruction("POP_TOP")])
