"""Laws on the ways in which torch hands a tensor on: detached, as a parameter, copied and saved."""

from __future__ import annotations

import copy
import io
import pickle
from typing import Any

import torch

from dynamo_subclass_fix.protocol.metadata import own_attributes
from dynamo_subclass_fix.testing import observing
from dynamo_subclass_fix.testing.controls import with_control
from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.laws.writes import WRITES, try_write
from dynamo_subclass_fix.testing.observing import data_of, difference, is_wrapper, only_data, picture, shares_memory
from dynamo_subclass_fix.testing.programs import Raised, attempt
from dynamo_subclass_fix.testing.subject import Case, Factory


def _is_carried_by_operators(x: torch.Tensor) -> bool:
    """Whether results keep the class and its attributes. A Parameter's do not, and that is no fault."""
    if is_wrapper(x):
        return True
    result = attempt(lambda: x * 1)
    return type(result) is type(x) and own_attributes(x).keys() <= own_attributes(result).keys()


def require_same(how: str, y: torch.Tensor, x: torch.Tensor, *, whole: bool = True) -> None:
    seen = difference(picture(y, "y"), picture(x, "y")) if whole else None
    if seen := seen or observing.content_difference(y, x):
        raise Broken(f"after y = {how}, {seen}")


@law(
    "`detach()` gives the same tensor in the same memory, outside autograd.",
    cure="Handle `aten.detach` by detaching each inner tensor and wrapping them with the same metadata. "
    "`nn.Parameter`, `state_dict` and the compiler all call it.",
    plain_cure="Have `__torch_function__`, and any `detach` of your own, pass the attributes on and copy no data.",
)
def detach_aliases(case: Case) -> None:
    x = case.make()
    y = x.detach()
    require_same("x.detach()", y, x, whole=_is_carried_by_operators(x))
    if y.requires_grad:
        raise Broken("x.detach() requires grad")
    ours, theirs = (data_of(t) if is_wrapper(x) else {"x": observing.unwrapped(t)} for t in (x, y))
    for where, data in ours.items():
        if data.layout == torch.strided and not shares_memory(data, theirs[where]):
            raise Broken(f"x.detach() has a copy of {where}")


@law(
    "As an `nn.Parameter`, in a module and in its `state_dict`, the tensor keeps its class and its state.",
    cure="Make `detach()` return your class with all its attributes: `nn.Parameter` is built from it.",
)
def parameter_keeps_class(case: Case) -> None:
    x = case.make()
    if isinstance(x, torch.nn.Parameter) and not is_wrapper(x):
        raise NotApplicable("it is a Parameter already")
    if not is_wrapper(x) and type(attempt(lambda: x * 1)) is not type(x):
        raise NotApplicable("operators do not keep its class, by design")
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(x, requires_grad=False)
    if [name for name, _ in module.named_parameters()] != ["weight"]:
        raise Broken("a module does not list nn.Parameter(x) among its parameters")
    whole = _is_carried_by_operators(x)
    require_same("nn.Parameter(x)", module.weight, x, whole=whole)
    require_same("module.state_dict()['weight']", module.state_dict()["weight"], x, whole=whole)


@law(
    "`clone()` and `copy.deepcopy` give an equal tensor that no write to the other can change.",
    cure="Handle `aten.clone` by cloning every inner tensor and keeping the metadata. "
    "A Parameter subclass with state needs its own `__deepcopy__`.",
    plain_cure="Define `__deepcopy__` and `clone` so that they copy the data and every attribute.",
    examples=15,
)
@with_control
def copies_independent(case: Case) -> None:
    other = case.another().make()
    copiers: dict[str, Factory] = {"x.clone()": torch.clone, "copy.deepcopy(x)": copy.deepcopy}
    for how, make_copy in copiers.items():
        x = case.make()
        x = x if x.is_leaf else x.detach()
        y, before = make_copy(x), only_data(picture(x))
        # A clone may be dense, as long as deepcopy does not rely on it.
        is_whole = make_copy is copy.deepcopy or (type(y) is type(x) and _is_carried_by_operators(x))
        require_same(how, y, x, whole=is_whole)
        # Sharing what is never written, such as a table of codes, is sound; sharing everything is not.
        if before and all(any(shares_memory(a, b) for b in data_of(y).values()) for a in data_of(x).values()):
            raise Broken(f"{how} shares all its memory with x")
        for write in WRITES:
            if try_write(write, y, other) and (seen := difference(only_data(picture(x)), before)):
                raise Broken(f"after {how}.{write.text}, {seen}")


def _pickled(value: Any) -> Any:
    return pickle.loads(pickle.dumps(value))


def _saved_and_loaded(x: torch.Tensor) -> torch.Tensor:
    file = io.BytesIO()
    torch.save({"weight": x}, file)
    file.seek(0)
    return torch.load(file, weights_only=False)["weight"]


@law(
    "Pickling, and `torch.save` followed by `torch.load`, keep the class, the values and every attribute.",
    cure="Keep state in picklable attributes, and have `__reduce_ex__` or `__getstate__` return all of it. "
    "A Parameter subclass needs its own `__reduce_ex__`, or it loads as a plain Parameter.",
    examples=15,
)
@with_control
def serialisation_keeps_everything(case: Case) -> None:
    x = case.make()
    if isinstance(attempt(pickle.dumps, type(x)), Raised):
        raise NotApplicable(f"pickle cannot import {type(x).__qualname__}; define it at the top of a module")
    x = x if x.is_leaf else x.detach()
    loaded = {"torch.load(...)": _saved_and_loaded(x)}
    if not isinstance(attempt(_pickled, list(data_of(x).values())), Raised):  # Torch cannot pickle float8, for one.
        loaded["pickle.loads(pickle.dumps(x))"] = _pickled(x)
    for how, y in loaded.items():
        require_same(how, y, x)
        if y.requires_grad != x.requires_grad:
            raise Broken(f"after y = {how}, y.requires_grad is {y.requires_grad}")
