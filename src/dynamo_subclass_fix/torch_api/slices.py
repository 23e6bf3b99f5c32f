"""A source for `items[index : index + 1]` whose index is itself read from the frame, so that no guard fixes it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import ChainedSource, Source

from dynamo_subclass_fix.torch_api.bytecode import emit_call
from dynamo_subclass_fix.torch_api.sources import guard_helpers, name_of_source


@dataclasses.dataclass(frozen=True)
class SliceAt(ChainedSource):
    """Of the list `base.member`. Its guards fail unless the index is that of an item, or of the next to be appended."""

    member: str
    index: Source
    #: Generated code gets the slice from `open(base, member, index)`, and replays a change by `slice[:] = items`.
    open: Callable[[Any, str, int], list[Any]]

    @property
    def _name_template(self) -> str:
        index = name_of_source(self.index).replace("{", "{{").replace("}", "}}")
        return f"{{0}}.{self.member}[{index}:{index} + 1]"

    if callable(Source.name):  # Later releases derive these two.

        def name(self) -> str:
            return self._name_template.format(self.base.name())

        def guard_source(self) -> Any:
            return self.base.guard_source()

    def reconstruct(self, codegen: PyCodegen) -> None:
        member = functools.partial(codegen.append_output, codegen.create_load_const(self.member))
        emit_call(codegen, self.open, self.base, member, self.index)


def manager_for(original: Callable[..., Any], builder: Any, source: Source) -> Any:
    """Wraps `GuardBuilder.get_guard_manager_from_source`, which knows only torch's own kinds of source."""
    if type(source) is not SliceAt:
        return original(builder, source)
    name = name_of_source(source)
    if name not in builder._cached_guard_managers:
        place = compile(f"{name_of_source(source.base)}.{source.member}, {name_of_source(source.index)}", name, "eval")
        read = functools.partial(_read, place, {**guard_helpers(), "G": builder.scope["G"]})
        example = read(builder.scope["L"])
        kind = builder.get_guard_manager_type(source, example)
        builder._cached_guard_managers[name] = builder.guard_manager.root.lambda_manager(read, name, example, kind)
    return builder._cached_guard_managers[name]


def can_slice(items: object, index: object) -> bool:
    return type(items) is list and type(index) is int and 0 <= index <= len(items)


def _read(place: Any, scope: dict[str, object], variables: Mapping[str, object]) -> object:
    items, index = eval(place, scope, {"L": variables})
    return items[index : index + 1] if can_slice(items, index) else None
