"""The templates of a program's lines, and of the eager steps round its calls. Every tensor is 3 by 3.

`{x}` and `{y}` are any tensors, `{s}` is an instance that the program was given, and `{v}` a new variable.
`{n}` is a number, `{c}` a condition, `{e}` and `{f}` are expressions, and `{t}` is an effect.
A step sees the inputs `a`, `b` and `p`, the results `r` of the last call, and the results `q` of an earlier one.
"""

import dataclasses

from random_programs import members


def split(text):
    return tuple(choice.strip() for line in text.splitlines() for choice in line.split(";"))


@dataclasses.dataclass(frozen=True)
class Theme:
    """Things that go wrong together. A program draws heavily on one or two themes, so that these things meet."""

    expressions: tuple = ()
    effects: tuple = ()  # one line each
    blocks: tuple = ()
    changes: tuple = ()  # steps between calls, or between forward and backward
    calls: tuple = ()  # contexts to call the program in
    second_inputs: tuple = ()
    torch_functions: tuple = ()
    members: tuple = ()
    training: float = 0.35  # the share of programs that have a backward pass


NUMBERS = split("""\
2; 0.5; {s}.k; Sub.k; {s}.count; getattr({x}, 'k', 3); getattr({x}, 'extra', 1); getattr({x}, 'level', 2); len({x})
{x}.shape[0]; {x}.size(0); {x}.ndim; {x}.dim(); {s}.extra; {s}.level; vars({s}).get('k', 9); {s}.offset()""")
CONDITIONS = split("""\
isinstance({x}, Sub); type({x}) is Child; {x} is {y}; hasattr({x}, 'extra'); {s}.k > 2; {x}.requires_grad; {x}.sum() > 0
isinstance({x}, torch.nn.Parameter); 'k' in {s}.__dict__; torch.overrides.has_torch_function(({x},)); callable({x})
{x}.is_leaf; {x}.grad_fn is None; {s}.grad is None""")
LOSSES = split("""\
plain_loss({r}); plain_loss({r}); plain_loss({r}[-1:]); plain_loss({r}).as_subclass(Sub); sum(y.sum() for y in {r})
{r}[-1].sum(); plain_loss([Pack.apply(y) for y in {r}])""")

COMMON = Theme(
    expressions=split("""\
{x} + {y}; {x} - {y}; {x} * {y}; {x} @ {y}; {x} + {n}; {n} + {x}; {n} - {x}; {x} * {n}; {n} * {x}; {x} / 3; {x} ** 2
-{x}; abs({x}); +{x}; 2 / ({x}.abs() + 1); ({x} > {y}).float(); ({x} <= 0.1).float(); ({x} == {y}).float()
{x}.sin(); torch.sin({x}); torch.tanh({x}); {x}.sigmoid(); F.sigmoid({x}); F.relu({x}); F.softmax({x}, -1); {x}.neg()
torch.add({x}, {y}); torch.add({x}, other={y}); torch.mul({x}, {y}); torch.maximum({x}, {y}); F.linear({x}, {y})
torch.ops.aten.add.Tensor({x}, {y}); F.layer_norm({x}, (3,)); F.dropout({x}, 0.5, False); torch.einsum('ij->ji', {x})
{x}.t(); {x}.T; {x}.clone(); {x}.detach(); {x}.data; {x}.contiguous(); {x}.float(); {x}.to({y}); {x}.view(3, 3)
{x}[:]; {x}[[2, 0, 1]]; {x}[None][0]; torch.stack([{x}, {y}]).sum(0); torch.cat({x}.chunk(3)); torch.cat({x}.split(1))
{x}.sort(dim=1).values; {x}.max(dim=0, keepdim=True)[0].repeat(3, 1); torch.stack([row for row in {x}])
torch.stack(list({x})); torch.ones_like({x}); {x}.new_ones(3, 3); torch.as_tensor({x}); torch.where({x} > 0, {x}, {y})
{x}.as_subclass(Sub); {x}.as_subclass(Child); {x}.as_subclass(torch.Tensor); torch.Tensor({x})
{x}.as_subclass(type({s})); torch.Tensor._make_subclass(Sub, {x}); torch.Tensor._make_subclass(torch.Tensor, {x})
make(type({s}), {x}); make(Sub, {x}); {s}.scaled({x}); {s}.combine({x}, {y}); {s}.w * {x}; {s}({x})
torch.Tensor.add({x}, {y}); operator.add({x}, {y}); functools.partial(torch.add, {x})({y}); sum([{x}, {y}])
Square.apply({x}); {x}; torch.stack([*{x}]); checkpoint(torch.sin, {x}, use_reentrant=False); copy.copy({x})
checkpoint(lambda: {x}.cos().as_subclass(Sub), use_reentrant=False)"""),
    effects=split("""\
{x}.add_(1); {x}.mul_({y}); {x} += 1; {x} *= 2; {x}[0] = 2; {x}.data.sub_(1); {x}.copy_({y} * 1)
{s}.k = {n}; {s}.k += 1; {s}.extra = {n}; {s}.level = {n}; {s}.w = {x}; {s}.notes.append({n})
{s}.notes = copy.copy(NOTES); del {s}.extra; {s}.__dict__['extra'] = 3; Sub.count += 1; {s}.data = {x}.detach() * 2
torch._dynamo.graph_break(); LOG.append({n}); LOG.append(type({x}).__name__)
LOG.append(bool({s}) if '__bool__' in vars(Sub) else 0)"""),
    blocks=(
        "if {c}:\n    {v} = {e}\nelse:\n    {v} = {f}",
        "if {c}:\n    {v} = {e}\nelse:\n    {v} = {f}",
        "with torch._C.DisableTorchFunctionSubclass():\n    {v} = {e}",
        "with torch.no_grad():\n    {v} = {e}",
        "with torch.no_grad():\n    {t}",
        "if isinstance({x}, Sub):\n    {x}.extra = {n}",
    ),
    changes=split("""\
a.k += 1; a.k = 0.5; a.extra = 2; a.w = noise(); a.w.mul_(2); a.notes.append(1); Sub.k = 4; Sub.count += 1
a.data = noise(); a.data.mul_(2); with torch.no_grad(): a.add_(1); a.grad = None"""),
    calls=("torch.no_grad()", "torch._C.DisableTorchFunctionSubclass()"),
    second_inputs=split("new(Sub, noise(), {g}, {k}); new(Child, noise(), {g}, {k}); noise().requires_grad_({g}); a"),
    torch_functions=("", "", *members.TORCH_FUNCTIONS),
    members=tuple(members.MEMBERS),
)

THEMES = {
    "operators": Theme(),
    "attributes": Theme(expressions=split("{x} * {s}.k; {x} + {n}; {s}.w * {x}; {s}.scaled({x})")),
    "data": Theme(
        expressions=split("""\
{x}.data; {x} * {s}; {x}.data * {y}; F.linear({x}, {s}); torch.add({s}.data, 1, out={s}.data)"""),
        effects=split("""\
{s}.data = {x}; {x}.data = {y}.data; {s}.data = {s}.data * 2; {s}.data = {s}.data.t(); p.data = {s}.data
{s}.data, p.data = p.data, {s}.data; {x}.data, {y}.data = {y}.data, {x}.data; {x}.data.mul_(2); {x}.data[0] = 1
{x}.data.copy_({y}); {s}.data += 1; {s}.data.clamp_(-0.5, 0.5); {s}.w.data = {x}.data; p.data = p.data * 2 + 1
torch.mul({x}.data, 2, out={y}.data); {s}.data = {s}.data * 0.9 + p.data"""),
        blocks=("real = {s}.data\n{s}.data = real.sign()\n{v} = {s} * {x}\n{s}.data = real",),
        changes=split("""\
a.data = noise(); a.data = noise().t(); a.data.mul_(2); a.data, p.data = p.data, a.data; p.data = noise()
b.data = a.data; with torch.no_grad(): a.add_(1)"""),
        training=0.5,
    ),
    "custom operators": Theme(
        expressions=split("times_k({x}); times_k({s}); times_k(x={s}); by_class([{x}, {y}])"),
        effects=split("add_k_({x}); add_k_({s}.data); {s}.k += 1"),
        changes=("a.k += 1",),
    ),
    "hooks": Theme(
        expressions=split("{x} * {s}; {x} * {y}; {x}.sin()"),
        blocks=(
            "if {x}.requires_grad:\n    {x}.register_hook(lambda grad: grad * 3)",
            "if {x}.requires_grad:\n    {x}.register_hook(lambda grad: grad * {s}.k)",
            "if {x}.requires_grad:\n    {x}.register_hook(lambda grad: grad.as_subclass(Sub) * 2)",
            "if {x}.requires_grad:\n    {x}.register_hook(note_gradient)",
            "if {x}.requires_grad:\n    {x}.retain_grad()",
            "{v} = {x}.detach().requires_grad_()",
            "with saved_tensors_hooks(pack, lambda tensor: tensor):\n    {v} = {e}",
        ),
        changes=split("""\
a.k += 1; a.register_hook(note_gradient); a.register_hook(lambda grad: grad * a.k); r[0].retain_grad()
a.register_post_accumulate_grad_hook(note_gradient); r[0].register_hook(lambda grad: grad * 3)"""),
        calls=("saved_tensors_hooks(pack, lambda tensor: tensor)",),
        training=1,
    ),
    "autograd functions": Theme(
        expressions=split("""\
Square.apply({x}); Product.apply({x}, {y}); Product.apply({x}, {s}); Scale.apply({x}, {s}); Mask.apply({x}, {s})
Tally.apply({x}, {s}); Wrap.apply({x}); Pack.apply({x}); Unpack.apply({x}); Pack.apply(Unpack.apply({x}))
Through.apply({x}); Through.apply({s}); Clip.apply({x}, {s})"""),
        blocks=("with torch.no_grad():\n    {v} = {e}",),
        effects=split("{s}.k += 1; {s}.w = {x}.detach()"),
        changes=split("a.k += 1; a.w = noise(); a.w.mul_(2); a.data = noise(); Sub.count += 1"),
        torch_functions=(members.HALVES_PRODUCTS,),
        training=1,
    ),
    "checkpoints": Theme(
        expressions=split("""\
checkpoint(torch.mul, {x}, {s}, use_reentrant=False); checkpoint(torch.mul, {x}, {s}, use_reentrant=True)
checkpoint(lambda x: (x * a.k).sin(), {x}, use_reentrant=False); checkpoint(lambda x: x @ a, {x}, use_reentrant=True)
checkpoint(lambda x: (x * Sub.k).exp(), {x}, use_reentrant=False); {x} * {y}; {x}.sin()"""),
        effects=split("{x}.mul_({y}); {x}.relu_(); a.k += 1; torch.neg({x}.data, out={y}.data)"),
        changes=split("a.k += 1; Sub.k = 4; a.data.mul_(2); a.data = noise()"),
        training=1,
    ),
    "spelled writes": Theme(
        expressions=split("{x} * {s}; {x} + {y}; checkpoint(lambda x: (x * a + p).sin(), {x}, use_reentrant=False)"),
        effects=split("""\
torch.add({x}, 1, out={y}); torch.mul({x}.data, 2, out={y}.data); torch._foreach_mul_([{x}, {y}], 2)
F.leaky_relu({x}, 0.5, True); F.leaky_relu({x}.data, 0.5, True); torch._foreach_add_([{x}.data, {s}.data], 1)
F.batch_norm({x}, {y}.data[0], torch.ones(3), training=True); F.embedding(torch.arange(2), {x}, max_norm=0.5)"""),
        changes=split("p = a.data; b = a.detach(); p.data.mul_(2)"),
        training=0.5,
    ),
    "leaves and views": Theme(
        expressions=split("{x} * b; {x}.view(3, 3); {x}.t(); torch.stack(list({x}))"),
        blocks=(
            "with torch.no_grad():\n    b.mul_(2)",
            "with torch.no_grad():\n    {x}.add_(1)",
            "with torch.no_grad():\n    {v} = {x}[:]",
            "{v} = {x}.detach().requires_grad_()",
        ),
        changes=split("with torch.no_grad(): b.add_(1); p = r[0]; b = r[-1].detach().requires_grad_()"),
        calls=("torch.no_grad()",),
        second_inputs=("new(Sub, noise(), False, {k}).detach().requires_grad_({g})",),
        training=0.8,
    ),
    "overlap": Theme(
        effects=split("a.add_(1); b.mul_(2); p.sub_(1); b[0] = 2; a.data.mul_(2); a.w.add_(1); torch.neg(a, out=b)"),
        expressions=split("a * 1; b * 1; a + b; p + a; a.w + b"),
        changes=split("b = a; b = a.as_subclass(Sub); b.data = a.data; p = a.as_subclass(torch.Tensor); a.w = p"),
        second_inputs=split("""\
new(Sub, a.data, {g}, {k}); new(Child, a.data.t(), {g}, {k}); a.as_subclass(torch.Tensor); a.t(); a.detach(); a.w"""),
        training=0.15,
    ),
    "shared dictionaries": Theme(
        expressions=split("{x} * a.k; {x} * getattr(b, 'k', 3); {x} * getattr({y}, 'k', 3)"),
        effects=split("""\
a.k += 1; b.k = {n}; {x}.k = 6; {x}.__dict__ = {s}.__dict__; {x}.__dict__.update({s}.__dict__)
{x}.__dict__ = dict(vars({s})); LOG.append(sorted(vars({s})))"""),
        changes=split("b.__dict__ = a.__dict__; b.__dict__ = a.__dict__; a.__dict__ = dict(vars(a), k=6); r[0].k = 7"),
        torch_functions=(members.SHARES_DICT,),
        training=0.1,
    ),
    "versions": Theme(
        expressions=split("rounded({s}) * {x}; {x} + {s}._version; {x} + {y}._version"),
        effects=split("{x}.add_(1); {s}.data.add_(1); LOG.append({x}._version)"),
        changes=split("with torch.no_grad(): a.add_(1); a.data.add_(1); a.data = noise()"),
    ),
    "deletion": Theme(
        expressions=split("make(Sub, {x}) * 2; {x}.as_subclass(Sub) + 1; {s} * 2 + 1"),
        effects=split("{s}.w = make(Sub, {x}); {s}.w = {x}.detach()"),
        members=(members.COUNTS_DELETIONS,),
        training=0.1,
    ),
    "inference mode": Theme(
        expressions=("{x} + {y}.is_inference()",),
        blocks=(
            "with torch.inference_mode():\n    {v} = {e}",
            "with torch.inference_mode():\n    {t}",
            "with torch.inference_mode():\n    {v} = ({x} * 2).as_subclass(Sub)\n    {v}.add_(1)",
        ),
        changes=("with torch.inference_mode(): a = new(Sub, noise(), False, 2)",),
        calls=("torch.inference_mode()",),
        training=0.15,
    ),
    "errors": Theme(
        expressions=("bounded({x})",),
        effects=split("warnings.warn('stale'); {x}.add_(1); {s}.k += 1"),
        blocks=(
            "try:\n    {v} = {x} @ {y}[:2]\nexcept RuntimeError:\n    {v} = {e}",
            "try:\n    {t}\n    {v} = {x}.view(4, 2)\nexcept RuntimeError:\n    {v} = {e}",
            "try:\n    {v} = {x}[5]\nexcept IndexError:\n    {v} = {e}",
            "try:\n    {x}.add_(1)\nexcept RuntimeError:\n    LOG.append('caught')",
            "try:\n    {v} = bounded({x})\nexcept OverflowError:\n    {v} = {e}",
            "try:\n    {v} = {x} * {y}.extra\nexcept AttributeError:\n    {v} = {e}",
            "try:\n    {v} = {e}\nfinally:\n    {t}",
            "if {s}.k > 2:\n    raise ValueError('too large')",
        ),
        changes=("warnings.filterwarnings('error', 'stale')",),
    ),
}
#: Forty operations take as long to compile as ten other programs, so few programs have this theme.
CHAINS = Theme(
    blocks=(
        "{v} = {x}\nfor _ in range(45):\n    {v} = {v} + 1",
        "{v} = {s}\nfor _ in range(45):\n    link = {v}.as_subclass(Sub)\n    link.parent, {v} = {v}, link",
    ),
    torch_functions=(members.RECORDS_OPERANDS,),
    training=0.1,
)
