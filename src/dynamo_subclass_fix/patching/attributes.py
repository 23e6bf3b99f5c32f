"""Setting and wrapping an attribute that other libraries may also wrap, or have imported. Each returns its undoing."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

ABSENT = object()
Action = Callable[[], object]


def set_attribute(owner: Any, name: str, value: Any) -> Action:
    before = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name, ABSENT) is not value:
            return  # Another library patched over us; restoring would drop its patch.
        if before is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    return restore


class _Layer:
    """A function of ours in the place of `owner.name`. While it serves no wrapper, it passes each call on."""

    def __init__(self, owner: Any, name: str) -> None:
        self.beneath = inspect.getattr_static(owner, name)
        kind = type(self.beneath) if isinstance(self.beneath, (staticmethod, classmethod)) else None
        original = self.beneath.__func__ if kind else self.beneath
        wrapper: Any = None
        active = False

        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

        def serve(new: Callable[..., Any] | None) -> None:
            nonlocal wrapper, active
            wrapper = new or wrapper  # Another thread may be between the test and the call.
            active = new is not None

        # Dynamo keeps its cache, and counts recompilations, per code object.
        patched.__code__ = patched.__code__.replace(co_name=f"patched_{name}")
        functools.update_wrapper(patched, original)
        vars(patched)["_layer"] = self  # A layer lives for as long as anyone can call it.
        self.owner, self.name, self.serve = owner, name, serve
        self._function, self._attribute = patched, kind(patched) if kind else patched

    def put_on(self) -> None:
        self.take_off = set_attribute(self.owner, self.name, self._attribute)

    def is_wrapped_by(self, function: Any) -> bool:
        return inspect.unwrap(function, stop=lambda inner: inner is self._function) is self._function


#: The layers that were undone, outermost first. Whoever wrapped or imported one still calls it, and may put it back
#: later, so it is used again: a new layer would leave them unpatched.
_idle: weakref.WeakKeyDictionary[_Layer, None] = weakref.WeakKeyDictionary()


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> Action:
    idle = [layer for ref in _idle.keyrefs() if (layer := ref()) and layer.owner is owner and layer.name == name]
    for layer in idle:
        layer.take_off()
    covered = [layer for layer in idle if layer.is_wrapped_by(getattr(owner, name))]
    fitting = [layer for layer in idle if layer.beneath is inspect.getattr_static(owner, name)]
    chosen = (covered or fitting or [_Layer(owner, name)])[-1]
    if not covered:
        chosen.put_on()
    _idle.pop(chosen, None)
    chosen.serve(wrapper)

    def undo() -> None:
        chosen.serve(None)
        chosen.take_off()
        _idle[chosen] = None

    return undo
