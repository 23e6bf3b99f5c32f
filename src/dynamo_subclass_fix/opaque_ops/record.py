"""The part of a compiled call that Dynamo traces. It keeps to the Python that every release can trace."""

from __future__ import annotations

from typing import Any

import torch

from dynamo_subclass_fix.opaque_ops.declaration import DECLARATIONS, declaration_of
from dynamo_subclass_fix.opaque_ops.description import attribute_names, classify, describe
from dynamo_subclass_fix.opaque_ops.graph_call import call_opaque
from dynamo_subclass_fix.torch_api.comptime import Asked, ask
from dynamo_subclass_fix.torch_api.frames import is_dynamo_tracing, never_a_root_frame

# Compilers drop a call that has no result and writes nothing, so such a call claims to write to this.
with torch.inference_mode(False):
    _OUTSIDE_WORLD = torch.zeros(1, device="cpu")


@never_a_root_frame
def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    declaration = getattr(DECLARATIONS, name)
    site = ask(_check_call, None, (name, len(args), tuple(kwargs.keys())))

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
        world = _OUTSIDE_WORLD if is_dynamo_tracing() and len(declaration.mutates) == 0 else None
        call_opaque(name, site, tuple(arguments), None, world)
        return None
    like = declaration.like
    template = like(*positional, **keywords)
    tensors = call_opaque(name, site, tuple(arguments), describe(template, name, "result", "result"), None)
    return template if tensors is None else _assemble(template, list(tensors), name, "result")


def _assemble(template: Any, tensors: list[torch.Tensor], name: str, label: str) -> Any:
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


def _check_call(asked: Asked, name: str, count: int, keywords: tuple[str, ...]) -> int:
    """Returns a number for this call, which keeps compilers from merging it with an equal one."""
    declaration = declaration_of(name)
    try:
        declaration.signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(declaration.says(str(error))) from None
    if declaration.like is None and not declaration.mutates and declaration.may_return_a_value():
        raise declaration.missing_like()
    return asked.serial_number()


def _parameter_and_role(asked: Asked, name: str, place: int | str) -> tuple[str, ...]:
    declaration = declaration_of(name)
    return declaration.parameter_at(place), "self" if declaration.is_method and place == 0 else "argument"


def _named_tuple_class(asked: Asked) -> type | None:
    return asked.python_type() if hasattr(asked.python_type(), "_fields") else None
