"""tqdm. A bar made in compiled code is a variable that files each step; the replay drives a real bar through them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch._dynamo import variables
from torch._dynamo.source import Source
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable
from torch._dynamo.variables.iter import IteratorVariable

from dynamo_subclass_fix.deferred_output.calls import CallSite, CannotDefer, OwnVariable, breaking_unless_deferred
from dynamo_subclass_fix.deferred_output.capture import Captured, Postponed, combine, constant
from dynamo_subclass_fix.deferred_output.messages import defer_method
from dynamo_subclass_fix.deferred_output.replay import Action, Scratch
from dynamo_subclass_fix.deferred_output.script import Script, camera_for
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import Arguments, Keywords, Translator, call_builtin, const, pending_writes

_RETURN_A_VALUE = ("update", "refresh", "display")
METHODS = frozenset(
    {"clear", "close", "reset", "unpause", "write", *_RETURN_A_VALUE}
    | {"set_description", "set_description_str", "set_postfix", "set_postfix_str"}
)
#: Attributes that only one method changes. Any method may change the others.
_CHANGED_ONLY_BY = {"disable": "close", "total": "reset"}


def is_bar_class(value: object) -> bool:
    base = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)


def _is_from_tqdm(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "tqdm"


def is_range_shortcut(function: object) -> bool:
    return _is_from_tqdm(function) and getattr(function, "__name__", "") in ("trange", "tnrange", "tarange")


def _check_result_is_unused(tx: Translator, name: str) -> None:
    if name in _RETURN_A_VALUE and tx.next_instruction.opname != "POP_TOP":
        raise CannotDefer(Cause.OUTPUT_RESULT_USED, "its result depends on the clock")


def call_outside_bar(bar: object, source: Source, name: str, site: CallSite) -> VariableTracker:
    _check_result_is_unused(site.tx, name)
    script, effects = Script.of(site.tx), site.tx.output.side_effects
    is_read = any(_may_change(name, attribute) for attribute in script.bar_reads.get(id(bar), ()))
    if is_read or (bar in effects and pending_writes(site.tx, effects[bar])):
        raise CannotDefer(Cause.BAR_STATE, "the compiled code also reads or sets the bar's attributes")
    script.bar_calls.setdefault(id(bar), set()).add(name)
    return defer_method(source, name, site)


def note_attribute_read(tx: Translator, bar: object, attribute: str) -> None:
    if callable(getattr(type(bar), attribute, None)):
        return
    script = Script.of(tx)
    if any(_may_change(name, attribute) for name in script.bar_calls.get(id(bar), ())):
        break_graph(
            Cause.BAR_STATE, f"`{attribute}` of a progress bar is not known until its deferred updates are made"
        )
    script.bar_reads.setdefault(id(bar), set()).add(attribute)


def _may_change(method: str, attribute: str) -> bool:
    return _CHANGED_ONLY_BY.get(attribute, method) == method


@dataclass
class _Placeholders:
    """Gives the real bar as many items as the trace took from the program's iterable."""

    taken: list[int]

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None, self.taken[0])


@dataclass
class _SizedPlaceholders(_Placeholders):
    length: int

    def __len__(self) -> int:
        return self.length


def make_bar(cls: type, site: CallSite) -> BarVariable:
    for name in ("__new__", "__init__", "__iter__", "__len__", "__enter__", "__exit__"):
        if not _is_from_tqdm(next(base for base in cls.__mro__ if name in vars(base))):
            raise CannotDefer(Cause.BAR_LIFETIME, f"{cls.__name__} overrides `{name}`")
    tx, args, kwargs = site.tx, site.args, dict(site.kwargs)
    iterable = (args[0] if args else kwargs.pop("iterable", const(None))).realize()
    is_none = isinstance(iterable, variables.ConstantVariable) and iterable.value is None
    bar = BarVariable(tx, cls, None if is_none else iterable)
    if bar.is_sized:
        items = combine(_SizedPlaceholders, constant(bar.taken), camera_for(tx).take(call_builtin(tx, len, iterable)))
    else:
        items = constant(None if bar.iterable is None else _Placeholders(bar.taken))
    return bar.open(cls, CallSite(tx, [Postponed(items), *args[1:]], kwargs))


def make_range_bar(shortcut: object, site: CallSite) -> BarVariable:
    bar = BarVariable(site.tx, sys.modules["tqdm.std"].tqdm, call_builtin(site.tx, range, *site.args))
    return bar.open(shortcut, site)


# These prepare the steps of the replay. They are given keys, since they may not hold on to Dynamo's variables.
def _make(scratch: Scratch, key: object, function: Callable[..., object], args: tuple, kwargs: dict) -> Action:
    return lambda: scratch.update({key: function(*args, **kwargs)})


def _call(scratch: Scratch, key: object, name: str, args: tuple, kwargs: dict) -> Action:
    return functools.partial(getattr(scratch[key], name), *args, **kwargs)


def _start(scratch: Scratch, key: object, bar_key: object) -> Action:
    return lambda: scratch.update({key: iter(scratch[bar_key])})


def _open_block(scratch: Scratch, key: object, bar_key: object) -> Action:
    def block(bar: Any) -> Iterator[None]:
        with bar:
            yield

    return functools.partial(next, scratch.setdefault(key, block(scratch[bar_key])))


def _advance(scratch: Scratch, key: object) -> Action:
    return functools.partial(next, scratch[key], None)


class _Confined(OwnVariable):
    """The real object exists only during the replay, so the variable cannot leave the graph."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.key = constant(object())

    def file(self, tx: Translator, prepare: Callable[..., Action], *parts: Captured) -> None:
        script = Script.of(tx)
        with breaking_unless_deferred("a progress bar"):
            if not any(variable is self for variable in script.finalised_when_dropped):
                raise CannotDefer(Cause.BAR_LIFETIME, "it is kept where the tracer cannot follow it")
            script.file_step(tx, self, prepare, *parts)

    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        break_graph(Cause.BAR_STATE, f"`{name}` of a progress bar is not known until the graph has run")

    def tp_setattro_impl(self, tx: Translator, *name_and_value: object) -> NoReturn:
        break_graph(Cause.BAR_STATE, "an attribute is set on a progress bar that compiled code made")

    def reconstruct(self, codegen: object) -> NoReturn:
        break_graph(Cause.BAR_LIFETIME, "a progress bar that compiled code made outlives its graph")

    reconstruct_type = reconstruct

    def module_name(self) -> NoReturn:
        self.reconstruct(None)

    fn_name = module_name


class BarVariable(_Confined, ContextWrappingVariable):
    def __init__(self, tx: Translator, cls: type, iterable: Any) -> None:
        super().__init__(())
        self.cls, self.iterable, self.taken, self.was_iterated = cls, iterable, [0], False
        self.is_sized = iterable is not None and _has_length(tx, iterable)
        self._blocks: list[Captured] = []

    def python_type(self) -> type:
        return self.cls

    def open(self, maker: object, site: CallSite) -> BarVariable:
        given = camera_for(site.tx).arguments(site.args, site.kwargs)
        Script.of(site.tx).finalised_when_dropped.append(self)
        self.file(site.tx, _make, self.key, constant(maker), *given)
        return self

    def var_getattr(self, tx: Translator, name: str) -> VariableTracker:
        return variables.GetAttrVariable(self, name) if name in METHODS else super().var_getattr(tx, name)

    def call_method(self, tx: Translator, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
        if name not in METHODS:
            return super().call_method(tx, name, args, kwargs)
        with breaking_unless_deferred(f"`{name}` of a progress bar"):
            _check_result_is_unused(tx, name)
            given = camera_for(tx).arguments(args, kwargs)
        self.file(tx, _call, self.key, constant(name), *given)
        return const(None)

    def tp_iter_impl(self, tx: Translator) -> VariableTracker:
        if self.iterable is None or self.was_iterated:
            break_graph(Cause.BAR_LIFETIME, "a progress bar is iterated twice, or without an iterable")
        self.was_iterated = True
        iterator = _BarIterator(self, call_builtin(tx, iter, self.iterable))
        Script.of(tx).finalised_when_dropped.append(iterator)
        iterator.file(tx, _start, iterator.key, self.key)
        return iterator

    def enter(self, tx: Translator) -> VariableTracker:
        self._blocks.append(constant(object()))
        self.file(tx, _open_block, self._blocks[-1], self.key)
        return self

    def exit(self, tx: Translator, *exception: object) -> VariableTracker:
        self.file(tx, _advance, self._blocks.pop())
        return const(None)


def _has_length(tx: Translator, iterable: VariableTracker) -> bool:
    is_iterator = isinstance(iterable, (IteratorVariable, variables.ListIteratorVariable))
    if is_iterator or any(iterable is unsized for unsized in Script.of(tx).unsized):
        return False
    return hasattr(iterable.python_type(), "__len__")


class _Steps(_Confined, IteratorVariable):
    def python_type(self) -> type:
        return itertools.chain

    def tp_iter_impl(self, tx: Translator) -> VariableTracker:
        return self


class _BarIterator(_Steps):
    def __init__(self, bar: BarVariable, items: VariableTracker) -> None:
        super().__init__()
        self.bar, self.items = bar, items

    def next_variable(self, tx: Translator) -> VariableTracker:
        self.file(tx, _advance, self.key)
        with Script.of(tx).using(self):
            item = self.items.next_variable(tx)
        self.bar.taken[0] += 1
        return item


class _InStep(_Steps):
    """`zip` or `enumerate` of a bar. Dynamo's own may drain the bar before the loop's body has run once."""

    def __init__(self, iterators: Arguments, count_from: int | None = None) -> None:
        super().__init__()
        self.iterators, self.count = iterators, count_from

    def next_variable(self, tx: Translator) -> VariableTracker:
        with Script.of(tx).using(self):
            items = [iterator.next_variable(tx) for iterator in self.iterators]
        if self.count is not None:
            items.insert(0, const(self.count))
            self.count += 1
        return variables.TupleVariable(items)


def _drain(iterable: Iterable[object]) -> list[object]:
    return [item for item in iterable]  # noqa: C416 - traced in place of `list()`


def is_deferred_bar(variable: VariableTracker) -> bool:
    return issubclass(type(variable.unwrap()), _Confined)


def apply_builtin(function: object, site: CallSite) -> VariableTracker | None:
    """A builtin called on a deferred bar, or None to leave it to Dynamo."""
    tx, kwargs = site.tx, site.kwargs
    args: list[Any] = site.args
    first = args[0].realize()
    if function is iter and len(args) == 1:
        return first.tp_iter_impl(tx)
    if function is len and isinstance(first, BarVariable) and first.is_sized:
        return call_builtin(tx, len, first.iterable)
    if function in (list, tuple):
        return call_builtin(tx, function, variables.UserFunctionVariable(_drain).call_function(tx, [first], {}))
    if function is enumerate:
        start = [*site.given, const(0)][1]
        return _InStep([first.tp_iter_impl(tx)], start.guard_as_python_constant())
    if function is zip and not kwargs:
        zipped = _InStep([])
        with Script.of(tx).using([zipped, *args]):
            for part in args:
                zipped.iterators.append(
                    part.tp_iter_impl(tx) if is_deferred_bar(part) else call_builtin(tx, iter, part)
                )
        return zipped
    return None
