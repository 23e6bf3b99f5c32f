"""Run a program's steps, record what can be seen after each, and compare two such records.

Stand-alone scripts hold a copy of this file, so it imports nothing but torch and the standard library.
"""

import collections
import contextlib
import itertools
import linecache
import math
import sys
import types
import warnings

import torch

Difference = collections.namedtuple("Difference", "step place got want")
_loads = itertools.count()


class Raised:
    """An error, which equals any other of its class. It holds no traceback, since that would keep tensors alive."""

    def __init__(self, error):
        self.classes, self.text = [cls.__name__ for cls in type(error).__mro__], str(error)

    def __eq__(self, other):
        return isinstance(other, Raised) and self.classes[0] == other.classes[0]

    def __repr__(self):
        return f"{self.classes[0]}({' '.join(self.text.split())[:300]!r})"


@contextlib.contextmanager
def _loaded(source, name):
    module = sys.modules[name] = types.ModuleType(name)
    file = f"{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    try:
        exec(compile(source, file, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[name]
        linecache.cache.pop(file, None)


def _attributes(tensor):
    attributes = dict(object.__getattribute__(tensor, "__dict__"))
    # What torch writes on its own classes, and on the wrappers that it traces itself, is its own affair.
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
        return {name: value for name, value in attributes.items() if not name.startswith(("_dynamo_", "_has_dynamo_"))}
    for cls in type(tensor).__mro__:
        for name in vars(cls).get("__slots__", ()):
            with contextlib.suppress(AttributeError):  # an empty slot
                attributes[f"slot_{name}"] = vars(cls)[name].__get__(tensor)
    return attributes


def _values(tensor):
    if hasattr(tensor, "__tensor_flatten__"):  # Its inner tensors are among its attributes.
        return list(tensor.shape)
    try:
        return torch.Tensor.tolist(tensor)
    except RuntimeError as error:  # A fake or functional tensor has escaped from the compiler.
        return Raised(error)


def _gradient(tensor):
    try:
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    except RuntimeError:  # Autograd rejects any question about some views once their base has been written to.
        return "a stale view"


def _picture(roots):
    """A flat table from places, such as `r[0].grad:values`, to plain values. Chains are too long for recursion."""
    picture, first_places, visited = {}, {}, []
    waiting = collections.deque(roots.items())
    while waiting:
        place, value = waiting.popleft()
        if isinstance(value, torch.Tensor):
            visited.append(value)  # An id stays unique only while its object lives.
            state = object.__getattribute__(value, "__dict__")
            same = picture[f"{place}:object"] = first_places.setdefault(id(value), place)
            picture[f"{place}:class"] = type(value).__name__
            picture[f"{place}:values"] = _values(value)
            picture[f"{place}:requires_grad"] = value.requires_grad
            picture[f"{place}:inference"] = value.is_inference()
            if same == place:
                picture[f"{place}:dict"] = first_places.setdefault(id(state), place)
                waiting.extend((f"{place}.{name}", item) for name, item in sorted(_attributes(value).items()))
                if (grad := _gradient(value)) is not None:
                    waiting.append((f"{place}.grad", grad))
            # Autograd may or may not reuse a gradient's memory, and a wrapper has none of its own.
            if ".grad" not in place and not hasattr(value, "__tensor_flatten__"):
                picture[f"{place}:memory"] = first_places.setdefault(("memory", value.untyped_storage()._cdata), place)
        elif hasattr(value, "gain"):  # a wrapper's metadata
            visited.append(value)
            if ".grad" not in place:  # A gradient's may be any equal object.
                picture[f"{place}:object"] = first_places.setdefault(id(value), place)
            waiting.extend((f"{place}.{name}", item) for name, item in sorted(vars(value).items()))
        elif isinstance(value, (list, tuple)):
            picture[f"{place}:length"] = len(value)
            waiting.extend((f"{place}[{index}]", item) for index, item in enumerate(value))
        else:
            picture[place] = value if isinstance(value, (int, float, str, type(None))) else type(value).__name__
    return picture


def _versions(names):
    tensors = {name: names[name] for name in "abp" if isinstance(names.get(name), torch.Tensor)}
    return {name: version for name, tensor in tensors.items() if (version := _version_of(tensor)) is not None}


def _version_of(tensor):
    try:
        return None if tensor.is_inference() else tensor._version
    except RuntimeError:  # An inference tensor that has been given other data still has no counter.
        return None


def is_backward(step):
    return "backward(" in step


def _dispatch_keys():
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def _modes():
    switches = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_torch_function_enabled()]
    return [*switches, *map(repr, _dispatch_keys())]


@contextlib.contextmanager
def _modes_restored():
    """A compiled call may leave the thread in another mode, which would spoil every later program."""
    keys = torch._C._ForceDispatchKeyGuard(*_dispatch_keys())
    with keys, torch.inference_mode(False), torch._C._EnableTorchFunction():
        yield


def _take(step, names):
    with torch._C.DisableTorchFunction():
        before = _versions(names)
    raised = None
    with _modes_restored():
        try:
            exec(step, names)
        except Exception as error:  # noqa: BLE001  (an error is an outcome to compare)
            raised = Raised(error)
            if "r = program(" in step:  # A later backward pass must not take an earlier call's results for these.
                names["r"] = []
        picture = {"error": raised, "modes": _modes()}
    if raised and is_backward(step):  # Which gradients were written by then is up to autograd's order.
        return picture
    with torch._C.DisableTorchFunction():
        picture.update(_picture({name: names.get(name) for name in "abpqr"}))
        if "program(" in step:
            picture.update({f"{name}:version_moved": now != before.get(name) for name, now in _versions(names).items()})
    log = [repr(entry) for entry in names["LOG"]]
    names["LOG"].clear()
    picture["log"] = sorted(log) if is_backward(step) else log
    picture["packed"] = sorted(names["PACKED"], key=repr)
    picture["counts"] = [vars(names[name]).get("count") for name in ("Sub", "Child")]
    return picture


def observe(source, steps, compile_function=None, name="random_program"):
    """One picture for each step, up to the first backward pass that raises."""
    pictures = []
    with warnings.catch_warnings(), _loaded(source, f"{name}_load{next(_loads)}") as module:
        warnings.simplefilter("ignore")
        names = dict(vars(module), q=[], r=[])
        if compile_function:
            names["program"] = compile_function(module.program)
        for step in steps:
            pictures.append(_take(step, names))
            if pictures[-1]["error"] and is_backward(step):
                break
    return pictures


def _same(got, want):
    if type(got) is not type(want):
        return False
    if isinstance(want, list):
        return len(got) == len(want) and all(map(_same, got, want))
    if isinstance(want, float):
        return math.isclose(got, want, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(got) and math.isnan(want))
    return got == want


def differences(got, want):
    """Where two records differ, in the order of the steps. A different error hides the rest of its step."""
    found = []
    for step, (ours, eager) in enumerate(zip(got, want)):
        places = {**eager, **ours} if ours["error"] == eager["error"] else ["error"]
        pairs = ((place, ours.get(place, "absent"), eager.get(place, "absent")) for place in places)
        found += [Difference(step, *pair) for pair in pairs if not _same(*pair[1:])]
    return found
