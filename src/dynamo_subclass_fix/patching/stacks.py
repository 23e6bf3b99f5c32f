"""Putting our wrappers round a function that other libraries may also wrap, or have imported."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from dynamo_subclass_fix.patching import usage

ABSENT = object()
Action = Callable[[], object]
#: Takes the function that it wraps, and then that function's arguments.
Wrapping = Callable[..., object]


class Site(NamedTuple):
    """An attribute of a class or a module or, with a number for its name, an item of a list."""

    owner: Any
    name: str | int

    def read(self) -> Any:
        return self.owner[self.name] if isinstance(self.name, int) else inspect.getattr_static(self.owner, self.name)

    def _own_value(self) -> object:
        return self.owner[self.name] if isinstance(self.name, int) else vars(self.owner).get(self.name, ABSENT)

    def _write(self, value: object) -> None:
        if isinstance(self.name, int):
            self.owner[self.name] = value
        elif value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)

    def put(self, value: object) -> Action:
        """Returns the undoing, which does nothing if another library has since put its own patch over ours."""
        before = self._own_value()
        self._write(value)
        return lambda: self._write(before) if self._own_value() is value else None


class Layer(NamedTuple):
    #: The patch's position among the patches, and then this wrapper's among the patch's. The highest is outermost.
    rank: tuple[float, int]
    wrapper: Wrapping
    #: Empty for a wrapper that belongs to no patch.
    patch: str


class Stack:
    """One function of ours at a site, which calls all our wrappers for that site. Without any it passes calls on."""

    def __init__(self, site: Site) -> None:
        self.site, self.beneath = site, site.read()
        self.layers: list[Layer] = []
        kind = type(self.beneath) if isinstance(self.beneath, (staticmethod, classmethod)) else None
        original = self.beneath.__func__ if kind else self.beneath
        # Dynamo traces `patched` where a library's code calls it. It must not guard on whether we are observing.
        is_traced = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)
        outermost: tuple[Wrapping | None, Callable[..., object]] = (None, original)
        observed: Callable[..., object] = original

        def patched(*args: object, **kwargs: object) -> object:
            if not is_traced() and usage.is_observing:
                return observed(*args, **kwargs)
            wrapper, rest = outermost
            return rest(*args, **kwargs) if wrapper is None else wrapper(rest, *args, **kwargs)

        def arrange(layers: list[Layer]) -> None:
            nonlocal outermost, observed
            self.layers = sorted(layers, key=lambda layer: layer.rank)
            top: tuple[Wrapping | None, Callable[..., object]] = (None, original)
            plain = watched = original
            for _, wrapper, patch in self.layers:
                top, plain = (wrapper, plain), functools.partial(wrapper, plain)
                counting = functools.partial(usage.call_observed, patch, wrapper) if patch else wrapper
                watched = functools.partial(counting, watched)
            outermost, observed = top, watched

        # Dynamo keeps its cache, and counts recompilations, per code object.
        patched.__code__ = patched.__code__.replace(co_name=f"patched_{site.name}")
        functools.update_wrapper(patched, original)
        vars(patched)["_stack"] = self  # A stack lives for as long as anyone can call it.
        self.arrange, self._function, self._attribute = arrange, patched, kind(patched) if kind else patched

    def put_on(self) -> None:
        self.take_off = self.site.put(self._attribute)

    def is_called(self) -> bool:
        """Whether it is at its site, or beneath the wrappers that other libraries have put there."""
        current = self.site.read()
        current = getattr(current, "__func__", current)
        return inspect.unwrap(current, stop=lambda inner: inner is self._function) is self._function


#: Whoever wrapped or imported a stack still calls it after it is taken off, and may put it back later. So it is used
#: again: a new stack would leave that caller unpatched.
_stacks: weakref.WeakKeyDictionary[Stack, None] = weakref.WeakKeyDictionary()


def add_layer(site: Site, layer: Layer) -> Action:
    """Returns the undoing. Layers may be added and removed in any order."""
    known = [s for ref in _stacks.keyrefs() if (s := ref()) and s.site.owner is site.owner and s.site.name == site.name]
    for stack in known:
        if not stack.layers:
            stack.take_off()
    called = [stack for stack in known if stack.is_called()]
    fitting = [stack for stack in known if stack.beneath is site.read()]
    chosen = (called or fitting or [Stack(site)])[0]
    if not called:
        chosen.put_on()
    _stacks[chosen] = None
    chosen.arrange([*chosen.layers, layer])

    def undo() -> None:
        chosen.arrange([other for other in chosen.layers if other is not layer])
        if not chosen.layers:
            chosen.take_off()

    return undo
