"""The part of a compiled call that Dynamo traces. It keeps to the Python that every release can trace.

`describe` takes a value apart into nested tuples of what a graph node can take: tensors, numbers and literals.
Dynamo traces it, so it guards each thing read and sees assignments that it has yet to replay.
A description is a leaf, or `(kind, token, *parts)`. The functions that take an `Asked` are not traced.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
from typing import Any

import torch

from dynamo_subclass_fix.opaque_ops.attributes import DEEPEST_ATTRIBUTE, mentioned_names, reachable
from dynamo_subclass_fix.opaque_ops.declaration import declaration_of, token_for
from dynamo_subclass_fix.opaque_ops.graph_call import call_opaque
from dynamo_subclass_fix.opaque_ops.old_releases import KNOWS_PENDING_WRITES, has_deferred_assignment
from dynamo_subclass_fix.opaque_ops.tickets import bypass_cache, new_ticket
from dynamo_subclass_fix.torch_api.comptime import NOT_YET_MADE, Asked, ask
from dynamo_subclass_fix.torch_api.frames import never_a_root_frame
from dynamo_subclass_fix.torch_api.introspection import DYNAMO_MARKS
from dynamo_subclass_fix.torch_api.tensors import is_wrapper_class

# A call claims to write to this, so that compilers neither drop it nor move it past another.
with torch.inference_mode(False):
    _OUTSIDE_WORLD = torch.zeros(1, dtype=torch.uint8, device="cpu")
_LEAVES = (
    *(type(None), bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymBool, torch.SymInt, torch.SymFloat),
)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


@never_a_root_frame
def record(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    declaration = ask(_kept_declaration, None, (name,))
    site = ask(_check_call, None, (name, len(args), tuple(kwargs.keys())))
    is_ordered, ticket = ask(_means_of_order, None, (name, site))
    world = _OUTSIDE_WORLD if is_ordered else None

    positional = list(args)
    keywords = {}
    for parameter in declaration.positional[len(args) :]:
        positional.append(kwargs[parameter] if parameter in kwargs else declaration.defaults[parameter])
    for parameter in declaration.keyword_only:
        keywords[parameter] = kwargs[parameter] if parameter in kwargs else declaration.defaults[parameter]
    for keyword, value in kwargs.items():
        if keyword not in declaration.positional:
            keywords[keyword] = value

    arguments = []
    for place, value in list(enumerate(positional)) + list(keywords.items()):
        parameter, role = ask(_parameter_and_role, None, (name, place))
        arguments.append((place, describe(value, name, parameter, role)))

    if declaration.like is None:
        call_opaque(name, site, tuple(arguments), None, world, ticket)
        return None
    like = declaration.like
    template = like(*positional, **keywords)
    tensors = call_opaque(name, site, tuple(arguments), describe(template, name, "result", "result"), world, ticket)
    return template if tensors is None else _assemble(template, list(tensors), name, "result")


def _assemble(template: Any, tensors: list[torch.Tensor], name: str, label: str) -> object:
    """`template` with its tensors replaced, in the order in which `describe` met them."""
    kind, _ = ask(classify, template, (name, label, "result"))
    if kind == "leaf" and isinstance(template, torch.Tensor):
        return tensors.pop(0)
    if kind == "subclass":
        result = tensors.pop(0).as_subclass(type(template))
        for attribute in attribute_names(template, kind, name, "result"):
            setattr(result, attribute, _assemble(getattr(template, attribute), tensors, name, label + "." + attribute))
        return result
    if kind == "dict":
        entries = type(template)()
        for key, item in template.items():
            entries[key] = _assemble(item, tensors, name, label)
        return entries
    if kind == "sequence":
        items = []
        for item in template:
            items.append(_assemble(item, tensors, name, label))
        named_tuple = ask(_named_tuple_class, template)
        if named_tuple is not None:
            return named_tuple(*items)
        return items if isinstance(template, list) else tuple(items)
    return template


def _kept_declaration(asked: Asked, name: str) -> Any:
    return asked.kept(declaration_of(name))


def _check_call(asked: Asked, name: str, count: int, keywords: tuple[str, ...]) -> int:
    """Returns a number for this call, which keeps compilers from merging it with an equal one."""
    declaration = declaration_of(name)
    try:
        declaration.signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(declaration.says(str(error))) from None
    if declaration.like is None and not declaration.mutates and declaration.may_return_a_value():
        raise declaration.missing_like()
    site = asked.serial_number()
    if not declaration.pure and asked.translator is not None and KNOWS_PENDING_WRITES:
        from dynamo_subclass_fix.opaque_ops.surroundings import check_surroundings  # It needs torch 2.4.

        check_surroundings(asked.translator, declaration)
    return site


def _means_of_order(asked: Asked, name: str, site: int) -> tuple[bool, Any]:
    """Whether the call claims to write to the world, and the ticket for a checkpoint's random numbers."""
    declaration, enclosures = declaration_of(name), asked.enclosures()
    if enclosures is None:
        return False, None
    # A tensor on the host would keep the call out of a CUDA graph.
    is_free = declaration.pure or (declaration.capturable and torch.cuda.is_available())
    is_repeated = not is_free and any("checkpoint" in enclosure for enclosure in enclosures)
    # AOTAutograd's disk cache does not look into a subgraph, and a hit would skip defining the operator.
    ticket = asked.call_in_outermost_graph(new_ticket if is_repeated else bypass_cache, site) if enclosures else None
    has_only_effects = declaration.like is None and not declaration.mutates
    return has_only_effects or (not is_free and set(enclosures) <= {"autograd.Function"}), ticket


def _parameter_and_role(asked: Asked, name: str, place: int | str) -> tuple[str, ...]:
    declaration = declaration_of(name)
    return declaration.parameter_at(place), "self" if declaration.is_method and place == 0 else "argument"


def _named_tuple_class(asked: Asked) -> type | None:
    return asked.python_type() if hasattr(asked.python_type(), "_fields") else None


def describe(value: Any, name: str, label: str, role: str) -> object:
    """`name` is the declaration's, `label` a path such as `self.weight`, and `role` argument, self or result."""
    kind, token = ask(classify, value, (name, label, role))
    if kind == "leaf":
        return value
    parts: list[object] = [kind, token]
    if kind == "sequence":
        for item in value:
            parts.append(describe(item, name, label, role))
    elif kind == "dict":
        for key, item in value.items():
            parts.append(describe(key, name, label, role))
            parts.append(describe(item, name, label, role))
    elif kind in ("tensor", "subclass", "object", "carried"):
        if kind == "tensor":
            parts.append(value)
        elif kind == "subclass":
            parts.append(value.as_subclass(torch.Tensor))
        for attribute in attribute_names(value, kind, name, role):
            parts.append(attribute)
            parts.append(describe(getattr(value, attribute), name, label + "." + attribute, role))
    return tuple(parts)


def attribute_names(value: object, kind: str, name: str, role: str) -> list[str]:
    names = []
    if kind == "subclass":
        for attribute in vars(value):
            if not attribute.startswith(DYNAMO_MARKS):
                names.append(attribute)
        if role != "result" and ask(_gradient_is_read, value, (name,)):
            names.append("grad")
    else:
        for attribute in ask(_candidate_attributes, value, (name, kind)):
            if kind == "tensor" or hasattr(value, attribute):
                names.append(attribute)
    return names


def classify(asked: Asked, name: str, label: str, role: str) -> tuple[str, ...]:
    cls, depth = asked.python_type(), label.count(".")
    if cls in _LEAVES:
        return "leaf", ""
    if depth > DEEPEST_ATTRIBUTE and cls not in _PLAIN_TENSORS:
        return "too deep", token_for(cls)
    if issubclass(cls, torch.Tensor):
        if cls in _PLAIN_TENSORS:
            has_attributes = role != "result" and _candidate_attributes(asked, name, "tensor")
            return ("tensor", token_for(torch.Tensor)) if has_attributes else ("leaf", "")
        return ("leaf", "") if is_wrapper_class(cls) else ("subclass", token_for(cls))
    if cls in (list, tuple, torch.Size) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return "sequence", token_for(cls)
    if cls in (dict, collections.OrderedDict) and (depth or role != "result"):
        return "dict", token_for(cls)

    is_self = role == "self" and not depth
    if not (depth or is_self or issubclass(cls, enum.Enum)):
        raise _unsupported(name, label, role, cls)
    value = asked.value()
    if role != "result" and not issubclass(cls, (type, enum.Enum)):
        if is_self or issubclass(cls, torch.nn.Module):
            return "carried", token_for(cls)
        if _is_record(name, cls, value):
            # A copy's finaliser would free what the original still holds.
            return "carried" if hasattr(cls, "__del__") else "object", token_for(cls)
    if value is NOT_YET_MADE:
        raise _unsupported(name, label, role, cls)
    asked.pin()
    return "reference", token_for(value)


def _is_record(name: str, cls: type, value: object) -> bool:
    """Whether an object is a bundle of data, as opposed to a handle such as a C library."""
    if dataclasses.is_dataclass(cls) or cls is types.SimpleNamespace:
        return True
    if issubclass(cls, (types.ModuleType, types.FunctionType)):
        return False
    if any(isinstance(item, torch.Tensor) for item in getattr(value, "__dict__", {}).values()):
        return True
    # Passed by identity, it would not show what the graph has written so far. A container's items cannot be rebuilt.
    parts = () if issubclass(cls, (list, tuple, dict)) else reachable(declaration_of(name), value)
    return any(isinstance(part, torch.Tensor) or has_deferred_assignment(part) for _, part in parts)


def _gradient_is_read(asked: Asked, name: str) -> bool:
    if "grad" not in mentioned_names(declaration_of(name), asked.python_type()):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return getattr(asked.value(), "is_leaf", False)


def _candidate_attributes(asked: Asked, name: str, kind: str) -> tuple[str, ...]:
    cls = asked.python_type()
    mentioned = mentioned_names(declaration_of(name), cls)
    if kind == "carried":
        return mentioned
    held = getattr(asked.value(), "__dict__", {})
    if kind == "tensor":
        held = [*held, "grad"] if _gradient_is_read(asked, name) else held
        return tuple(attribute for attribute in mentioned if attribute in held)
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return tuple(dict.fromkeys([*held, *fields, *mentioned]))


def _unsupported(name: str, label: str, role: str, cls: type) -> TypeError:
    if role == "result":
        problem = f"`like` returned a {cls.__name__} as `{label}`. Return a tensor, a tuple of tensors or nothing."
    else:
        problem = (
            f"`{label}` holds a {cls.__name__}, which is an unsupported argument. Pass its contents instead: "
            "tensors, numbers, strings, dtypes, devices, enums, None, or lists, tuples and dicts of them."
        )
    return TypeError(declaration_of(name).says(problem))
