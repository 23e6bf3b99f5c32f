"""The key under which torch keeps compiled code on disk.

Torch makes its key from the user's graph, which shows neither `dense()` nor any rule. So this hash covers the
class's code too: otherwise an edited class would go on running its old kernels.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dynamo_subclass_fix.opaque_ops.decorator import is_opaque
from dynamo_subclass_fix.protocol.metadata import as_text
from dynamo_subclass_fix.torch_api.introspection import code_objects, stored_attributes
from dynamo_subclass_fix.torch_api.tensors import is_flattenable

_BOOKKEEPING = ("_rules", "_declaration", "__slotnames__", "__annotations__")
_MEMOISED = type(functools.cache(abs))
#: An opaque function's operator is defined by tracing a call of it, which a hit in this cache would skip.
_THIS_PROCESS = uuid.uuid4().hex


def stable_hash(wrapper: torch.Tensor) -> str:
    """The same in every process for the same class, geometry and metadata, unless it calls an opaque function."""
    return hashlib.blake2b("\n".join(_tensor_facts(wrapper)).encode(), digest_size=16).hexdigest()


def _tensor_facts(tensor: Any) -> Iterator[str]:
    yield str((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad))
    if is_flattenable(tensor):
        names, context = tensor.__tensor_flatten__()
        yield as_text((names, context))
        yield from _class_facts(type(tensor))
        for name in names:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _tensor_facts(inner)
    else:
        yield str(tensor.storage_offset())


def _class_facts(cls: type) -> Iterator[str]:
    seen: dict[int, object] = {}
    yield _package_digest()
    for base in cls.__mro__:
        if base not in torch.Tensor.__mro__ and not base.__module__.startswith(__package__):
            yield f"{base.__module__}.{base.__qualname__}"
            members = {name: member for name, member in vars(base).items() if name not in _BOOKKEEPING}
            for target, member in (*members.items(), *vars(base).get("_rules", {}).items()):
                yield str(getattr(target, "__name__", target))
                yield from _member_facts(member, seen)


def _member_facts(member: object, seen: dict[int, object]) -> Iterator[str]:
    """A function's code, with the constants and the functions outside torch that it names."""
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if isinstance(member, (bool, int, float, str, torch.dtype)):
        yield repr(member)
    elif id(member) in seen:
        return
    elif isinstance(member, (tuple, list, dict)):
        seen[id(member)] = member
        for item in itertools.chain(*member.items()) if isinstance(member, dict) else member:
            yield from _member_facts(item, seen)
    elif is_opaque(member):
        yield _THIS_PROCESS
    elif isinstance(member, (types.FunctionType, _MEMOISED)):
        seen[id(member)] = member
        yield from _function_facts(member, seen)
        yield from _member_facts(getattr(member, "__wrapped__", None), seen)
    elif isinstance(member, functools.partial):
        yield from _member_facts((member.func, member.args, member.keywords), seen)
    elif type(member).__module__.startswith(__package__):
        yield repr(member)


def _function_facts(function: object, seen: dict[int, object]) -> Iterator[str]:
    if not isinstance(function, types.FunctionType) or _is_library(function.__globals__.get("__name__", "")):
        return
    names: list[str] = []
    for code in code_objects(function.__code__):
        constants = [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]
        yield f"{code.co_code.hex()} {code.co_names} {as_text(constants)}"
        names.extend(code.co_names)
    used = [function.__globals__.get(name) for name in names]
    for module in [value for value in used if isinstance(value, types.ModuleType) and not _is_library(value.__name__)]:
        used.extend(stored_attributes(module).get(name) for name in names)
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            cells.append(cell.cell_contents)
    for value in (*used, *cells, function.__defaults__, function.__kwdefaults__):
        # A list or dict outside the class is more often a log or a cache than a constant.
        if not isinstance(value, (list, dict)) or value is function.__kwdefaults__:
            yield from _member_facts(value, seen)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("torch", __package__.partition(".")[0])


@functools.cache
def _package_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.blake2b(b"".join(path.read_bytes() for path in sources), digest_size=16).hexdigest()
