"""Calls as Dynamo's translator sees them: what is called, and what would catch its errors."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.deferred_output.old_releases import object_of


class Callee(NamedTuple):
    """What is called: a function, or the method `name` of the variable `owner`."""

    function: Any = None
    owner: Any = None
    name: str = ""


def callee_of(tx: Any, variable: Any) -> Callee:
    fields = vars(variable)
    owner = fields.get("obj", fields.get("im_self"))
    if isinstance(owner, VariableTracker):
        name = fields.get("name") or fields.get("method_name") or getattr(fields.get("descriptor"), "__name__", None)
        if name is None:
            inner = fields.get("im_func", fields.get("fn"))
            function = object_of(tx, inner.realize() if isinstance(inner, VariableTracker) else variable)
            name = getattr(function, "__name__", "")
        return Callee(owner=owner, name=name)
    return Callee(function=object_of(tx, variable))


def has_except_clause(tx: Any) -> bool:
    """Whether an `except` of this frame covers its current instruction."""
    if sys.version_info < (3, 11):  # An `except` starts by copying the exception, or by dropping it.
        handlers = [block.target for block in tx.block_stack if block.inst.opname == "SETUP_FINALLY"]
        return any(handler.opname in ("DUP_TOP", "POP_TOP") for handler in handlers)
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        handler = entry.target
        if handler.opname == "PUSH_EXC_INFO":
            for index, instruction in enumerate(tx.instructions[tx.indexof[handler] + 1 :]):
                is_bare = index == 0 and instruction.opname == "POP_TOP"
                if is_bare or instruction.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
                    return True
                if instruction.opname in ("RERAISE", "WITH_EXCEPT_START"):
                    break
        entry = handler.exn_tab_entry
    return False


class OwnVariable(VariableTracker):
    """A variable with one spelling of attribute access and iteration, whichever the release uses."""

    def read_attribute(self, tx: Any, name: str) -> Any:
        raise NotImplementedError

    def iterate(self, tx: Any) -> Any:
        raise NotImplementedError

    def advance(self, tx: Any) -> Any:
        raise NotImplementedError

    def var_getattr(self, tx: Any, name: str) -> Any:
        return self.read_attribute(tx, name)

    def tp_iter_impl(self, tx: Any) -> Any:
        return self.iterate(tx)

    def next_variable(self, tx: Any) -> Any:
        return self.advance(tx)

    tp_getattro_impl = var_getattr
    tp_iternext_impl = next_variable

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "__iter__":
            return self.iterate(tx)
        if name == "__next__":
            return self.advance(tx)
        return self.read_attribute(tx, name).call_function(tx, args, kwargs)
