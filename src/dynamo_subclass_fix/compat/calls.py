"""Calls as Dynamo's translator sees them: the callee and its frames."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch._dynamo
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import VariableTracker

from dynamo_subclass_fix.compat.release import RELEASE
from dynamo_subclass_fix.compat.source_values import value_in

#: Before this, Dynamo runs a generator to its end as soon as it is called.
GENERATORS_ARE_LAZY = RELEASE >= (2, 7)
#: Before this, an f-string shows a symbolic number as its symbol, such as `s0`.
FORMATS_SYMBOLS_BY_VALUE = RELEASE >= (2, 5)
#: Whether Dynamo refuses an attribute that is a bound method of another object.
REFUSES_BORROWED_METHODS = RELEASE == (2, 5)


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


def object_of(tx: Any, variable: Any) -> Any:
    """The function, class or instance that a realised variable stands for, or None."""
    fields = vars(variable)
    for field in ("wrapper_obj", "fn", "value", "_fn"):
        if field in fields:
            return fields[field]
    if RELEASE < (2, 6) and isinstance(variable, torch._dynamo.variables.misc.LoggingLoggerVariable):
        return value_in(tx, variable.source)
    return vars(type(variable)).get("_fn")  # Some builtins have a class of their own.


def cache_around(tx: Any, variable: Any) -> Any:
    """The `functools.lru_cache` wrapper that Dynamo bypasses in calling this variable, or None."""
    fields = vars(variable)
    if isinstance(fields.get("fn"), VariableTracker):
        fields = vars(fields["fn"].realize())
    wrapper, source = fields.get("wrapper_obj"), variable.source
    if RELEASE < (2, 5) and isinstance(source, AttrSource) and source.member == "__wrapped__":
        wrapper = value_in(tx, source.base)
    return wrapper if hasattr(wrapper, "cache_info") else None


def is_ignored(function: Any) -> bool:
    """Whether the user has told Dynamo to drop calls to this function or bound method."""
    setting = "ignore_logging_functions" if RELEASE >= (2, 11) else "ignore_logger_methods"
    ignored = getattr(torch._dynamo.config, setting, ())
    return any(entry in (function, getattr(function, "__func__", function)) for entry in ignored)


def frames_of(tx: Any) -> Iterator[Any]:
    """The translator and those that inlined it, innermost first."""
    while tx is not None:
        yield tx
        tx = getattr(tx, "parent", None)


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
