"""Read a class's annotations into inner tensors and metadata, and refuse a declaration that cannot work."""

from __future__ import annotations

import ast
import collections.abc
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Union

import torch

from dynamo_subclass_fix.protocol.metadata import checked_metadata, tensor_in_metadata

REQUIRED = inspect.Parameter.empty
_UNIONS = (Union, getattr(types, "UnionType", Union))


class Field(NamedTuple):
    is_tensor: bool
    may_be_none: bool
    default: object
    #: The enums and records that the annotation mentions, which a checkpoint will name.
    stored_types: tuple[type, ...]


class FieldTable:
    """A class's fields, its bases' first."""

    def __init__(self, owner: str, fields: Mapping[str, Field]) -> None:
        self.owner, self.fields = owner, dict(fields)
        self.tensors = tuple(name for name, field in fields.items() if field.is_tensor)
        kind: inspect._ParameterKind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters: list[inspect.Parameter] = []
        for name, field in fields.items():
            # Lets a subclass add a required field after its base's optional ones.
            if field.default is REQUIRED and any(parameter.default is not REQUIRED for parameter in parameters):
                kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=field.default))
        self.signature = inspect.Signature(parameters)

    def bind(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Every field's checked value, from a constructor's arguments."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.owner}{self.signature}: {error}") from None
        bound.apply_defaults()
        values = {name: self._checked(name, value) for name, value in bound.arguments.items()}
        if all(values[name] is None for name in self.tensors):
            raise TypeError(f"{self.owner} holds no tensor: it needs a field annotated `torch.Tensor` that is not None")
        return values

    def _checked(self, name: str, value: object) -> object:
        field, where = self.fields[name], f"{self.owner}.{name}"
        if not field.is_tensor:
            return checked_metadata(value, where)
        if not isinstance(value, torch.Tensor) and not (value is None and field.may_be_none):
            raise TypeError(f"{where} must be a tensor, not {type(value).__name__}")
        return value


def declare(cls: type, reserved: type, scope: Mapping[str, object]) -> FieldTable:
    """`reserved` has the attributes that no field may hide. `scope` has the names around the class statement."""
    fields: dict[str, Field] = {}
    for base in reversed(cls.__mro__[1:]):
        if "_declaration" in vars(base):
            fields.update(vars(base)["_declaration"].fields)
    names = _names_seen_by(cls, scope)
    for name, annotation in _own_annotations(cls).items():
        where = f"{cls.__name__}.{name}"
        hint = _resolve(annotation, names, where)
        if hint is typing.ClassVar or typing.get_origin(hint) is typing.ClassVar:
            continue
        if hasattr(reserved, name):
            owner = "torch.Tensor" if hasattr(torch.Tensor, name) else reserved.__name__
            raise TypeError(f"The field {where} would hide {owner}.{name}. Give it another name, such as `{name}_`.")
        fields[name] = _field(hint, fields[name].default if name in fields else REQUIRED, names, where)
    for name, field in fields.items():
        if name in vars(cls):
            fields[name] = _with_default(field, vars(cls)[name], f"{cls.__name__}.{name}")
    return FieldTable(cls.__name__, fields)


def _with_default(field: Field, default: object, where: str) -> Field:
    if field.is_tensor and default is not None:
        raise TypeError(f"{where} is a tensor field, so its only possible default is None: instances would share it")
    if isinstance(default, (dataclasses.Field, property)):
        raise TypeError(f"{where} is a field, so its default must be a plain value, not a {type(default).__name__}")
    checked_metadata(default, where)
    return field._replace(default=default, may_be_none=field.may_be_none or default is None)


def _field(hint: object, default: object, names: Mapping[str, object], where: str) -> Field:
    choices = list(_alternatives(hint, names, where))
    kinds = [choice for choice in choices if choice is not type(None)]
    is_tensor = bool(kinds) and all(_is_tensor_class(kind) for kind in kinds)
    mentioned = [] if is_tensor else list(_classes_in(hint, names, where, set()))
    for cls in mentioned:
        if _is_tensor_class(cls):
            raise tensor_in_metadata(f"{where} hides a tensor in metadata")
        if _compares_by_identity(cls):
            raise TypeError(
                f"{where} cannot be compared: {cls.__name__} has no `__eq__`, so every call would recompile. "
                "Make it a dataclass or an enum."
            )
    stored = tuple(cls for cls in mentioned if issubclass(cls, enum.Enum) or _is_record(cls))
    return Field(is_tensor, len(kinds) < len(choices), default, stored)


def _is_tensor_class(hint: object) -> bool:
    return typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, torch.Tensor)


def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _compares_by_identity(cls: type) -> bool:
    """Whether copies of its instances are sure to differ. Where that depends on the value, the constructor checks."""
    copies_itself = hasattr(cls, "__deepcopy__") or cls.__reduce__ is not object.__reduce__
    is_open = cls.__module__ in ("builtins", "typing") or type(cls) is not type or bool(cls.__subclasses__())
    return cls.__eq__ is object.__eq__ and not copies_itself and not is_open


def _alternatives(hint: object, names: Mapping[str, object], where: str) -> Iterator[object]:
    hint = _resolve(hint, names, where)
    origin = typing.get_origin(hint)
    if origin in _UNIONS or origin in (typing.Annotated, typing.Final):
        for choice in typing.get_args(hint)[: None if origin in _UNIONS else 1]:
            yield from _alternatives(choice, names, where)
    else:
        yield type(None) if hint is None else hint


def _classes_in(hint: object, names: Mapping[str, object], where: str, seen: set[type]) -> Iterator[type]:
    """The classes whose instances a value of this type may hold."""
    for choice in _alternatives(hint, names, where):
        origin = typing.get_origin(choice)
        if origin is None and isinstance(choice, type) and choice not in seen:
            seen.add(choice)
            yield choice
            for base in choice.__mro__ if _is_record(choice) else ():
                theirs = {**names, **_names_seen_by(base, {})}
                for name, annotation in _own_annotations(base).items():
                    yield from _classes_in(annotation, theirs, f"{where}.{name}", seen)
        elif origin not in (None, typing.Literal, typing.ClassVar, type, collections.abc.Callable):
            for argument in typing.get_args(choice):
                yield from _classes_in(argument, names, where, seen)


def _own_annotations(cls: type) -> Mapping[str, object]:
    return inspect.get_annotations(cls) if sys.version_info >= (3, 10) else vars(cls).get("__annotations__", {})


def _names_seen_by(cls: type, scope: Mapping[str, object]) -> dict[str, object]:
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return {"torch": torch, "Tensor": torch.Tensor, **module, **scope, cls.__name__: cls}


def _resolve(annotation: object, names: Mapping[str, object], where: str) -> object:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        return annotation
    try:
        tree = ast.fix_missing_locations(_SpellOutUnions().visit(ast.parse(annotation, mode="eval")))
        hint = eval(compile(tree, where, "eval"), {**names, "__union__": Union})
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(
            f"The annotation of {where} cannot be read ({error}). It says whether the field is a tensor, "
            "so its names must exist at run time."
        ) from error
    return _resolve(hint, names, where)


class _SpellOutUnions(ast.NodeTransformer):
    """Python 3.9 cannot evaluate `A | B`."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        choices = ast.Tuple([self.visit(node.left), self.visit(node.right)], ast.Load())
        return ast.Subscript(ast.Name("__union__", ast.Load()), choices, ast.Load())
