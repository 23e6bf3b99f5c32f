"""Draw a wrapper subclass and a program over it. The holes in the templates are those of `vocabulary`."""

import dataclasses
import random
import re

from random_programs.definitions import HEADER, definitions_for
from random_programs.program import Program, block
from random_programs.vocabulary import split

_SETTINGS = """\
import contextvars, dataclasses, io, itertools, os, random, threading, types
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
COPIES = (aten.clone.default, aten._to_copy.default, aten.new_empty_strided.default)
SCALE, SETTINGS, STACK, CACHE = 2.0, {"scale": 2.0}, [2.0], {}
CONFIG, LOCAL = types.SimpleNamespace(scale=2.0), threading.local()
VARIABLE = contextvars.ContextVar("scale", default=2.0)
TABLE, DICE, TICKS, SCREEN = torch.full((), 2.0), random.Random(0), itertools.count(1), io.StringIO()
os.environ["RANDOM_PROGRAM_SCALE"] = "2"

def closure():
    scale = 2.0
    def change(new):
        nonlocal scale
        scale = new
    return (lambda: scale), change
enclosed, enclose = closure()

def rescale(new):
    global SCALE
    SCALE = new

class Recipe:
    shared = 2.0
    def __init__(self, gain=2.0):
        self.gain, self.steps, self.options = gain, 0, types.SimpleNamespace(gain=gain)

@dataclasses.dataclass
class Record:
    gain: float = 2.0
    steps: int = 0
    options: object = dataclasses.field(default_factory=lambda: types.SimpleNamespace(gain=2.0), compare=False)
    shared = 2.0

class Base(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_closed, corrects_aliases, extra, kind = False, True, 2.0, Recipe
    def __new__(cls, inner, recipe, size=None, stride=None):
        size, stride = (inner.shape, inner.stride()) if size is None else (size, stride)
        return torch.Tensor._make_wrapper_subclass(cls, size, stride, inner.storage_offset(), dtype=inner.dtype)
    def __init__(self, inner, recipe, size=None, stride=None):
        self.inner, self.recipe = inner, recipe
    def __repr__(self):
        return "Sub"
    def __tensor_flatten__(self):
        return ["inner"], self.recipe
    @classmethod
    def __tensor_unflatten__(cls, inner, recipe, size, stride):
        return cls(inner["inner"], recipe, size, stride)
    def factor(self):
        return 2.0
    def effect(self):
        pass
    def next_recipe(self):
        return self.recipe
    def doubled(self):
        return self.inner * self.factor()
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        plain_args, plain_kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs))
        result, recipe = func(*plain_args, **plain_kwargs), first.recipe
        if func._schema.is_mutable:
            return args[0]
        if func in (aten.sin.default, aten.mm.default, aten.matmul.default, aten.linear.default):
            result, recipe = result * first.factor(), first.next_recipe()
            first.effect()
        if not (cls.is_closed or func.is_view or func in COPIES):
            return result
        result = tree_map_only(torch.Tensor, lambda inner: cls(inner, recipe), result)
        return return_and_correct_aliasing(func, args, kwargs, result) if cls.corrects_aliases else result

class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3
    @staticmethod
    def backward(ctx, grad):
        return grad * (2 if isinstance(grad, Sub) else 3)

class Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gradient):
        ctx.gradient = gradient[0]
        return torch.zeros(())
    @staticmethod
    def backward(ctx, grad):
        return ctx.gradient, None

def wrap(values, requires_grad=False, recipe=None):
    return Sub(values, recipe or Sub.kind()).requires_grad_(requires_grad)"""

#: What the class's code may read, each with the ways to change it.
_READS = {
    "SCALE": ["rescale({n})"],
    "SETTINGS['scale']": ["SETTINGS['scale'] = {n}", "SETTINGS.update(scale={n})"],
    "STACK[-1]": ["STACK.append({n})"],
    "CONFIG.scale": ["CONFIG.scale = {n}"],
    "getattr(CONFIG, type(self).__name__, 2.0)": ["CONFIG.Sub = {n}"],
    "getattr(LOCAL, 'scale', 2.0)": ["LOCAL.scale = {n}"],
    "VARIABLE.get()": ["VARIABLE.set({n})"],
    "float(os.environ['RANDOM_PROGRAM_SCALE'])": ["os.environ['RANDOM_PROGRAM_SCALE'] = '{n}'"],
    "enclosed()": ["enclose({n})"],
    "TABLE": ["TABLE.fill_({n})", "TABLE.data.fill_({n})"],
    "self.k": ["Sub.k = {n}"],
    "self.extra": ["Base.extra = {n}", "Sub.extra = {n}", "a.extra = {n}"],
    "self.recipe.gain": ["a.recipe.gain = {n}", "a.recipe = Sub.kind({n})"],
    "self.recipe.options.gain": ["a.recipe.options.gain = {n}"],
    "self.recipe.shared": ["Sub.kind.shared = {n}"],
    "2.0": ["Sub.factor = lambda self: {n}"],
}
_UNGUARDABLE = ["DICE.random()", "next(TICKS)", "self.inner.max().item()", "CACHE.setdefault('scale', SCALE)"]
_EFFECTS = split("""\
LOG.append('used'); Sub.count += 1; self.recipe.steps += 1; print('used', file=SCREEN); TABLE.add_(1)
self.last = self.inner * 1; self.uses = getattr(self, 'uses', 0) + 1; STACK.append(len(STACK))""")
_EXPRESSIONS = split("""\
{x}.sin(); {s}.sin(); {s}.sin(); {x} @ {y}; {s} @ {y}; F.linear({x}, {s}); {x} + {y}; {x} * {y}; {x} * {n}; {x}.tanh()
{x}.t(); {s}.t(); {x}[:]; {x}.view_as({x}); {x}.detach(); {x}.clone(); {x}.double().float(); {x}.unsqueeze(0)[0]
{s}.inner * 1; {s}.doubled(); {x} * {s}.recipe.gain; {x} - {x}.mean(); torch.stack({x}.unbind(0))
Sub(p.detach() * 1, a.recipe); Sub(p.detach() + 1, Sub.kind({n})); Triple.apply({x})
checkpoint(torch.sin, {x}, use_reentrant=False); torch.where({x} > 0, {x}, {y})""")
_WRITES = split("{x}.mul_(2); {s}.add_({y}); {s}.inner.add_(1); {x}[0] = 1; {s}.t().mul_(2); {s}.copy_({y})")
_SECOND_INPUTS = split("""\
wrap(noise(), {g}); wrap(noise(), {g}, a.recipe); noise().requires_grad_({g}); a; a.t(); a.inner; wrap(a.inner)
wrap(a.inner.t()); wrap(noise(), {g}, Sub.kind(3.0))""")
_CHANGES = split("""\
a.inner.add_(1); b = wrap(a.inner); b = wrap(noise()); for y in r: y.recipe.gain = 7.0""")
_CHANGES += ("r = []; torch.utils.swap_tensors(a, wrap(noise(), a.requires_grad))",)
_LOSSES = split("""\
backward(plain_loss({r})); backward(plain_loss({r})); backward(plain_loss({r}[-1:]))
backward(Seed.apply({r}[-1], [noise()]))
backward(Seed.apply({r}[-1], [wrap(noise())])); backward(Seed.apply({r}[-1], [wrap(noise(), False, Sub.kind(5.0))]))""")
_PLANS = ["call call", "call change call", "call change call change call", "call renew call"]
_TRAINING_PLANS = [
    "call backward",
    "call backward change call backward",
    "call change backward",
    "call backward renew call backward",
]


@dataclasses.dataclass(frozen=True)
class WrapperProgram(Program):
    def _spelled(self, text):
        if not self.plain:
            return text
        return re.sub(r"\bSub\((values|p\.detach\(\) [*+] 1), ", r"held(\1, ", text)

    def source(self):
        body = [*(["a = a.weight"] if self.in_module else []), *self.body, f"return [{', '.join(self.results)}]"]
        own = [
            _SETTINGS,
            "def held(values, recipe):\n    values.inner, values.recipe = values.detach(), recipe\n    return values",
            block("class Sub(Base):", ["k, count = 2.0, 0", *self.members]),
            "Child = Sub",
            block("def program(a, b, p):", body),
        ]
        definitions = definitions_for("\n".join([*own, *self.spelled_steps()]))
        return self._spelled("\n\n".join([HEADER, *definitions, *own])) + "\n"


def generate(seed):
    draw, tensors = random.Random(seed), ["p", "b", "a"]

    def chance(share):
        return draw.random() < share

    def fill(template):
        holes = {"x": draw.choice([*tensors, tensors[-1]]), "y": draw.choice(tensors), "n": draw.choice([3.0, 0.5, 5])}
        return template.format(s="a", **holes)

    read, training = draw.choice(list(_READS)), chance(0.45)
    members = [
        f"def factor(self):\n    return {draw.choice(_UNGUARDABLE) if chance(0.08) else read}",
        f"def effect(self):\n    {draw.choice(_EFFECTS)}" if chance(0.15) else "",
        "def next_recipe(self):\n    return self.kind(self.recipe.gain)" if chance(0.2) else "",
        "is_closed = True" if chance(0.5) else "",
        "corrects_aliases = False" if chance(0.3) else "",
        "kind = Record" if chance(0.4) else "",
    ]
    body = []
    for _ in range(draw.randint(1, 4)):
        if chance(0.15):
            body.append(f"with torch.no_grad():\n    {fill(draw.choice(_WRITES))}")
        elif chance(0.12):
            body.append(fill(draw.choice([*_READS[read], "torch._dynamo.graph_break()"])))
        body.append(f"v{len(tensors) - 3} = {fill(draw.choice(_EXPRESSIONS))}")
        tensors.append(f"v{len(tensors) - 3}")
    second, flags = draw.choice(_SECOND_INPUTS), [training and chance(share) for share in (0.7, 0.5, 0.6)]
    inputs = f"a = wrap(noise(), {flags[0]}); b = {second.format(g=flags[1])}; p = noise().requires_grad_({flags[2]})"
    context = (
        "" if training or chance(0.7) else draw.choice(["with torch.inference_mode(): ", "with torch.no_grad(): "])
    )
    in_module = chance(0.15)
    if in_module:
        inputs = inputs.replace("; b =", "; a = torch.nn.Parameter(a.detach(), a.requires_grad); b =")
    makers = {
        "call": lambda: f"{context}r = program(a, b, p)",
        "change": lambda: fill(draw.choice(_READS[read] if chance(0.7) else _CHANGES)),
        "renew": lambda: inputs,
        "backward": lambda: draw.choice(_LOSSES).format(r="r"),
    }
    plan = draw.choice(_TRAINING_PLANS if training else _PLANS).split()
    *earlier, last = tensors[3:]
    return WrapperProgram(
        seed=seed,
        base="Base",
        members=tuple(members),
        child_members=(),
        body=tuple(body),
        results=(*(name for name in earlier if chance(0.6)), last),
        steps=(inputs, *(makers[word]() for word in plan), "LOG.append((SCREEN.getvalue(), TABLE.item(), STACK))"),
        in_module=in_module,
        dynamic=chance(0.08),
    )
