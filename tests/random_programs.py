"""Random subclasses and programs over them, as source text, and the comparison of compiled with eager."""

import dataclasses
import linecache
import sys
import textwrap
import types
import warnings

import torch
from hypothesis import strategies as st

from harness import Compiler, assert_same_picture, describe

PRELUDE = """\
import copy, functools, operator
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

LOG = []

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.as_subclass(torch.Tensor))
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return grad.as_subclass(torch.Tensor) * 2 * ctx.saved_tensors[0]

class Doubling:
    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, "_stored", 1) * 2

    def __set__(self, instance, value):
        instance._stored = value
"""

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

# Every tensor is 3 by 3. {x} and {y} are any tensors, {s} an instance that the program was given, {n} a number.
EXPRESSIONS = """\
{x} + {y}; {x} - {y}; {x} * {y}; {x} @ {y}; {x} + {n}; {n} + {x}; {n} - {x}; {x} * {n}; {n} * {x}; {x} / 3; {x} ** 2
-{x}; abs({x}); +{x}; 2 / ({x}.abs() + 1); ({x} > {y}).float(); ({x} <= 0.1).float(); ({x} == {y}).float()
{x}.sin(); torch.sin({x}); torch.tanh({x}); {x}.sigmoid(); F.sigmoid({x}); F.relu({x}); F.softmax({x}, -1); {x}.neg()
torch.add({x}, {y}); torch.add({x}, other={y}); torch.mul({x}, {y}); torch.maximum({x}, {y}); F.linear({x}, {y})
torch.ops.aten.add.Tensor({x}, {y}); F.layer_norm({x}, (3,)); F.dropout({s}, 0.5, False); torch.einsum('ij->ji', {x})
{x}.t(); {x}.T; {x}.clone(); {x}.detach(); {x}.data; {x}.contiguous(); {x}.float(); {x}.to({y}); {x}.view(3, 3)
{x}[:]; {x}[[2, 0, 1]]; {x}[None][0]; torch.stack([{x}, {y}]).sum(0); torch.cat({x}.chunk(3)); torch.cat({x}.split(1))
{x}.sort(dim=1).values; {x}.max(dim=0, keepdim=True)[0].repeat(3, 1); torch.stack([row for row in {x}])
torch.stack(list({x})); torch.ones_like({x}); {x}.new_ones(3, 3); torch.as_tensor({x}); torch.where({x} > 0, {x}, {y})
{x}.as_subclass(Sub); {x}.as_subclass(Child); {x}.as_subclass(torch.Tensor); torch.Tensor({x}); {x}.as_subclass(type({s}))
torch.Tensor._make_subclass(Sub, {x}); torch.Tensor._make_subclass(torch.Tensor, {x}); make(type({s}), {x}); make(Sub, {x})
{s}.scaled({x}); {s}.combine({x}, {y}); {s}.w * {x}; {s}({x}); torch.Tensor.add({x}, {y}); operator.add({x}, {y})
functools.partial(torch.add, {x})({y}); sum([{x}, {y}]); Square.apply({x}); {x}
checkpoint(lambda: {x}.as_subclass(torch.Tensor).cos().as_subclass(Sub), use_reentrant=False)"""
NUMBERS = """\
2; 0.5; {s}.k; Sub.k; {s}.count; getattr({x}, 'k', 3); getattr({x}, 'extra', 1); getattr({x}, 'level', 2); len({x})
{x}.shape[0]; {x}.size(0); {x}.ndim; {x}.dim(); {s}.extra; {s}.level; vars({s}).get('k', 9); {s}.offset()"""
CONDITIONS = """\
isinstance({x}, Sub); type({x}) is Child; {x} is {y}; hasattr({x}, 'extra'); {s}.k > 2; {x}.requires_grad; {x}.sum() > 0
isinstance({x}, torch.nn.Parameter); 'k' in {s}.__dict__; torch.overrides.has_torch_function(({x},)); callable({x})"""
STATEMENTS = """\
{x}.add_(1); {x}.mul_({y}.detach().clone()); {x} += 1; {x} *= 2; {x}[0] = 2; {x}.data.sub_(1); {x}.copy_({y} * 1)
{s}.k = {n}; {s}.k += 1; {s}.extra = {n}; {s}.level = {n}; {s}.w = {x}; {s}.notes.append({n}); {s}.notes = copy.copy(b_notes)
del {s}.extra; {s}.__dict__['extra'] = 3; Sub.count += 1; {s}.data = {x}.detach() * 2; torch._dynamo.graph_break()
LOG.append({n}); LOG.append(type({x}).__name__); LOG.append(bool({s}) if '__bool__' in vars(Sub) else 0)"""

CLASS = """
class Sub({base}):
    k, count = 1, 0
{members}

    def scaled(self, other):
        return other * self.k

    @classmethod
    def combine(cls, left, right):
        return (left + right * cls.k).as_subclass(cls)

    @staticmethod
    def offset():
        return 3

class Child(Sub):
    k = 2
{child_members}

def make(cls, values):
    return cls(values.as_subclass(torch.Tensor), False) if issubclass(cls, torch.nn.Parameter) else cls(values)

b_notes = [1, 2]
"""


def _choices(text):
    return st.sampled_from([choice.strip() for line in text.splitlines() for choice in line.split(";")])


@dataclasses.dataclass
class Program:
    source: str
    second_input: str
    requires_grad: bool
    dynamic: bool

    def __repr__(self):
        return f"Program({self.second_input=}, {self.requires_grad=}, {self.dynamic=}, source:\n{self.source})"


@st.composite
def programs(draw):
    def members(most):
        chosen = draw(st.lists(st.sampled_from(MEMBERS), max_size=most, unique_by=lambda text: "level" in text or text))
        return textwrap.indent("\n".join([draw(st.sampled_from(TORCH_FUNCTIONS)), *chosen]), "    ")

    tensors = ["a", "b", "p"]

    def fill(text):
        template = draw(_choices(text))
        holes = {name: draw(st.sampled_from(tensors[::-1])) for name in "xy" if f"{{{name}}}" in template}
        return template.format(s="a", n=fill(NUMBERS) if "{n}" in template else "", **holes)

    def statement():
        kind = draw(st.sampled_from(["assign"] * 6 + ["effect"] * 3 + ["branch", "quiet", "no_grad", "label"]))
        name = f"v{len(tensors) - 3}"
        if kind == "effect":
            return fill(STATEMENTS)
        if kind == "label":
            target = draw(st.sampled_from(tensors[::-1]))
            return f"if isinstance({target}, Sub):\n    {target}.extra = {fill(NUMBERS)}"
        line = f"{name} = {fill(EXPRESSIONS)}"
        if kind == "branch":
            line = f"if {fill(CONDITIONS)}:\n    {line}\nelse:\n    {name} = {fill(EXPRESSIONS)}"
        elif kind == "quiet":
            line = f"with torch._C.DisableTorchFunctionSubclass():\n    {line}"
        elif kind == "no_grad":  # Stock torch lets gradients through a plain view that is made here and returned.
            line = f"with torch.no_grad():\n    {line}\n    {name} = {name}.clone()"
        tensors.append(name)
        return line

    base = draw(st.sampled_from(["torch.Tensor", "torch.nn.Parameter"]))
    classes = CLASS.format(base=base, members=members(4), child_members=members(1) if draw(st.booleans()) else "")
    body = "\n".join(statement() for _ in range(draw(st.integers(1, 6))))
    source = (
        f"{classes}\ndef program(a, b, p):\n{textwrap.indent(body, '    ')}\n    return [{', '.join(tensors[3:])}]\n"
    )
    second_input = draw(st.sampled_from(["Sub", "Child", "Tensor", "same"]))
    # Eager's backward reads the new data of a tensor that it saved earlier. No compiled backward does.
    requires_grad = draw(st.booleans()) and ".data =" not in body.partition("\n")[2]
    return Program(source, second_input, requires_grad, draw(st.sampled_from([False] * 5 + [True])))


class Meaningless(Exception):
    """An operation of torch's refuses the program in eager. Compiled, torch reports that in its own way."""


def _load(program):
    module = sys.modules["random_program"] = types.ModuleType("random_program")
    text, file = PRELUDE + program.source, "random_program.py"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), vars(module))
    return module


def _inputs(module, program, k):
    def make(cls):
        tensor = torch.Tensor._make_subclass(cls, torch.randn(3, 3), program.requires_grad)
        if cls is not torch.Tensor:
            object.__getattribute__(tensor, "__dict__").update(k=k, w=torch.randn(3, 3), notes=[])
        return tensor

    first = make(module.Sub)
    second = first if program.second_input == "same" else make(vars(module).get(program.second_input, torch.Tensor))
    return [first, second, torch.randn(3, 3)]


def _observe(module, function, inputs):
    try:
        results = function(*inputs)
    except (AttributeError, TypeError) as error:
        results = [type(error).__name__]
    with torch._C.DisableTorchFunction():
        tensors = [
            torch.Tensor.as_subclass(t, torch.Tensor) for t in [*inputs, *results] if isinstance(t, torch.Tensor)
        ]
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        sums = [tensor.sum() for tensor in tensors[3:] if tensor.grad_fn is not None]
        leaves = [tensor for tensor in inputs if tensor.requires_grad and tensor.is_leaf]
        grads = torch.autograd.grad(sum(sums), leaves, allow_unused=True) if sums and leaves else []
        grads = [torch.zeros(3, 3) if grad is None else grad for grad in grads or [None] * len(leaves)]
    # Stock torch returns a new object for a plain input that an operation left as it was.
    results = [t.view_as(t) if type(t) is torch.Tensor else t for t in results]
    aliases = [storages.index(storage) for storage in storages]
    counts = [vars(cls).get("count") for cls in (module.Sub, module.Child)]
    return describe(
        dict(
            results=results,
            inputs=inputs,
            log=module.LOG,
            counts=counts,
            aliases=aliases,
            grads=[g.clone() for g in grads],
        )
    )


def _run(program, compile):
    """Twice on the same objects, then on new ones with another attribute value."""
    torch.manual_seed(0)
    module = _load(program)
    function = compile(module.program)
    first, second = _inputs(module, program, k=2), _inputs(module, program, k=3)
    return [_observe(module, function, inputs) for inputs in (first, first, second)]


def check(program, backend="aot_eager"):
    """Fail if compiled differs from eager. Return whether the program had no graph break."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            eager = _run(program, lambda function: function)
        except (RuntimeError, RecursionError) as error:
            raise Meaningless from error
        compiler = Compiler(backend, fullgraph=False)
        compiled = _run(program, lambda function: compiler(function, dynamic=program.dynamic or None))
    assert_same_picture(compiled, eager)
    counters = torch._dynamo.utils.counters
    return not counters["graph_break"] and not counters["unimplemented"]
