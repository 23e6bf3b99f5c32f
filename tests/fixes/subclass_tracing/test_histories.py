"""What autograd knows of a tensor beyond its values: whose view it is, and what it was saved as."""

import pytest
from random_programs.judge import Outcome, judge
from random_programs.scripts import report
from random_programs.writing import (
    BACKWARD,
    CALL,
    FROZEN,
    IN_INFERENCE,
    INFERRED,
    KEEPING,
    LOGGING,
    PARAMETER,
    RIGHT,
    TRAINED,
    UNWRAPPING,
    program,
)

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import needs_torch

WITHOUT_GRAD = f"with torch.no_grad(): {CALL}"
LEAF_VIEW = "a = b = new(Sub, noise(), True, 2).detach().requires_grad_(); p = noise()"
SINE = "checkpoint(torch.sin, a, use_reentrant=False)"
BREAK = "torch._dynamo.graph_break()"
ADDS = """\
@classmethod
def __torch_function__(cls, func, types, args=(), kwargs=None):
    return torch.add(*args) if func is torch.mul else super().__torch_function__(func, types, args, kwargs or {})"""
DOUBLES_ITEMS = "def __getitem__(self, index):\n    return super().__getitem__(index) * 2"
TRANSPOSES = "def __matmul__(self, other):\n    return super().__matmul__(other.t())"
PRODUCT = "v = checkpoint(torch.mul, b, a, use_reentrant=True)"

ONE_GRAPH = {
    "leaf that is a view, written and then used": program(
        "with torch.no_grad(): a *= 2; v = a * p", "v", LEAF_VIEW, CALL, BACKWARD
    ),
    "leaf that is a view, used and then written": program(
        "v = a + p; with torch.no_grad(): a *= 2", "v", LEAF_VIEW, CALL, BACKWARD
    ),
    "data changes under the written result of a checkpoint": program(
        f"v = {SINE}; v.mul_(a)", "v", TRAINED, CALL, "a.data.mul_(2)", BACKWARD
    ),
    "data changes under the saved result of a checkpoint": program(
        f"v = {SINE} * p", "v", TRAINED, CALL, "a.data.mul_(2)", BACKWARD
    ),
    "data changes under what follows a checkpoint": program(
        f"v = ({SINE} + 1) * p", "v", TRAINED, CALL, "a.data.mul_(2)", BACKWARD
    ),
    "data changes under a view that one checkpoint hands to the next": program(
        "h = checkpoint(lambda x: (x * x).t(), a, use_reentrant=True); "
        "v = checkpoint(torch.mul, h, a, use_reentrant=False)",
        "v",
        TRAINED,
        CALL,
        "a.data.mul_(2)",
        BACKWARD,
    ),
    "data changes under the saved result of a function": program(
        "h = Product.apply(p, a); v = h * h", "v", TRAINED, CALL, "a.data = noise()", BACKWARD, **PARAMETER
    ),
    "detached alias gains a history": program("v = a.detach(); v.mul_(a)", "v", TRAINED, CALL, **PARAMETER),
    "view from no_grad is written through data": program(
        "with torch.no_grad(): v = a[:]; v.data.copy_(v)", "v", TRAINED, CALL, **PARAMETER
    ),
    "result of `out=` is returned": program("v = torch.add(a.data, 1, out=a.data)", "v", TRAINED, CALL, **PARAMETER),
    "weight lends its data and is written": program(
        "b.data = a.data; a.data.mul_(2); v = p + b", "v", TRAINED, CALL, "backward(r[0].sum())", **PARAMETER
    ),
    "averages of an instance and a plain tensor": program(
        "a.data = a.data * 0.9 + b; p.data = p.data * 0.9 + b", "b", FROZEN, CALL, CALL, **PARAMETER
    ),
    "results of a checkpoint share memory": program(
        "h, u = checkpoint(lambda x: (y := x.sin(), y[:]), a, use_reentrant=False); h.relu_(); v = u + 1",
        "v",
        TRAINED,
        CALL,
        **PARAMETER,
    ),
    "result of a checkpoint has gaps": program(
        "h = checkpoint(lambda x: x.sin()[:, :1], a, use_reentrant=False); u = h.contiguous(); u += 1; v = h * u * p",
        "v",
        TRAINED,
        CALL,
        **PARAMETER,
    ),
    "row from no_grad comes back as an input": program(
        "h = (a + b).as_subclass(torch.Tensor) + p; with torch.no_grad(): v = h[-1].expand(3, 3)",
        "v",
        TRAINED,
        CALL,
        "p = r[0]",
        CALL,
    ),
    "checkpoint that draws nothing need not preserve the generator": program(
        "v = checkpoint(lambda x: F.dropout(x, 0.0).sin(), a, use_reentrant=False, preserve_rng_state=False)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
    ),
    "override fires in both runs of a reentrant checkpoint": program(
        f"{PRODUCT}.as_subclass(torch.Tensor)", "v", TRAINED, CALL, BACKWARD, members=(ADDS,)
    ),
    "view that an overridden method has taken": program(
        "v = a[:]", "v", TRAINED, WITHOUT_GRAD, members=(KEEPING, DOUBLES_ITEMS)
    ),
    "view from no_grad of a leaf that is a view": program(
        "with torch.no_grad(): u = a.view(3, 3); v = u.sin()", "v", LEAF_VIEW, CALL
    ),
    "view from no_grad of a value that stays inside": program(
        "u = a + 1; with torch.no_grad(): v = u.view(3, 3)", "v", TRAINED, CALL
    ),
    "plain view from inference mode": program(
        "u = a + 1; with torch.inference_mode(): v = u.view(3, 3)", "v", TRAINED, CALL, **PARAMETER
    ),
    "stale instance": program("v = a.view(3, 3); a.mul_(2)", "v", TRAINED, WITHOUT_GRAD),
    "stale plain view": program("v = torch.Tensor(a); v.add_(1)", "v", TRAINED, WITHOUT_GRAD),
    "stale through another input": program(
        "v = a.view(3, 3); b[0] = 2", "v", TRAINED, "b = a.as_subclass(torch.Tensor)", WITHOUT_GRAD
    ),
    "stale view of a value that stays inside": program(
        "u = a * 1; with torch.no_grad(): v = u.view(3, 3); u.mul_(2)", "v", TRAINED, CALL
    ),
    "fresh view after a write": program("a.mul_(2); v = a.view(3, 3)", "v", TRAINED, WITHOUT_GRAD),
    "fresh view of the result of a write": program(
        "a += 1; v = a.t()", "v", TRAINED, WITHOUT_GRAD, members=(UNWRAPPING,), **PARAMETER
    ),
    "view of a view from no_grad, beside their base": program(
        "h = a * b; with torch.no_grad(): u = h[:]; v = u.t()", "h, v", TRAINED, CALL, BACKWARD
    ),
    "rows of a written input": program(
        "a.data.sub_(1); v = torch.stack(list(a))", "v", TRAINED, CALL, members=(KEEPING,)
    ),
    "write through einsum in inference mode": program(
        "torch.einsum('ij->ji', b).add_(1)", "p", FROZEN, IN_INFERENCE, **PARAMETER
    ),
    "inference tensor that is not saved": program(
        "with torch.inference_mode(): u = a * 2; v = u + b", "v", TRAINED, CALL, BACKWARD
    ),
    "rows assigned to other rows": program("a[:1] = a[2:]", "a", FROZEN, CALL),
}
MAY_BREAK = {
    "alias of new data is returned after a write": program(
        "a.data = p.data; a.data.mul_(2); v = a.detach()", "v", TRAINED, CALL, **PARAMETER
    ),
    "list of targets holds one twice": program("torch._foreach_add_([a.data, a.data], 1)", "a", FROZEN, CALL),
    "list of operands holds an earlier target": program("torch._foreach_add_([a, b], [p, a])", "b", FROZEN, CALL),
    "result from no_grad is written with a trained value": program(
        "p.mul_(a); v = a * 2", "v", TRAINED, WITHOUT_GRAD.replace(": ", ": p = noise(); "), "p = r[0]", CALL
    ),
    "instance from no_grad is written with a trained value": program(
        "with torch.no_grad(): v = a * 2; v.mul_(a)", "v", TRAINED, CALL
    ).but(seed=8),
    "rows are kept while their tensor is written": program(
        f"h = {SINE}; v = torch.stack(list(h)); with torch.no_grad(): h.add_(1)", "v", TRAINED, CALL, members=(KEEPING,)
    ),
    "plain inputs share memory before the first instance is made": program(
        "h = b.detach().requires_grad_(); g = torch.Tensor(b); v = make(Sub, h)",
        "v",
        FROZEN,
        "b = b.detach()",
        CALL,
        **PARAMETER,
    ),
    "data of a saved instance assigned": program(
        "h = a * 2; v = h * b; h.data = h.data * 3", "v", TRAINED, CALL, BACKWARD
    ),
    "data of a saved plain value assigned": program(
        "h = p * 2; v = h * b; h.data = h.data * 3", "v", TRAINED, CALL, BACKWARD
    ),
    "data of a saved value assigned in a function": program(
        "h = a * 2; v = h * b; (lambda x: setattr(x, 'data', x.data * 3))(h)", "v", TRAINED, CALL, BACKWARD
    ),
    "data of a saved value assigned after a break": program(
        f"h = a * 2; v = h * b; {BREAK}; h.data = h.data * 3", "v", TRAINED, CALL, BACKWARD
    ),
    **{
        f"`{write}` after a break, to a value that is not saved": program(
            f"h = a * 2; v = (h + 1) * b; {BREAK}; {write}", "v", TRAINED, CALL, BACKWARD
        )
        for write in ("h.data.mul_(3)", "h.data *= 3", "h.data[0] = 5", "h.data[0, 1:] = b.data[1, 1:] * 2")
    },
    "data of a saved value in a list assigned after a break": program(
        f"hs = [a * 2]; v = hs[0] * b; {BREAK}; for h in hs: h.data = h.data.sign()", "v", TRAINED, CALL, BACKWARD
    ),
    "gradient penalty": program(
        "u = (a.detach() * 2).requires_grad_(); h = (u @ b).tanh(); "
        "v = torch.autograd.grad(h.sum(), u, create_graph=True)[0] ** 2",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
    ),
    "reentrant checkpoint returns a constant": program(
        "u, v = checkpoint(lambda x: (x.sin(), x.detach() * 2), a, use_reentrant=True)", "u, v", TRAINED, CALL
    ),
    "hook of a weight in two reentrant checkpoints": program(
        "v = checkpoint(lambda x: x * b, checkpoint(lambda x: x + b, a, use_reentrant=True), use_reentrant=True)",
        "v",
        TRAINED,
        "b.register_hook(torch.sign)",
        CALL,
        BACKWARD,
        **PARAMETER,
    ),
    "override does not fire in the second run of a checkpoint": program(
        PRODUCT, "v", TRAINED, CALL, "backward(r[0].sum())", members=(ADDS,)
    ),
    "two plain inputs count their writes together": program(
        "u = a * 1; with torch.no_grad(): b.mul_(2); v = p.view(3, 3)",
        "v",
        TRAINED,
        "b = p.detach().requires_grad_()",
        CALL,
    ),
    "method of an argument is lost in the second run": program(
        "v = checkpoint(lambda x: x @ p, a, use_reentrant=True)",
        "v",
        TRAINED,
        CALL,
        "backward(r[0].sum())",
        members=(TRANSPOSES,),
    ),
    "class of an argument is lost in the second run": program(
        "v = checkpoint(lambda x: x @ p, a, use_reentrant=True)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
        members=(UNWRAPPING, TRANSPOSES),
    ),
    "hook of a plain tensor that is given data and no gradient": program(
        "v = a.sin(); p.data = b.data; p.register_hook(lambda grad: grad * 3)", "v", TRAINED, CALL, BACKWARD
    ),
    "leaf that is a view is written under a view of it": program(
        "v = a.t(); with torch.no_grad(): a.mul_(2)", "v", LEAF_VIEW, CALL, BACKWARD
    ),
    "value with a history is overwritten through `out=`": program(
        f"v = b * {SINE}; torch.neg(p.data, out=v.data)", "v", TRAINED, CALL, "a.data = noise()", BACKWARD
    ),
    "version is read after an untrained checkpoint": program(
        f"a.add_(1); v = {SINE}; LOG.append(a._version)", "v", FROZEN, CALL, **PARAMETER
    ),
    "trained instance is given data in inference mode": program(
        "with torch.inference_mode(): b.data = p.detach() * 2; v = b + 1", "v", TRAINED, CALL, CALL
    ),
    "plain tensor is given its own data transposed": program("p.data = p.data.t(); v = a * p", "v", FROZEN, CALL),
    "plain tensor lacks a method, before any instance is used": program("v = p.offset() * a", "v", FROZEN, CALL),
    "plain leaf is written, before any instance is used": program(
        "p *= 2; v = a * p", "v", TRAINED, WITHOUT_GRAD, CALL
    ),
    "leaf that is a view is written again under a view of it": program(
        "with torch.no_grad(): a.mul_(2); v = a.t()", "v", LEAF_VIEW, CALL, "q = r", CALL, "backward(plain_loss(q))"
    ),
    "hook of a weight that a reentrant checkpoint is both given and finds": program(
        "v = checkpoint(lambda x: x @ a, a, use_reentrant=True)",
        "v",
        TRAINED,
        "a.register_hook(torch.sign)",
        CALL,
        BACKWARD,
    ),
    "operator is given a written inference instance": program(
        "a.add_(1); v = times_k(a)", "v", FROZEN, INFERRED, IN_INFERENCE, **PARAMETER
    ),
    "plain arguments share a dictionary by way of an instance": program(
        "p.__dict__ = a.__dict__; p.k = 6; v = p * b.k", "v", FROZEN, "b = noise()", "b.__dict__ = a.__dict__", CALL
    ),
    "shared weight of a reentrant checkpoint gains a hook between calls": program(
        "v = checkpoint(lambda x: x * b, a, use_reentrant=True) + b",
        "v",
        TRAINED,
        CALL,
        "b.register_hook(torch.sign)",
        CALL,
        BACKWARD,
        **PARAMETER,
    ),
    "argument of a checkpoint is written afterwards": program(
        f"v = {SINE}; with torch.no_grad(): a.add_(1)", "v", TRAINED, CALL, BACKWARD
    ),
    "view from no_grad beside a new leaf in its memory": program(
        "with torch.no_grad(): v = a[:]; u = a.detach().requires_grad_()", "v", TRAINED, CALL
    ),
    "stale instance is viewed under no_grad": program(
        "v = b.t()", "v", TRAINED, "with torch.no_grad(): b = a[:]; b.add_(1)", WITHOUT_GRAD
    ),
    "saved data of an input replaced": program(
        "u = b.data; v = a * u; u.data = v.data", "v", TRAINED, "b = noise()", CALL, BACKWARD
    ),
    "inference instance is given ordinary data": program(
        "with torch.inference_mode(): a.data = a.detach() * 2; a.data = p * 2; v = torch.stack(list(a))",
        "p",
        FROZEN,
        INFERRED,
        CALL,
        **PARAMETER,
    ),
    "stale view is used": program(
        "with torch.no_grad(): u = a.view(3, 3); with torch.no_grad(): a.mul_(2); v = u * b", "v", TRAINED, CALL
    ),
}
#: Under fullgraph each of these raises the refusal.
BREAKS = {
    "hook on a returned view": program(
        "u = a * 1; v = p.view(3, 3); v.register_hook(lambda grad: grad * 3)", "v", TRAINED, CALL, BACKWARD
    ),
    "inference tensor is saved": program("with torch.inference_mode(): u = a * 2; v = u * b", "v", TRAINED, CALL),
    "inference tensor enters a checkpoint": program(f"v = {SINE}", "v", FROZEN, INFERRED, CALL),
    "reentrant checkpoint returns a list": program(
        "h, (u,) = checkpoint(lambda x: (x.sin(), [x.cos()]), a, use_reentrant=True); v = h + u",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
    ),
    "reentrant checkpoint reads an attribute of its argument": program(
        "v = checkpoint(lambda x: x * x.k, a, use_reentrant=True)", "v", TRAINED, CALL, BACKWARD
    ),
    "result of a reentrant checkpoint is a view, and is written": program(
        "v = checkpoint(torch.sin, a, use_reentrant=True); v += 1", "v", TRAINED, CALL
    ),
    "body of a checkpoint binds a variable late": program(
        "v = a; for w in (b, p): v = checkpoint(lambda x: (x * w).sin(), v, use_reentrant=False)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
    ),
    "checkpoint draws anew": program(
        "v = checkpoint(lambda x: F.dropout(x, 0.5).sin(), a, use_reentrant=False, preserve_rng_state=False)",
        "v",
        TRAINED,
        "torch.manual_seed(0)",
        CALL,
        BACKWARD,
    ),
    "parameter with an override enters a reentrant checkpoint": program(
        PRODUCT, "v", TRAINED, CALL, BACKWARD, members=(ADDS,), **PARAMETER
    ),
    "rows shifted by assignment": program("a[1:] = a[:-1]", "a", FROZEN, CALL),
    "rows shifted by copying": program("a[1:].copy_(a[:-1])", "a", FROZEN, CALL),
    **{
        f"reentrant checkpoint asks `{question}`": program(
            f"v = checkpoint(lambda x: x * (2 if {question} else 3), a, use_reentrant=True)",
            "v",
            TRAINED,
            CALL,
            BACKWARD,
        )
        for question in ("torch.is_grad_enabled()", "(x * x).requires_grad")
    },
}


@pytest.mark.parametrize("case", ONE_GRAPH.values(), ids=ONE_GRAPH)
def test_one_graph_behaves_as_in_eager(case):
    verdict = judge(case, fullgraph=True)
    assert verdict.outcome is Outcome.UNBROKEN, report(case, verdict)


@pytest.mark.inductor
@pytest.mark.parametrize("name", [name for name in ONE_GRAPH if "checkpoint" in name or "leaf" in name])
def test_inductor_keeps_the_history(name):
    verdict = judge(ONE_GRAPH[name], "inductor", fullgraph=True)
    assert verdict.outcome is Outcome.UNBROKEN, report(ONE_GRAPH[name], verdict)


@pytest.mark.parametrize("case", (MAY_BREAK | BREAKS).values(), ids=MAY_BREAK | BREAKS)
def test_behaves_as_in_eager(case):
    verdict = judge(case)
    assert verdict.outcome in RIGHT, report(case, verdict)


@pytest.mark.parametrize("case", BREAKS.values(), ids=BREAKS)
def test_whole_graph_is_refused(case):
    verdict = judge(case, fullgraph=True)
    is_traced = RELEASE == (2, 12) and case is BREAKS["hook on a returned view"]  # There a hook becomes a function.
    assert verdict.outcome is (Outcome.UNBROKEN if is_traced else Outcome.NEEDS_BREAK), report(case, verdict)


def test_backward_raises_where_a_reentrant_checkpoint_would_lose_its_override():
    loss = "backward(plain_loss(r).as_subclass(Sub))"
    case = program(f"{PRODUCT}.as_subclass(torch.Tensor)", "v", TRAINED, CALL, loss, members=(ADDS,))
    assert judge(case, fullgraph=True).outcome is Outcome.REFUSED


@needs_torch(2, 6, "Dynamo shows which cells have ended")
def test_override_in_a_checkpoint_with_a_plain_result_causes_no_break():
    assert judge(ONE_GRAPH["override fires in both runs of a reentrant checkpoint"]).outcome is Outcome.UNBROKEN


def test_backward_raises_for_a_plain_input_that_a_later_call_has_overwritten():
    steps = (TRAINED, "p = noise()", "q = program(a, b, p)", WITHOUT_GRAD, "backward(plain_loss(q))")
    assert judge(program("p.copy_(b * 1); v = p * b", "v", *steps)).outcome in (*RIGHT, Outcome.REFUSED)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "members", [(), (LOGGING.replace("LOG.append(func.__name__)", "pass"),)], ids=["default", "own"]
)
def test_override_that_only_passes_calls_on_leaves_a_checkpoint_whole(members, reentrant):
    body = "lambda x: (x @ b).sin() * (1 if isinstance(x, (torch.Tensor, tuple)) else 2)"
    steps = (TRAINED, CALL, "backward(r[0].sum())")
    case = program(f"v = checkpoint({body}, a, use_reentrant={reentrant})", "v", *steps, members=members)
    assert judge(case).outcome is Outcome.UNBROKEN


def test_backward_raises_for_an_argument_of_a_checkpoint_that_a_later_call_has_written():
    steps = (TRAINED, "b, p = b.detach().clone(), noise()", "q = program(a, b, p)", CALL, "backward(plain_loss(q + r))")
    case = program("b.mul_(a); v = checkpoint(torch.mul, p, b, use_reentrant=True)", "v", *steps, **PARAMETER)
    assert judge(case).outcome in (*RIGHT, Outcome.REFUSED)


@pytest.mark.parametrize("trained", [False, True])
def test_backward_notices_new_data_of_a_plain_input_that_it_has_not_kept(trained):
    steps = (TRAINED, f"p.requires_grad_({trained})", CALL, "p.data.add_(100)", BACKWARD)
    assert judge(program("v = torch.maximum(a, p)", "v", *steps, **PARAMETER)).outcome in (*RIGHT, Outcome.REFUSED)
