"""The members that a random subclass may have. None of them is `__torch_dispatch__`."""

# ruff: noqa: E501

import torch

_OVERRIDE = "@classmethod\ndef __torch_function__(cls, func, types, args=(), kwargs=None):\n"
_DEFAULT = "torch.Tensor.__torch_function__.__func__(cls, func, types, args, kwargs)"
_SUPER = "super().__torch_function__(func, types, args, kwargs or {})"
TORCH_FUNCTIONS = [
    "",
    "__torch_function__ = torch._C._disabled_torch_function_impl",
    f"{_OVERRIDE}    return {_DEFAULT}",
    f"{_OVERRIDE}    LOG.append((func.__name__, len(types), len(args), sorted(kwargs or ())))\n    return {_SUPER}",
    f"{_OVERRIDE}    if func in (torch.sin, torch.Tensor.sin):\n        func = torch.cos\n    return {_SUPER}",
    f"{_OVERRIDE}    result = {_SUPER}\n    return result + 1 if func in {{torch.tanh, F.relu}} else result",
    f"""{_OVERRIDE}    result = {_SUPER}
    if isinstance(result, cls):
        result.k = next((a.k for a in args if isinstance(a, cls)), 0)
    return result""",
    f"""{_OVERRIDE}    plain = [a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args]
    with torch._C.DisableTorchFunctionSubclass():
        return func(*plain, **(kwargs or {{}}))""",
    f"""{_OVERRIDE}    first = next((a for a in args if isinstance(a, cls)), None)
    with torch._C.DisableTorchFunction():
        result = func(*args, **(kwargs or {{}}))
        return result.as_subclass(type(first)) if first is not None and type(result) is torch.Tensor else result""",
    f"""table = {{torch.add: torch.sub, torch.Tensor.neg: torch.Tensor.abs}}
{_OVERRIDE}    func = cls.table.get(func, func)
    return {_SUPER}""",
    f"{_OVERRIDE}    if func is torch.maximum and len(types) > 1:\n        return NotImplemented\n    return {_SUPER}",
    f"{_OVERRIDE}    if func is torch.mul:\n        return torch.add(*args)\n    return {_SUPER}",
    f"{_OVERRIDE}    if func is torch.sin:\n        cls.count += 1\n    return {_SUPER}",
]
MEMBERS = [
    "def __add__(self, other):\n    return torch.sub(self, other)",
    "def __radd__(self, other):\n    return super().__radd__(other) * 2",
    "def __mul__(self, other):\n    return NotImplemented if torch.is_tensor(other) else super().__mul__(other)",
    "def __rsub__(self, other):\n    LOG.append('rsub')\n    return torch.add(self, other)",
    "def __iadd__(self, other):\n    self.k = self.k + 1\n    return self",
    "def __neg__(self):\n    return self",
    "def __matmul__(self, other):\n    return super().__matmul__(other.t())",
    "def __gt__(self, other):\n    return super().__lt__(other)",
    "def __getitem__(self, index):\n    return super().__getitem__(index) * 2",
    "def __setitem__(self, index, value):\n    super().__setitem__(index, value * 3)",
    "def __len__(self):\n    return 7",
    "def __bool__(self):\n    return self.k > 2",
    "def __iter__(self):\n    return iter(self.unbind(1))",
    "def __call__(self, other):\n    return self * other",
    "def sigmoid(self):\n    return super().sigmoid() + 1",
    "def softmax(self, dim):\n    return super().softmax(dim) * 2",
    "def t(self):\n    LOG.append('t')\n    return super().t()",
    "def clone(self):\n    result = super().clone()\n    result.k = self.k + 1\n    return result",
    "def size(self, *dim):\n    return 5 if dim else super().size()",
    "@property\ndef shape(self):\n    return (9, 1)",
    "@property\ndef ndim(self):\n    return 4",
    "@property\ndef level(self):\n    return self.k * 10\n@level.setter\ndef level(self, value):\n    self.k = value + 1",
    "level = Doubling()",
    "@functools.cached_property\ndef level(self):\n    LOG.append('cached')\n    return self.k + 5",
    "__slots__ = ('level',)",
    "def __getattr__(self, name):\n    if name == 'extra':\n        return 6\n    raise AttributeError(name)",
    "def __setattr__(self, name, value):\n    super().__setattr__(name, value * 2 if name == 'extra' else value)",
    "def __delattr__(self, name):\n    LOG.append(name)\n    super().__delattr__(name)",
    "def __getattribute__(self, name):\n    return 8 if name == 'extra' else super().__getattribute__(name)",
    "def __init__(self, *args, **kwargs):\n    self.extra = 4",
]

RECORDS_OPERANDS = f"""{_OVERRIDE}    result = {_SUPER}
    if isinstance(result, cls):
        result.parents = args
    return result"""
SHARES_DICT = f"""{_OVERRIDE}    result = {_SUPER}
    if isinstance(result, cls) and args and isinstance(args[0], cls):
        result.__dict__ = args[0].__dict__
    return result"""
HALVES_PRODUCTS = f"""{_OVERRIDE}    result = {_SUPER}
    return torch.div(result, 2) if func in (torch.mul, torch.Tensor.mul) else result"""
COUNTS_DELETIONS = "def __del__(self):\n    DELETED[0] += 1"
TORCH_FUNCTIONS += [RECORDS_OPERANDS, SHARES_DICT, HALVES_PRODUCTS]
if hasattr(torch.overrides, "redispatch_function"):
    TORCH_FUNCTIONS.append(f"{_OVERRIDE}    return torch.overrides.redispatch_function(func, types, args, kwargs)")
