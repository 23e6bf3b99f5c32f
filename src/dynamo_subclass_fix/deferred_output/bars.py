"""tqdm. A bar made in compiled code is a variable that files each step; the replay drives a real bar through them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch._dynamo import variables
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable
from torch._dynamo.variables.iter import IteratorVariable

from dynamo_subclass_fix.deferred_output.calls import OwnVariable
from dynamo_subclass_fix.deferred_output.capture import CannotDefer, breaking_unless_deferred, combine, constant
from dynamo_subclass_fix.deferred_output.messages import defer_method
from dynamo_subclass_fix.deferred_output.replay import Scratch
from dynamo_subclass_fix.deferred_output.script import Script
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.refusals import break_graph
from dynamo_subclass_fix.torch_api.trackers import call_builtin, pending_writes

_RETURN_A_VALUE = ("update", "refresh", "display")
METHODS = frozenset(
    {"clear", "close", "reset", "unpause", "write", *_RETURN_A_VALUE}
    | {"set_description", "set_description_str", "set_postfix", "set_postfix_str"}
)
#: Attributes that only one method changes. Any method may change the others.
_CHANGED_ONLY_BY = {"disable": "close", "total": "reset"}
_NONE = variables.ConstantVariable.create(None)


def is_bar_class(value: Any) -> bool:
    base = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)


def _is_from_tqdm(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "tqdm"


def is_range_shortcut(function: Any) -> bool:
    return _is_from_tqdm(function) and getattr(function, "__name__", "") in ("trange", "tnrange", "tarange")


def _check_result_is_unused(tx: Any, name: str) -> None:
    if name in _RETURN_A_VALUE and tx.next_instruction.opname != "POP_TOP":
        raise CannotDefer(Cause.OUTPUT_RESULT_USED, "its result depends on the clock")


def call_outside_bar(bar: Any, source: Any, name: str, tx: Any, args: Any, kwargs: Any) -> Any:
    _check_result_is_unused(tx, name)
    script = Script.of(tx)
    effects = tx.output.side_effects
    is_read = any(_may_change(name, attribute) for attribute in script.bar_reads.get(id(bar), ()))
    if is_read or (bar in effects and pending_writes(tx, effects[bar])):
        raise CannotDefer(Cause.BAR_STATE, "the compiled code also reads or sets the bar's attributes")
    script.bar_calls.setdefault(id(bar), set()).add(name)
    return defer_method(source, name, tx, args, kwargs)


def note_attribute_read(tx: Any, bar: Any, attribute: str) -> None:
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


class _Placeholders:
    """Gives the real bar as many items as the trace took from the program's iterable."""

    def __init__(self, taken: list[int]) -> None:
        self._taken = taken

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None, self._taken[0])


class _SizedPlaceholders(_Placeholders):
    def __init__(self, taken: list[int], length: int) -> None:
        super().__init__(taken)
        self._length = length

    def __len__(self) -> int:
        return self._length


def make_bar(cls: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for name in ("__new__", "__init__", "__iter__", "__len__", "__enter__", "__exit__"):
        if not _is_from_tqdm(next(base for base in cls.__mro__ if name in vars(base))):
            raise CannotDefer(Cause.BAR_LIFETIME, f"{cls.__name__} overrides `{name}`")
    kwargs = dict(kwargs)
    iterable = (args[0] if args else kwargs.pop("iterable", _NONE)).realize()
    bar = BarVariable(tx, cls, None if isinstance(iterable, type(_NONE)) and iterable.value is None else iterable)
    camera = Script.of(tx).camera(tx)
    if bar.iterable is None:
        items = constant(None)
    elif bar.is_sized:
        items = combine(_SizedPlaceholders, [constant(bar.taken), camera.take(call_builtin(tx, len, iterable))])
    else:
        items = constant(_Placeholders(bar.taken))
    given = camera.arguments(args[1:], kwargs)
    return bar.open(tx, combine(lambda first, rest: (cls, (first, *rest[0]), rest[1]), [items, given]))


def make_range_bar(shortcut: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    bar = BarVariable(tx, sys.modules["tqdm.std"].tqdm, call_builtin(tx, range, *args))
    return bar.open(tx, combine(lambda given: (shortcut, *given), [Script.of(tx).camera(tx).arguments(args, kwargs)]))


def _make(key: object, scratch: Scratch, call: Any) -> Callable[[], Any]:
    function, args, kwargs = call
    return lambda: scratch.update({key: function(*args, **kwargs)})


def _call(key: object, name: str, scratch: Scratch, given: Any) -> Callable[[], Any]:
    return functools.partial(getattr(scratch[key], name), *given[0], **given[1])


def _start(key: object, bar_key: object, scratch: Scratch, nothing: None) -> Callable[[], Any]:
    return lambda: scratch.update({key: iter(scratch[bar_key])})


def _open_block(key: object, bar_key: object, scratch: Scratch, nothing: None) -> Callable[[], Any]:
    def block(bar: Any) -> Iterator[None]:
        with bar:
            yield

    return functools.partial(next, scratch.setdefault(key, block(scratch[bar_key])))


def _advance(key: object, scratch: Scratch, nothing: None) -> Callable[[], Any]:
    return functools.partial(next, scratch[key], None)


class _Confined(OwnVariable):
    """The real object exists only during the replay, so the variable cannot leave the graph."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.key = object()

    def file(self, tx: Any, prepare: Callable[..., Any], arguments: Any = None) -> None:
        script = Script.of(tx)
        with breaking_unless_deferred("a progress bar"):
            if not any(variable is self for variable in script.finalised_when_dropped):
                raise CannotDefer(Cause.BAR_LIFETIME, "it is kept where the tracer cannot follow it")
            script.step(tx, prepare, arguments or constant(None), subject=self)

    def read_attribute(self, tx: Any, name: str) -> Any:
        break_graph(Cause.BAR_STATE, f"`{name}` of a progress bar is not known until the graph has run")

    def tp_setattro_impl(self, tx: Any, *name_and_value: Any) -> NoReturn:
        break_graph(Cause.BAR_STATE, "an attribute is set on a progress bar that compiled code made")

    def reconstruct(self, codegen: Any) -> NoReturn:
        break_graph(Cause.BAR_LIFETIME, "a progress bar that compiled code made outlives its graph")

    reconstruct_type = reconstruct

    def module_name(self) -> NoReturn:
        self.reconstruct(None)

    fn_name = module_name


class BarVariable(_Confined, ContextWrappingVariable):
    def __init__(self, tx: Any, cls: type, iterable: Any) -> None:
        super().__init__(())
        self.cls, self.iterable, self.taken, self.was_iterated = cls, iterable, [0], False
        self.is_sized = iterable is not None and _has_length(tx, iterable)
        self._blocks: list[object] = []

    def python_type(self) -> type:
        return self.cls

    def open(self, tx: Any, call: Any) -> BarVariable:
        Script.of(tx).finalised_when_dropped.append(self)
        self.file(tx, functools.partial(_make, self.key), call)
        return self

    def read_attribute(self, tx: Any, name: str) -> Any:
        if name not in METHODS:
            return super().read_attribute(tx, name)
        return variables.GetAttrVariable(self, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in METHODS:
            return super().call_method(tx, name, args, kwargs)
        with breaking_unless_deferred(f"`{name}` of a progress bar"):
            _check_result_is_unused(tx, name)
            given = Script.of(tx).camera(tx).arguments(args, kwargs)
        self.file(tx, functools.partial(_call, self.key, name), given)
        return _NONE

    def iterate(self, tx: Any) -> Any:
        if self.iterable is None or self.was_iterated:
            break_graph(Cause.BAR_LIFETIME, "a progress bar is iterated twice, or without an iterable")
        self.was_iterated = True
        iterator = _BarIterator(self, call_builtin(tx, iter, self.iterable))
        Script.of(tx).finalised_when_dropped.append(iterator)
        iterator.file(tx, functools.partial(_start, iterator.key, self.key))
        return iterator

    def enter(self, tx: Any) -> Any:
        self._blocks.append(object())
        self.file(tx, functools.partial(_open_block, self._blocks[-1], self.key))
        return self

    def exit(self, tx: Any, *exception: Any) -> Any:
        self.file(tx, functools.partial(_advance, self._blocks.pop()))
        return _NONE


def _has_length(tx: Any, iterable: Any) -> bool:
    is_iterator = isinstance(iterable, (IteratorVariable, variables.ListIteratorVariable))
    if is_iterator or any(iterable is unsized for unsized in Script.of(tx).unsized):
        return False
    return hasattr(iterable.python_type(), "__len__")


class _Steps(_Confined, IteratorVariable):
    def python_type(self) -> type:
        return itertools.chain

    def iterate(self, tx: Any) -> Any:
        return self


class _BarIterator(_Steps):
    def __init__(self, bar: BarVariable, items: Any) -> None:
        super().__init__()
        self.bar, self.items = bar, items

    def advance(self, tx: Any) -> Any:
        self.file(tx, functools.partial(_advance, self.key))
        with Script.of(tx).using(self):
            item = self.items.next_variable(tx)
        self.bar.taken[0] += 1
        return item


class _InStep(_Steps):
    """`zip` or `enumerate` of a bar. Dynamo's own may drain the bar before the loop's body has run once."""

    def __init__(self, iterators: list[Any], count_from: int | None = None) -> None:
        super().__init__()
        self.iterators, self.count = iterators, count_from

    def advance(self, tx: Any) -> Any:
        with Script.of(tx).using(self):
            items = [iterator.next_variable(tx) for iterator in self.iterators]
        if self.count is not None:
            items.insert(0, variables.ConstantVariable.create(self.count))
            self.count += 1
        return variables.TupleVariable(items)


def _drain(iterable: Any) -> list[Any]:
    return [item for item in iterable]  # noqa: C416 - `list()` is what this stands in for


def is_deferred_bar(variable: Any) -> bool:
    return issubclass(type(variable.unwrap()), _Confined)


def apply_builtin(function: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A builtin called on a deferred bar, or None to leave it to Dynamo."""
    first = args[0].realize()
    if function is iter and len(args) == 1:
        return first.iterate(tx)
    if function is len and isinstance(first, BarVariable) and first.is_sized:
        return call_builtin(tx, len, first.iterable)
    if function in (list, tuple):
        return call_builtin(tx, function, variables.UserFunctionVariable(_drain).call_function(tx, [first], {}))
    if function is enumerate:
        start = [*args[1:], *kwargs.values(), variables.ConstantVariable.create(0)][0]
        return _InStep([first.iterate(tx)], start.guard_as_python_constant())
    if function is zip and not kwargs:
        zipped = _InStep([])
        with Script.of(tx).using([zipped, *args]):
            for part in args:
                zipped.iterators.append(part.iterate(tx) if is_deferred_bar(part) else call_builtin(tx, iter, part))
        return zipped
    return None
