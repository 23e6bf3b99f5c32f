"""Up to torch 2.6, Dynamo runs a generator to its end as soon as it is made. Ours runs when an item is asked for."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import ObservedException, Unsupported
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.lists import ListIteratorVariable

from dynamo_subclass_fix.torch_api.compilation import has_failed, is_fullgraph, proved_wrong, restart, site_of
from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import (
    MUTATION_FIELD,
    Arguments,
    Keywords,
    Original,
    Translator,
    call_pinned,
    const,
    is_a,
    known_value,
    pinned,
    unwrapped,
)
from dynamo_subclass_fix.tracing.inherited.iteration import contains, next_or_default, step_by_step
from dynamo_subclass_fix.tracing.inherited.unfinished import IS_UNFINISHED, cleans_up, refuse_generator
from dynamo_subclass_fix.tracing.state import is_ours_to_mend

_UNTRACEABLE = "has a step that cannot be traced"
_RAISES = "raises an error or returns a value"
_IS_READ_AHEAD = "is used in a way that would run it too early"
_TAKE_ALL_AT_ONCE = (itertools.product, itertools.combinations, itertools.permutations)


class _Items(list[VariableTracker]):
    """Those that a body has yielded and nobody has taken yet."""

    def __init__(self, body: Any, run: Callable[[], None]) -> None:
        self.body, self._run, self.site = body, run, site_of(body)
        self.is_started = self.is_finished = False

    def give_up(self, reason: str) -> NoReturn:
        """The graph breaks where the generator is made."""
        restart(self.body, [(self.site, reason)], f"a generator {reason}")

    def advance(self) -> None:
        """Run the body until it yields or ends."""
        body, count = self.body, len(self)
        if body.output.should_exit:
            self.give_up(IS_UNFINISHED)
        self.is_started, body.parent = True, body.output.current_tx
        body.strict_checks_fn = body.parent.strict_checks_fn
        body.step = lambda: type(body).step(body) and len(self) == count
        try:
            self._run()
        except ObservedException:
            self.give_up(_RAISES)
        except Unsupported as unsupported:
            if is_fullgraph(body):
                raise
            unsupported.remove_from_stats()
            self.give_up(_UNTRACEABLE)
        body.parent.inconsistent_side_effects |= body.inconsistent_side_effects
        self.is_finished = len(self) == count
        if self.is_finished and known_value(body.symbolic_result, default=self) is not None:
            self.give_up(_RAISES)


class Generator(ListIteratorVariable):
    """Dynamo reads `items` where it needs all of them, and that runs the rest of the body."""

    _nonvar_fields = ListIteratorVariable._nonvar_fields | {"ready", "reader"}
    ready: _Items
    #: The frame and the instruction that have read `items`. Nothing tells whether they have used them up.
    reader: tuple[Translator | None, object] | None = None

    @property
    def items(self) -> Arguments:  # type: ignore[override]
        self._check_reader()
        tx = self.ready.body.output.current_tx
        tx.output.side_effects.mutation(self)
        while not self.ready.is_finished:
            self.ready.advance()
        self.reader = self.reader or (tx, tx.current_instruction)
        return list(self.ready)

    def _check_reader(self) -> None:
        running = [(frame, frame.current_instruction) for frame in frames_of(self.ready.body.output.current_tx)]
        if self.reader is not None and self.ready and self.reader not in running:
            self.ready.give_up(_IS_READ_AHEAD)

    def has_unpack_var_sequence(self, tx: Translator) -> bool:
        return True

    def next_variable(self, tx: Translator) -> VariableTracker:
        self._check_reader()
        tx.output.side_effects.mutation(self)
        if not self.ready.is_finished:
            self.ready.advance()
        if self.ready:
            return self.ready.pop(0)
        return ListIteratorVariable([], **{MUTATION_FIELD: vars(self)[MUTATION_FIELD]}).next_variable(tx)

    def call_method(self, tx: Translator, name: str, args: Arguments, kwargs: Keywords) -> VariableTracker:
        if name == "__contains__":
            return call_pinned(tx, contains, self, *args)
        return super().call_method(tx, name, args, kwargs)

    def python_type(self) -> type:
        return types.GeneratorType

    def __repr__(self) -> str:
        return f"Generator({self.ready.body.f_code.co_name})"

    def clone(self, **_: object) -> Generator:
        return self

    def reconstruct(self, codegen: PyCodegen) -> None:
        if self.ready or not self.ready.is_finished:
            self.ready.give_up(IS_UNFINISHED)
        ListIteratorVariable([]).reconstruct(codegen)


def put_off(original: Callable[[Any], None], body: Any) -> None:
    """Wraps the `run` of a generator's translator. Torch's own generators only pass on what they are given."""
    is_torchs = str(body.f_globals.get("__name__")).partition(".")[0] == "torch"
    if (is_torchs and not _generators_among(list(body.symbolic_locals.values()))) or not is_ours_to_mend(body, put_off):
        return original(body)
    items = _Items(body, functools.partial(original, body))
    if has_failed(body, (items.site, _UNTRACEABLE)):
        original(body)  # It breaks the graph with a better reason.
    for reason in (_UNTRACEABLE, _RAISES, IS_UNFINISHED, _IS_READ_AHEAD):
        if has_failed(body, (items.site, reason)):
            refuse_generator(body.parent, body.f_code, reason)
    body.generated_items, body.symbolic_result = items, const(None)
    return None


def make_generator(original: Original, tx: Translator, *args: object) -> VariableTracker:
    """Wraps the inlining of a call."""
    result = original(tx, *args)
    if type(result) is ListIteratorVariable and type(result.items) is _Items:
        items = vars(result)["ready"] = vars(result).pop("items")
        result.__class__, code = Generator, items.body.f_code
        if cleans_up(code) and proved_wrong(tx, make_generator, lambda: items.is_started and not items.is_finished):
            refuse_generator(tx, code, IS_UNFINISHED)
    return result


def _generators_among(trackers: Arguments) -> list[Generator]:
    return [each for each in map(unwrapped, trackers) if is_a(each, Generator)]


def pass_generators(
    original: Callable[..., None], tx: Translator, callee: VariableTracker, args: Arguments, kwargs: Keywords
) -> None:
    """Wraps each call. Dynamo's `zip`, `any` and the like would take all items at once."""
    if not (generators := _generators_among([*args, *kwargs.values()])):
        return original(tx, callee, args, kwargs)
    function = known_value(callee.realize())
    if function is iter:
        return tx.push(args[0])
    if function is next and len(args) == 2:
        return tx.push(call_pinned(tx, next_or_default, *args))
    if ours := step_by_step(function):
        return original(tx, pinned(tx, ours), args, kwargs)
    if getattr(function, "__module__", None) == "itertools" and function not in _TAKE_ALL_AT_ONCE:
        generators[0].ready.give_up(_IS_READ_AHEAD)
    original(tx, callee, args, kwargs)
    for generator in generators:
        if generator.reader is not None and generator.reader[0] is tx:
            generator.reader = None, None  # A loop may come to the same instruction again.
    return None
