"""A description without its tensors and integers, from which the value is built again when the operator runs.

A skeleton's `repr` is the same in every process, as it goes into the key that disk caches see.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dynamo_subclass_fix.opaque_ops.attributes import Carried
from dynamo_subclass_fix.opaque_ops.containers import sequence_of
from dynamo_subclass_fix.opaque_ops.declaration import Declaration
from dynamo_subclass_fix.opaque_ops.tokens import object_of


class Node(NamedTuple):
    #: A kind from `description`, or that of a leaf: literal, integer, float or slot.
    kind: str
    #: A token, a literal, or an index into the tensors or the integers.
    content: Any
    items: tuple[Node, ...] = ()
    attributes: tuple[tuple[str, Node], ...] = ()


class Pieces:
    """Collects the tensors and symbolic integers of descriptions."""

    def __init__(self, integers: list[Any], merge_repeats: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers = integers
        #: Every place where a tensor was met: its label and its index.
        self.places: list[tuple[str, int]] = []
        self._merge_repeats = merge_repeats

    def add(self, description: Any, label: str) -> Node:
        if isinstance(description, torch.Tensor):
            index = self._index_of(description)
            self.places.append((label, index))
            return Node("slot", index)
        if isinstance(description, torch.SymInt):
            self.integers.append(description)
            return Node("integer", len(self.integers) - 1)
        if isinstance(description, torch.SymFloat):  # An operator's float argument would be pinned to one value.
            return Node("float", self._index_of(torch.ones((), dtype=torch.float64, device="cpu") * description))
        if not isinstance(description, tuple):
            return Node("literal", bool(description) if isinstance(description, torch.SymBool) else description)

        kind, token, *parts = description
        count = len(parts) if kind in ("sequence", "dict") else len(parts) % 2
        items = tuple(self.add(part, label) for part in parts[:count])
        named = zip(parts[count::2], parts[count + 1 :: 2])
        return Node(kind, token, items, tuple((name, self.add(part, f"{label}.{name}")) for name, part in named))

    def _index_of(self, tensor: torch.Tensor) -> int:
        for index, known in enumerate(self.tensors if self._merge_repeats else ()):
            if known is tensor:
                return index
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class Builder:
    """Builds values from skeletons, and notices if the function then changes them."""

    def __init__(self, declaration: Declaration, tensors: Sequence[torch.Tensor], integers: Sequence[int]) -> None:
        self._declaration, self._tensors, self._integers = declaration, tensors, integers
        self._watched: list[tuple[str, Any, list[Any]]] = []

    def build(self, node: Node, label: str) -> Any:
        kind, content = node.kind, node.content
        if kind == "slot":
            return self._tensors[content]
        if kind == "literal":
            return content
        if kind == "integer":
            return self._integers[content]
        if kind == "float":
            return self._tensors[content].item()
        if kind == "reference":
            return object_of(content)

        cls = object_of(content)
        items = [self.build(item, label) for item in node.items]
        if kind == "sequence":
            return self._watch(label, sequence_of(cls, items))
        if kind == "dict":
            return self._watch(label, cls(zip(items[::2], items[1::2])))
        attributes = {name: self.build(part, f"{label}.{name}") for name, part in node.attributes}
        if kind in ("carried", "too deep"):
            return Carried(self._declaration, cls, label, attributes if kind == "carried" else None)
        if kind != "object":
            return self._watch(label, as_class(items[0], cls, attributes))
        record = _record_of(cls, attributes)
        self._watch(label, getattr(record, "__dict__", {}))
        return record

    def check_unchanged(self) -> None:
        for label, container, before in self._watched:
            after = _contents(container)
            if len(after) != len(before) or any(a is not b for a, b in zip(after, before)):
                problem = f"it changes the items or attributes of `{label}`, and a compiled graph cannot follow that."
                raise RuntimeError(self._declaration.says(f"{problem} Change them outside the function."))

    def match(self, node: Node, value: Any, found: list[torch.Tensor]) -> None:
        """Check a real result against the skeleton of `like`'s, and add its tensors to `found`."""
        if node.kind == "slot":
            self._expect(isinstance(value, torch.Tensor), value, "a tensor")
            found.append(value)
        elif node.kind in ("sequence", "dict"):
            cls = object_of(node.content)
            self._expect(type(value) is cls, value, f"a {cls.__name__}")
            items = _contents(value)
            self._expect(len(items) == len(node.items), value, f"{len(node.items)} items")
            for part, item in zip(node.items, items):
                self.match(part, item, found)
        elif node.kind == "subclass":
            cls, names = object_of(node.content), sorted(name for name, _ in node.attributes)
            self._expect(type(value) is cls, value, f"a {cls.__name__}")
            if sorted(vars(value)) != names:
                raise self._declaration.disagrees_with_like(f"the attributes {sorted(vars(value))}", str(names))
            found.append(as_class(value, torch.Tensor, {}))
            for name, part in node.attributes:
                self.match(part, vars(value)[name], found)
        elif node.kind == "float":
            self._expect(isinstance(value, float), value, "a float")
            found.append(torch.tensor(value, dtype=torch.float64, device="cpu"))
        else:
            promised = self.build(node, "result")
            self._expect(
                value is promised or (type(value) is type(promised) and value == promised), value, repr(promised)
            )

    def _expect(self, holds: bool, value: Any, promised: str) -> None:
        if not holds:
            size = f" of {len(value)}" if isinstance(value, (list, tuple)) else ""
            is_simple = value is None or isinstance(value, (int, float, str))
            found = repr(value) if is_simple else f"a {type(value).__name__}{size}"
            raise self._declaration.disagrees_with_like(found, promised)

    def _watch(self, label: str, container: Any) -> Any:
        if not isinstance(container, tuple):
            self._watched.append((label, container, _contents(container)))
        return container


def _contents(container: Any) -> list[Any]:
    if isinstance(container, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [*_contents(vars(container)), container.grad if container.is_leaf else None]
    return [part for entry in container.items() for part in entry] if isinstance(container, dict) else list(container)


def _record_of(cls: Any, attributes: Mapping[str, Any]) -> Any:
    record = cls.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(record, name, value)
    return record


def as_class(tensor: torch.Tensor, cls: type, attributes: Mapping[str, Any]) -> torch.Tensor:
    """An alias of `tensor` with this class and these attributes. It runs none of the class's code."""
    with torch._C.DisableTorchFunctionSubclass():
        alias = torch.Tensor.as_subclass(tensor, cls)
        vars(alias).update(attributes)
        if "grad" in attributes:
            alias.grad = vars(alias).pop("grad")
    return alias
