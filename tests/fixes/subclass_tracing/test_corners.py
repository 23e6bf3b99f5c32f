"""Corners of autograd and aliasing that the random programs have found, in their own words."""

import pytest
from random_programs.judge import Outcome, judge, run_compiled, run_eagerly
from random_programs.scripts import report
from random_programs.writing import (
    BACKWARD,
    CALL,
    FROZEN,
    HOOKED_CALL,
    IN_INFERENCE,
    INFERRED,
    KEEPING,
    LOGGING,
    PARAMETER,
    RIGHT,
    TRAINED,
    UNWRAPPING,
    WRAPPED,
    over_wrappers,
    program,
)

from harness import needs_torch

AS_IN_EAGER = {
    "data assigned to a plain leaf that reaches no result": program(
        "v = a * 2; p.data = p.data * 2 + 1", "v", TRAINED, CALL, BACKWARD
    ),
    "plain leaf that reaches no result reshaped in place": program(
        "v = a * 2; with torch.no_grad(): p.t_()", "v", TRAINED, CALL, BACKWARD
    ),
    "attribute read through a keyword and a tuple": program(
        "u = torch.broadcast_tensors(torch.relu_(input=p), p)[0]; v = a * getattr(u, 'k', 3)",
        "v",
        FROZEN,
        "p.k = 7",
        CALL,
    ),
    "wrapper that only feeds a detached result is written": over_wrappers(
        "u = p.sin(); v = u + F.linear(u, b).mean().detach()", "v", WRAPPED, CALL, "b.inner.mul_(3)", BACKWARD
    ),
    "input of a Function that an override keeps in its result": program(
        "v = 2 - a; u = Unpack.apply(v)", "v", TRAINED, CALL, BACKWARD, members=(KEEPING,)
    ),
    "view made in inference mode beside an inference tensor": program(
        "u = a * 2; with torch.inference_mode(): v = b.as_subclass(torch.Tensor)",
        "v, u",
        TRAINED,
        "with torch.inference_mode(): a = new(Sub, noise(), False, 2)",
        CALL,
        BACKWARD,
    ),
    "saved wrapper in a graph whose results are all unused": over_wrappers(
        "u = a.sin(); v = F.linear(p, a)",
        "1",
        WRAPPED.replace(".requires_grad_()", ""),
        CALL,
        members=("def effect(self):\n    Sub.count += 1", "is_closed = True"),
    ),
    "plain tensor that comes to share an instance's dictionary": program(
        "p.k = getattr(a, 'level', 2); a.k = 6; LOG.append('__bool__' in vars(Sub)); v = 1",
        "v",
        FROZEN,
        CALL,
        "p.__dict__ = a.__dict__",
        CALL,
        base="torch.nn.Parameter",
    ),
    "view from no_grad of a plain result": program(
        "u = (a * 2).as_subclass(torch.Tensor); with torch.no_grad(): v = u.t()", "u, v", TRAINED, CALL, BACKWARD
    ),
    "view from no_grad of a plain result that is not returned": program(
        "u = (a * 2).as_subclass(torch.Tensor); with torch.no_grad(): v = u.t()", "v, b * 2", TRAINED, CALL, BACKWARD
    ),
    "is_leaf after data is assigned": program(
        "a.data = a.detach() * 2; v = a * (2 if a.is_leaf else 3)", "v", TRAINED, CALL, BACKWARD
    ),
    "attribute read through a call that returns a plain input": program(
        "u = p.float(); v = a * getattr(u, 'k', 3)", "v", FROZEN, CALL, "p.k = 7", CALL
    ),
    "attribute set through a call that returns a plain input": program(
        "torch.as_tensor(p).k = 5; v = a * p.k", "v", FROZEN, "p.k = 7", CALL
    ),
    "attribute of a plain result that a call returns again": program(
        "u = (a * 2).as_subclass(torch.Tensor); u.k = 5; v = u.contiguous()", "v", FROZEN, CALL
    ),
    "version of a plain input that is written before the first instance": program(
        "p.copy_(p * 1); n = p._version; v = b + n", "v", FROZEN, CALL
    ),
    "plain tensor given data that the graph has written": program(
        "with torch.no_grad(): a.data.copy_(a); p.data = a.data; v = 1",
        "v",
        TRAINED,
        f"with torch._C.DisableTorchFunctionSubclass(): {CALL}",
    ),
    "instance that a Function saves under hooks": program(
        "v = Product.apply(a, b)", "v", TRAINED, HOOKED_CALL, BACKWARD, CALL, BACKWARD, base="torch.nn.Parameter"
    ),
    "instance that a Function saves within a checkpoint": program(
        "v = checkpoint(Product.apply, a, b, use_reentrant=False)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
        base="torch.nn.Parameter",
    ),
    "hook on a view that is then written": program(
        "v = a * a; v.register_hook(lambda grad: grad * 2); v *= 2", "v", TRAINED, CALL, BACKWARD
    ),
    "data written between the passes, under hooks that copy": program(
        "v = a.clamp(-1, 1)",
        "v",
        TRAINED,
        f"with saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x): {CALL}",
        "a.data.mul_(9)",
        BACKWARD,
    ),
    "data written between the passes of an eager checkpoint": program(
        "v = a.clamp(-1, 1)",
        "v",
        TRAINED,
        "r = checkpoint(lambda: program(a, b, p), use_reentrant=False)",
        "a.data.mul_(9)",
        BACKWARD,
    ),
    "data written between the passes": program("v = a * (a * a)", "v", TRAINED, CALL, "a.data.mul_(2)", BACKWARD),
    "write after only data was saved": program(
        "v = a.data * a", "v", TRAINED, CALL, "with torch.no_grad(): a.add_(1)", BACKWARD
    ),
    "hook on an input that reaches no result": program(
        "u = a * a; v = b.sin()", "v", TRAINED, "a.register_hook(note_gradient)", CALL, BACKWARD
    ),
    "hook on a leaf that is saved under hooks": program(
        "v = p * a", "v", TRAINED, "p.register_hook(lambda grad: grad * 2)", HOOKED_CALL, BACKWARD
    ),
    "hooks on a plain leaf and on an instance that are saved under hooks": program(
        "p.register_hook(lambda grad: grad * 2); a.register_hook(lambda grad: grad * 3); v = p * a",
        "v",
        TRAINED,
        HOOKED_CALL,
        BACKWARD,
        members=(LOGGING.replace("LOG.append(func.__name__)", "pass"),),
        base="torch.nn.Parameter",
    ),
    "hook on an instance after its use": program(
        "u = a * 2; v = u.sin(); u.register_hook(lambda grad: grad * 3)", "v", TRAINED, CALL, BACKWARD
    ),
    "hook through a call that returns the object": program(
        "u = p * a.detach().as_subclass(torch.Tensor); v = u.sin(); u.float().register_hook(lambda grad: grad * 3)",
        "v + u",
        TRAINED,
        CALL,
        BACKWARD,
    ),
    "gradient of an activation after a break": program(
        "u = p * a; v = u.sin(); torch._dynamo.graph_break(); g = torch.autograd.grad((u + v).sum(), u)[0]",
        "g",
        TRAINED,
        CALL,
        base="torch.nn.Parameter",
    ),
    "hook on an input that is used under no_grad": program(
        "v = a * 2; with torch.no_grad(): u = p * 3", "v * u", TRAINED, "p.register_hook(note_gradient)", CALL, BACKWARD
    ),
    "result of a view that was taken under no_grad": program(
        "with torch.no_grad(): u = b.view(3, 3); v = u * a.k", "v", TRAINED, CALL, base="torch.nn.Parameter"
    ),
    "inference tensor after a call in inference mode": program(
        "v = a + a.is_inference()",
        "v",
        FROZEN,
        IN_INFERENCE,
        "with torch.inference_mode(): a = new(Sub, noise(), False, 2)",
        f"with torch.no_grad(): {CALL}",
    ),
    "reentrant checkpoint without a trained argument": program(
        "v = checkpoint(lambda x: x * a, p.detach(), use_reentrant=True)",
        "v * p",
        TRAINED,
        CALL,
        BACKWARD,
        base="torch.nn.Parameter",
    ),
    "old data of a plain tensor kept in a container": program(
        "u = a * 2; a.notes.append(p.data); p.data = u.as_subclass(torch.Tensor)", "u", FROZEN, CALL
    ),
    "wrapper made in inference mode": over_wrappers("with torch.inference_mode(): v = b.clone()", "v", WRAPPED, CALL),
    "hook after use beside a wrapper": over_wrappers(
        "u = a * p; v = u.sin(); u.register_hook(lambda grad: grad * 3)", "v + u", WRAPPED, CALL, BACKWARD
    ),
    "plain data assigned after use": program("v = p.data * p; p.data = a.data", "v", TRAINED, CALL, BACKWARD),
    "data read after it is assigned": program("a.data += 1; v = a.data", "v", TRAINED, CALL),
    "plain view taken under no_grad": program(
        "u = a + b; with torch.no_grad(): v = p.T", "v, v.as_subclass(Sub)", TRAINED, CALL, BACKWARD
    ),
    "plain data returned twice": program("v = p.data; u = a * v", "v, (v, u)", FROZEN, CALL),
    "view through einsum in inference mode": program("v = torch.einsum('ij->ji', a)", "v", TRAINED, IN_INFERENCE),
    "unused operator that raises": program("v = bounded(a * a + 1)", "p * 2", FROZEN, CALL),
    "operator given an overlapping input": program("a.add_(1); v = times_k(b)", "v", FROZEN, "b.data = a.data", CALL),
    "write to a shallow copy": program("v = copy.copy(a); v.mul_(2)", "p * 2", FROZEN, CALL),
    "item assigned before the instance is met": program(
        "p[0] = 2; v = b + a", "v", FROZEN, "p = a.as_subclass(torch.Tensor).detach()", CALL
    ),
    "write to the view that a function returned": program(
        "v = Product.apply(a, b); v.data.sub_(1)", "p * 2", TRAINED, CALL
    ),
    "guard on a gradient": program(
        "v = p * (2 if a.grad is None else 3)",
        "v",
        TRAINED,
        CALL,
        members=(LOGGING,),
        base="torch.nn.Parameter",
        in_module=True,
    ),
    "checkpoint of a class that lies about its shape": program(
        "v = checkpoint(torch.sin, a, use_reentrant=False)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
        members=("shape = property(lambda self: (9, 1))",),
    ),
    "wrapper cast there and back in inference mode": over_wrappers(
        "v = b.half().float()", "v", WRAPPED, IN_INFERENCE, members=("is_closed = True",)
    ),
    "class attribute of metadata that is set": over_wrappers(
        "Sub.kind.shared = 0.5; v = a.doubled()",
        "v",
        WRAPPED,
        CALL,
        members=("def factor(self):\n    return self.recipe.shared",),
    ),
    "inner tensor that is also an input": over_wrappers(
        "u = b.detach(); torch._dynamo.graph_break(); v = a @ (u + b)", "v", WRAPPED, "b = a.inner", CALL
    ),
    "backward that alone uses a tensor, under dynamic shapes": program(
        "v = Mask.apply(p, a)", "v", TRAINED, CALL, BACKWARD, base="torch.nn.Parameter"
    ).but(dynamic=True),
    "write to a plain tensor that was given an instance's data": program(
        "v = p * a; p.data = a.data; with torch.no_grad(): p.data.mul_(2)", "", FROZEN, CALL
    ),
    "data of an inference tensor is swapped": program(
        "v = -a; a.data, v.data = v.data, a.data",
        "v",
        FROZEN,
        "with torch.inference_mode(): a = new(Sub, noise(), False, 2)",
        CALL,
        members=(UNWRAPPING,),
        base="torch.nn.Parameter",
    ),
    "override that counts calls within a backward": program(
        "v = Product.apply(a, b)",
        "v",
        TRAINED,
        CALL,
        members=(LOGGING.replace("LOG.append(func.__name__)", "if func is torch.sin: cls.count += 1"),),
        base="torch.nn.Parameter",
    ),
    "override that logs a call whose error is caught": program(
        "try: v = bounded(a); except OverflowError: v = a @ p", "v", FROZEN, "a.fill_(1)", CALL, members=(LOGGING,)
    ),
    "hooks on saved tensors, and a write to a view": program(
        "v = a.sin(); v.retain_grad(); v.mul_(a)", "v", TRAINED, HOOKED_CALL, members=(LOGGING,)
    ),
    "hooks on saved tensors, and a graph that is not compiled": program(
        "a.data.mul_(2); v = b * a; b[0] = 2",
        "v",
        TRAINED,
        "b = new(Sub, a.data.t(), False, 2)",
        HOOKED_CALL,
        members=("def __matmul__(self, other):\n    return other",),
        base="torch.nn.Parameter",
    ),
    "attribute set on a plain tensor that shares an instance's dictionary": program(
        "p.k = 6; v = a * a.k", "v", FROZEN, "p.__dict__ = a.__dict__", CALL
    ),
    "hook on a leaf that is only written": program(
        "with torch.no_grad(): a *= 2; v = p * a.k",
        "v",
        TRAINED,
        "a.register_hook(lambda grad: grad * 2)",
        CALL,
        BACKWARD,
        base="torch.nn.Parameter",
    ),
    "data returned as itself and through an operation that returns its operand": program(
        "v = a.data; u = +v", "v, u", FROZEN, CALL, base="torch.nn.Parameter"
    ),
    "question about inference after data is assigned": program(
        "a.data = a.detach() * 2; v = b + a.is_inference()", "v", FROZEN, IN_INFERENCE, base="torch.nn.Parameter"
    ),
    "version of a result that was written before a break": program(
        "u = a + 1; u += 1; torch._dynamo.graph_break(); v = a + u._version", "v", TRAINED, CALL
    ),
    "view that the class Tensor makes of a plain input under no_grad": program(
        "u = a.k; with torch.no_grad(): v = torch.Tensor(p)", "v", TRAINED, CALL, BACKWARD
    ),
    "detached alias that gains a history": program(
        "v = make(Sub, a); v.mul_(p)", "v", FROZEN, "p.requires_grad_()", CALL, BACKWARD, base="torch.nn.Parameter"
    ),
    "idle dropout before the first instance": program(
        "v = F.dropout(p, 0.5, False); u = a * 2", "v", FROZEN, CALL, base="torch.nn.Parameter"
    ),
    "version after a write and new data": program(
        "a.add_(1); a.data = b.detach() * 2; v = p + a._version", "v", FROZEN, CALL, base="torch.nn.Parameter"
    ),
    "version of a plain input before the first instance": program(
        "p.add_(1); v = p._version + a", "v", FROZEN, CALL, CALL, base="torch.nn.Parameter"
    ),
    "wrapper swapped after a graph that was given up": over_wrappers(
        "with torch.no_grad(): b.mul_(2); v = a.doubled()",
        "",
        "a = wrap(noise()); b = a.inner; p = noise()",
        CALL,
        "r = []; torch.utils.swap_tensors(a, wrap(noise()))",
        members=("def factor(self):\n    return self.recipe.options.gain",),
    ).but(dynamic=True),
}
REFUSED = {
    "metadata of a saved wrapper changed after its use": over_wrappers(
        "v = F.linear(p, b); b.recipe.options.gain = 5",
        "v",
        WRAPPED,
        CALL,
        BACKWARD,
        members=("def factor(self):\n    return self.recipe.options.gain",),
    ),
    "data written where only a mask is saved, under hooks": program(
        "v = a.clamp(-1, 1)", "v", TRAINED, HOOKED_CALL, "a.data.mul_(9)", BACKWARD
    ),
    "rows swapped where only a mask is saved": program(
        "v = a.clamp(-1, 1)", "v", TRAINED, CALL, "a.data.copy_(a.data.flip(0))", BACKWARD
    ),
    "inner tensor written under hooks": over_wrappers(
        "v = F.linear(p, b)",
        "v",
        WRAPPED,
        HOOKED_CALL,
        "b.inner.data.mul_(3)",
        BACKWARD,
        members=("def factor(self):\n    return 3.0",),
    ),
    "metadata of a gradient changed between the passes": over_wrappers(
        "v = a @ b",
        "v",
        WRAPPED,
        CALL,
        "a.recipe.gain = 5",
        BACKWARD,
        members=("is_closed = True", "def factor(self):\n    return self.recipe.gain"),
    ),
    "inner tensor written after the graph's write, where a view is saved": over_wrappers(
        "with torch.no_grad(): b.t().mul_(2); v = F.linear(p, b)",
        "v",
        WRAPPED,
        CALL,
        "b.inner.add_(1)",
        BACKWARD,
        members=("is_closed = True",),
    ),
    "data written where only a mask is saved": program(
        "v = a.clamp(-1, 1)", "v", TRAINED, CALL, "a.data.mul_(9)", BACKWARD
    ),
    "class attribute changed between the passes": program(
        "v = Mask.apply(a, a)", "v", TRAINED, CALL, "Sub.count += 1", BACKWARD
    ),
    "inner tensor replaced between the passes": over_wrappers(
        "v = a * p", "v", WRAPPED, CALL, "a.inner = a.inner * 5", BACKWARD
    ),
    "inner tensor written after the graph's own write": over_wrappers(
        "with torch.no_grad(): a.mul_(2); v = a * p", "v", WRAPPED, CALL, "a.inner.add_(1)", BACKWARD
    ),
}
AS_IN_EAGER |= {
    "new instance saved under hooks": program("v = a.as_subclass(Child).sin()", "v", TRAINED, HOOKED_CALL),
    "new instance saved under hooks, after a call without": program("v = b.data * a", "v", TRAINED, CALL, HOOKED_CALL),
    "new instance that a Function saves under hooks": program(
        "v = Square.apply(a.as_subclass(Child))", "v", TRAINED, HOOKED_CALL
    ),
    "plain data written in a graph that ends before the first instance": program(
        "p.data.sub_(1); with torch.no_grad(): LOG.append(a._version); v = a + p._version", "v", FROZEN, CALL
    ),
    "plain data written and saved before the first instance": program(
        "p.data.sub_(1); v = p @ a", "v", TRAINED, "p.requires_grad_(False)", CALL, **PARAMETER
    ),
    "saved memory written through another instance's new data": program(
        "b.data = a; v = a.data * p; b[0] = 2", "v", TRAINED, "b.requires_grad_(False)", CALL
    ),
    "item of plain data assigned before the first instance": program(
        "p.data[0] = 1; a.data, p.data = p.data, a.data", "", TRAINED, CALL
    ),
    "data written behind an override that unwraps": program(
        "v = a * b; b.data.mul_(2)", "v", TRAINED, CALL, BACKWARD, members=(UNWRAPPING,)
    ),
    "result assigned to plain data": program("u = a * 1; v = p + 1; p.data = v.data", "v", FROZEN, CALL),
    "plain data assigned in inference mode": program("v = p + 1; a.w.data = v.data", "", FROZEN, IN_INFERENCE),
    "inference tensor that has other data": program("v = a + p; a.data = p * 2", "v", FROZEN, INFERRED, CALL, CALL),
    "copy of an inference tensor": program("v = copy.copy(a)", "v", FROZEN, INFERRED, CALL),
    "copy in inference mode after one under no_grad": program(
        "v = copy.copy(a)", "v", FROZEN, f"with torch.no_grad(): {CALL}", IN_INFERENCE
    ),
    "hook of a leaf that is only written, beside a checkpoint": program(
        "with torch.no_grad(): a *= 2; v = checkpoint(torch.cos, p, use_reentrant=False)",
        "v",
        TRAINED,
        "a.register_hook(note_gradient)",
        CALL,
        BACKWARD,
        **PARAMETER,
    ),
    "data of a view of a leaf written": program("u = a.k; b.data.sub_(1)", "", TRAINED, "b = a.t()", CALL, **PARAMETER),
    "view written that has a hook only in the second call": program(
        "b.mul_(2); v = b * a",
        "v",
        TRAINED,
        "b = (p * 1).t()",
        CALL,
        "b = (p * 1).t(); b.register_hook(note_gradient)",
        CALL,
        BACKWARD,
        **PARAMETER,
    ),
    "write to a leaf that has new data": program("a.data = p.detach() * 2; a.add_(1)", "", TRAINED, CALL),
    "item of a view of a leaf assigned": program(
        "a.k += 1; b[0] = 2", "", TRAINED, "b = a.as_subclass(Sub)", CALL, **PARAMETER
    ),
    "write to an inference input": program("a.data.sub_(1)", "", FROZEN, INFERRED, CALL),
    "write to a result of inference mode": program(
        "with torch.inference_mode(): v = a * 2; v[0] = 2", "", FROZEN, CALL
    ),
    "write to an instance that a Function has made": program("v = Unpack.apply(a); v.add_(1)", "", TRAINED, CALL),
    "write to such an instance after the call": program("v = Unpack.apply(a)", "v", TRAINED, CALL, "r[0].add_(1)"),
    "history gained after data is assigned": program(
        "a.data = b.detach() * 2; a.copy_(p * 1)", "", FROZEN, "p.requires_grad_()", CALL, "backward(plain_loss([a]))"
    ),
    "input written that retains its gradient": program(
        "v = b.mul_(3) * a", "v", TRAINED, "b = a.clone(); b.retain_grad()", CALL, BACKWARD, **PARAMETER
    ),
    "kernel's error caught before the first instance": program(
        "try:\n    v = bounded(p.abs())\nexcept OverflowError:\n    v = p; u = a * v", "u", FROZEN, CALL
    ),
    "instance with its own shape that a checkpoint captures": program(
        "v = checkpoint(lambda: b.cos(), use_reentrant=False)",
        "v",
        TRAINED,
        CALL,
        BACKWARD,
        members=("@property\ndef shape(self):\n    return (9, 1)",),
        **PARAMETER,
    ),
    "saved plain leaf that a later call writes to": program(
        "a.w = p.detach(); a.w.add_(1); v = p * p",
        "v",
        TRAINED,
        "q = program(a, b, p)",
        CALL,
        "backward(plain_loss(q))",
        **PARAMETER,
    ),
    "detached input saved beside its instance, under hooks": program(
        "v = b * a", "v", TRAINED, "b = a.detach()", HOOKED_CALL, **PARAMETER
    ),
    "subtraction of a mask": program("a.k += 1; v = 1 - (a > 0)", "v", FROZEN, CALL),
    "transposed input saved beside its instance, under hooks": program(
        "v = b * a", "v", TRAINED, "b = a.t()", HOOKED_CALL, in_module=True
    ),
    "second backward through a saved number": program("v = a * 2", "v", TRAINED, CALL, BACKWARD, BACKWARD, **PARAMETER),
    "second backward through a write of a product": program(
        "p.copy_(a * 2)", "p", TRAINED, "p = noise()", CALL, BACKWARD, BACKWARD, **PARAMETER
    ),
    "second backward through the result that has saved nothing": program(
        "u = a * 2; v = a + 1", "u, v", TRAINED, CALL, *["backward(plain_loss(r[1:]))"] * 2
    ),
    "override that is off in forward fires when a checkpoint recomputes": program(
        "v = checkpoint(torch.sin, a, use_reentrant=False)",
        "v",
        TRAINED,
        f"with torch._C.DisableTorchFunctionSubclass(): {CALL}",
        "backward(r[0].sum())",
        members=(LOGGING,),
    ),
    "operator that asks for the class, beside one that writes through data": program(
        "v = by_class([p, a]); add_k_(a.data)", "v", FROZEN, CALL, **PARAMETER
    ),
    "operator that asks for the class, before data is assigned": program(
        "v = by_class([a, p]); a.data = a.data.sign()", "v", FROZEN, CALL, **PARAMETER
    ),
    "operator that asks for the class of a frozen weight, in a trained graph": program(
        "v = by_class([a, p])", "v", FROZEN, "p.requires_grad_()", CALL, **PARAMETER
    ),
    "operator that writes to a shallow copy": program("v = copy.copy(b); add_k_(v)", "1", FROZEN, CALL),
    "operator that raises, and whose result is only written to": program(
        "v = bounded(a); v.add_(1)", "1", FROZEN, "a.data.abs_()", CALL
    ),
    "hook on a value that the loss does not use": program(
        "v = b * a; u = a * a; u.register_hook(lambda grad: grad * 3)", "v", TRAINED, CALL, BACKWARD, **PARAMETER
    ),
    "data assigned from an input that each call writes": program(
        "p.mul_(a); b.data = p; v = F.linear(a, b)",
        "v",
        TRAINED,
        "p = noise()",
        "q = program(a, b, p)",
        CALL,
        "backward(plain_loss(q + r))",
    ),
    "class attribute that is set, and then read by a backward": program(
        "Sub.count += 1; v = Mask.apply(a, b)", "v", TRAINED, CALL, BACKWARD
    ),
    "dictionary of a saved instance replaced under hooks": program(
        "a.__dict__ = {'k': 5}; v = a * b", "v", TRAINED, HOOKED_CALL, **PARAMETER
    ),
    "written argument that comes to share the memory of a module's weight": program(
        "p.sub_(1); v = a * 1",
        "v",
        FROZEN,
        CALL,
        "p = a.as_subclass(torch.Tensor)",
        CALL,
        in_module=True,
    ),
    "hook on a returned view of a plain input": program(
        "u = a.k; v = p.as_subclass(torch.Tensor); v.register_hook(lambda grad: grad * 3)", "v", TRAINED, CALL, BACKWARD
    ),
    "operator that writes to a plain input and reads its attribute": program(
        "v = a.sin(); add_k_(p)", "v", FROZEN, "p.k = 3", CALL
    ),
    "operator that reads an attribute which is set on a plain result": program(
        "v = a.sin(); u = p * 2; u.k = 3; add_k_(u)", "u, v", FROZEN, CALL
    ),
    "plain arguments that come to overlap": program(
        "p.copy_(a * 2); v = b @ a", "v", FROZEN, "b = noise()", CALL, "b = p[:]", CALL, **PARAMETER
    ),
    "product of two dtypes under except": program(
        "u = a.to(torch.int8); try: v = p @ u; except RuntimeError: v = p @ u.float()", "v", FROZEN, CALL
    ),
    "item of a wrong shape under except": program(
        "v = p * 2; try: v[:2] = a; except RuntimeError: v = -v", "v", FROZEN, CALL, **PARAMETER
    ),
    "write to an expanded tensor": program("v = p[0].clone().expand(3, 3); v += a", "v", FROZEN, CALL, **PARAMETER),
    "write of a tensor's own transpose": program("v = a * 2; v += v.T", "v", FROZEN, CALL),
    "view of a gradient that is an instance": program(
        "v = torch.stack([p, a]).sum(0)",
        "v",
        TRAINED,
        CALL,
        "a.register_hook(note_gradient)",
        "backward(plain_loss([Pack.apply(y) for y in r]))",
        **PARAMETER,
    ),
}
#: Where the graph cannot break.
WHOLE = {
    "weight clipped through data in each of two calls": program(
        "a.data.clamp_(-0.5, 0.5); v = a * a", "v", TRAINED, "q = program(a, b, p)", CALL, "backward(plain_loss(q + r))"
    ),
    "weight masked by an augmented assignment to data": program(
        "a.data *= a.w; p.data += 1; v = F.linear(p, a)", "v", TRAINED, CALL, BACKWARD, **PARAMETER
    ),
    "plain data computed from itself": program("v = a * 2; p.data = p.data.clamp(0, 1)", "v", FROZEN, CALL),
    "input returned beside inputs that overlap": program(
        "v = b * a; a.add_(1); u = p.contiguous()", "u", FROZEN, "b.data = a.data", CALL, **PARAMETER
    ),
    "versions after a write to a list of tensors": program(
        "torch._foreach_mul_([p, a], 0.5); v = b + a._version", "v", FROZEN, CALL, CALL, **PARAMETER
    ),
    "version of a plain input": program("LOG.append(p._version); v = a * 1; p.add_(1)", "v", FROZEN, CALL, CALL),
    "inputs that overlap and are trained": program(
        "with torch.no_grad(): a.add_(1); v = a * b", "v", TRAINED, "b = new(Sub, a.data.t(), True, 2)", CALL, BACKWARD
    ),
}


@pytest.mark.parametrize("case", AS_IN_EAGER.values(), ids=AS_IN_EAGER)
def test_behaves_as_in_eager(case):
    verdict = judge(case)
    assert verdict.outcome in RIGHT, report(case, verdict)


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_backward_is_right_or_says_why_not(case):
    verdict = judge(case)
    assert verdict.outcome in (*RIGHT, Outcome.REFUSED), report(case, verdict)


@needs_torch(2, 5, "autograd counts a write to a saved input once more")
@pytest.mark.parametrize("case", WHOLE.values(), ids=WHOLE)
def test_behaves_as_in_eager_under_fullgraph(case):
    verdict = judge(case, fullgraph=True)
    assert verdict.outcome is Outcome.UNBROKEN, report(case, verdict)


def test_whole_graph_notices_data_that_changes_under_a_saved_transpose():
    case = program("a.data.add_(1); v = F.linear(p, a)", "v", TRAINED, CALL, "a.data.sub_(1)", BACKWARD, **PARAMETER)
    after_backward = run_compiled(case, "aot_eager", fullgraph=True)[-1]
    if error := after_backward["error"]:
        assert "dynamo_subclass_fix: " in error.text
    else:
        assert after_backward["p.grad:values"] == run_eagerly(case)[-1]["p.grad:values"]


def test_weight_that_is_clipped_and_then_saved_by_a_function_is_one_graph():
    case = program(
        "with torch.no_grad(): a.clamp_(-1, 1); v = Square.apply(a)", "v", TRAINED, CALL, BACKWARD, **PARAMETER
    )
    assert judge(case).outcome is Outcome.UNBROKEN


def test_item_of_a_plain_leaf_cannot_be_assigned_before_the_first_instance():
    _, after_call = run_compiled(program("p[0] = 2; v = a * a", "v", TRAINED, CALL), "aot_eager")
    assert "RuntimeError" in after_call["error"].classes
    assert after_call["p:values"][0] != [2.0] * 3


def test_fresh_metadata_is_never_shared_whatever_addresses_its_objects_get():
    case = over_wrappers(
        "v = F.linear(a, a)",
        "v",
        WRAPPED,
        CALL,
        "r[0].recipe.gain = 7.0",
        CALL,
        members=("is_closed, kind = True, Record", "def next_recipe(self):\n    return self.kind(self.recipe.gain)"),
    )
    assert [judge(case).outcome for _ in range(20)] == [Outcome.UNBROKEN] * 20
