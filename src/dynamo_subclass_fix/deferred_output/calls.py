"""Calls as Dynamo's translator sees them: what is called, and what would catch its errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._dynamo.variables import VariableTracker

from dynamo_subclass_fix.deferred_output.old_releases import object_of
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator


class CannotDefer(Exception):
    """Why a call cannot be deferred, as a clause. Whoever knows the call's name turns it into a graph break."""

    def __init__(self, cause: Cause, why: str) -> None:
        super().__init__(why)
        self.cause = cause


@contextlib.contextmanager
def breaking_unless_deferred(call: str) -> Iterator[None]:
    try:
        yield
    except CannotDefer as obstacle:
        break_graph(obstacle.cause, f"{call} cannot be deferred until after the graph: {obstacle}")


class CallSite(NamedTuple):
    """The frame that makes a call, and what it passes."""

    tx: Translator
    args: Arguments
    kwargs: Keywords

    @property
    def given(self) -> Arguments:
        return [*self.args, *self.kwargs.values()]


class Callee(NamedTuple):
    """What is called: a function, or the method `name` of the variable `owner`."""

    function: object = None
    owner: Any = None
    name: str = ""


def callee_of(tx: Translator, variable: VariableTracker) -> Callee:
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


class OwnVariable(VariableTracker):
    """Sends the hooks of every release to three methods: `var_getattr`, `tp_iter_impl` and `next_variable`."""

    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        raise NotImplementedError

    def tp_iter_impl(self, tx: Translator) -> VariableTracker:
        raise NotImplementedError

    def next_variable(self, tx: Translator) -> VariableTracker:
        raise NotImplementedError

    def tp_getattro_impl(self, tx: Translator, name: str) -> VariableTracker:
        return self.var_getattr(tx, name)

    def tp_iternext_impl(self, tx: Translator) -> VariableTracker:
        return self.next_variable(tx)

    def call_method(self, tx: Translator, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
        if name == "__iter__":
            return self.tp_iter_impl(tx)
        if name == "__next__":
            return self.next_variable(tx)
        return self.var_getattr(tx, name).call_function(tx, args, kwargs)
