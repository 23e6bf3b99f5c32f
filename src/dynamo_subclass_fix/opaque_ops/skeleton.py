"""A description without its tensors and integers, from which the value is built again when the operator runs.

A skeleton's `repr` is the same in every process, as it goes into the key that disk caches see.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynamo_subclass_fix.opaque_ops.attributes import Carried
from dynamo_subclass_fix.opaque_ops.containers import sequence_of
from dynamo_subclass_fix.opaque_ops.declaration import Declaration, object_of


class Node(NamedTuple):
    #: A kind from `record.classify`, or that of a leaf: literal, integer, float or slot.
    kind: str
    #: A token, a literal, or an index into the tensors or the integers.
    content: Any
    items: tuple[Node, ...] = ()
    attributes: tuple[tuple[str, Node], ...] = ()


class Pieces:
    """Collects the tensors and symbolic integers of descriptions."""

    def __init__(self, integers: list[Any], merge_repeats: bool) -> None:
        self.tensors: list[Tensor] = []
        self.integers = integers
        #: Every place where a tensor was met: its label and its index.
        self.places: list[tuple[str, int]] = []
        self._merge_repeats = merge_repeats

    def add(self, description: object, label: str) -> Node:
        if isinstance(description, Tensor):
            index = self._index_of(description)
            self.places.append((label, index))
            return Node("slot", index)
        if isinstance(description, torch.SymInt):
            self.integers.append(description)
            return Node("integer", len(self.integers) - 1)
        if isinstance(description, torch.SymFloat):  # An operator's float argument would be pinned to one value.
            scalar = torch.ones((), dtype=torch.float64, device="cpu") * description  # type: ignore[operator]
            return Node("float", self._index_of(scalar))
        if not isinstance(description, tuple):
            return Node("literal", bool(description) if isinstance(description, torch.SymBool) else description)

        kind, token, *parts = description
        count = len(parts) if kind in ("sequence", "dict") else len(parts) % 2
        items = tuple(self.add(part, label) for part in parts[:count])
        named = zip(parts[count::2], parts[count + 1 :: 2])
        return Node(kind, token, items, tuple((name, self.add(part, f"{label}.{name}")) for name, part in named))

    def _index_of(self, tensor: Tensor) -> int:
        for index, known in enumerate(self.tensors if self._merge_repeats else ()):
            if known is tensor:
                return index
        self.tensors.append(tensor)
        return len(self.tensors) - 1


class Builder:
    """Builds values from skeletons, and notices if the function then changes them."""

    def __init__(self, declaration: Declaration, tensors: Sequence[Tensor], integers: Sequence[int]) -> None:
        self._declaration, self._tensors, self._integers = declaration, tensors, integers
        self._watched: list[tuple[str, object, list[object]]] = []

    def build(self, node: Node, label: str) -> object:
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
        items: list[Any] = [self.build(item, label) for item in node.items]
        if kind == "sequence":
            return self._watch(label, sequence_of(cls, items))
        if kind == "dict":
            return self._watch(label, cls(zip(items[::2], items[1::2])))
        attributes = {name: self.build(part, f"{label}.{name}") for name, part in node.attributes}
        if kind in ("carried", "too deep"):
            return Carried(self._declaration, cls, label, attributes if kind == "carried" else None)
        if kind != "object":
            return self._watch(label, as_class(items[0], cls, attributes))
        record = cls.__new__(cls)
        for name, value in attributes.items():
            object.__setattr__(record, name, value)
        self._watch(label, getattr(record, "__dict__", {}))
        return record

    def check_unchanged(self) -> None:
        for label, container, before in self._watched:
            after = _contents(container)
            if len(after) != len(before) or any(a is not b for a, b in zip(after, before)):
                problem = f"it changes the items or attributes of `{label}`, and a compiled graph cannot follow that."
                raise RuntimeError(self._declaration.says(f"{problem} Change them outside the function."))

    def match(self, node: Node, value: Any, found: list[Tensor]) -> None:
        """Check a real result against the skeleton of `like`'s, and add its tensors to `found`."""
        if node.kind == "slot":
            self._expect(isinstance(value, Tensor), value, "a tensor")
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
            found.append(as_class(value, Tensor, {}))
            for name, part in node.attributes:
                self.match(part, vars(value)[name], found)
        elif node.kind == "float":
            self._expect(isinstance(value, float), value, "a float")
            found.append(torch.tensor(value, dtype=torch.float64, device="cpu"))
        else:
            promised = self.build(node, "result")
            is_same = value is promised or (type(value) is type(promised) and value == promised)
            self._expect(is_same, value, repr(promised))

    def _expect(self, holds: bool, value: object, promised: str) -> None:
        if not holds:
            size = f" of {len(value)}" if isinstance(value, (list, tuple)) else ""
            is_simple = value is None or isinstance(value, (int, float, str))
            found = repr(value) if is_simple else f"a {type(value).__name__}{size}"
            raise self._declaration.disagrees_with_like(found, promised)

    def _watch(self, label: str, container: object) -> object:
        if not isinstance(container, tuple):
            self._watched.append((label, container, _contents(container)))
        return container


def _contents(container: Any) -> list[object]:
    if isinstance(container, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [*_contents(vars(container)), container.grad if container.is_leaf else None]
    return [part for entry in container.items() for part in entry] if isinstance(container, dict) else list(container)


def as_class(tensor: Tensor, cls: type, attributes: Mapping[str, object]) -> Tensor:
    """An alias of `tensor` with this class and these attributes. It runs none of the class's code."""
    with torch._C.DisableTorchFunctionSubclass():
        alias: Tensor = Tensor.as_subclass(tensor, cls)
        vars(alias).update(attributes)
        if "grad" in attributes:
            alias.grad = vars(alias).pop("grad")
    return alias
