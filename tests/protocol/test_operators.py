import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from wrapper_classes import Doubled, Int8, doubled, int8

from dynamo_subclass_fix import TraceableTensor
from dynamo_subclass_fix.protocol.fallback import PassingView

aten = torch.ops.aten
X = torch.linspace(-1, 1, 24).view(2, 3, 4)
READS = {
    "arithmetic": lambda w: 1 - w * w / 3,
    "linear": lambda w: F.linear(X, w, X[0, :, 0]),
    "matmul": lambda w: X.mT @ w,
    "einsum": lambda w: torch.einsum("bij,kj->bik", X, w),
    "embedding": lambda w: F.embedding(torch.tensor([2, 0]), w),
    "normalize": lambda w: F.normalize(w),
    "stack": lambda w: torch.stack([w, X[0]]),
    "index": lambda w: w[torch.tensor([1])],
    "max": lambda w: w.max(dim=1).values,
    "into_plain": lambda w: X[0].clone().add_(w),
    "out_is_plain": lambda w: torch.mul(w, 2, out=torch.empty(3, 4)),
    "integer": lambda w: w.to(torch.int32),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "item": lambda w: torch.tensor(w.sum().item()),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_operator_without_a_rule_computes_on_dense(read, mode):
    weight = int8()
    with mode():
        result = read(weight)
    assert type(result) is torch.Tensor
    assert_close(result, read(weight.dense()))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "view", [lambda w: w.T, lambda w: w[0], lambda w: w.reshape(-1), lambda w: w.chunk(2), list, aten.t.default]
)
def test_a_view_without_a_rule_raises(view, mode):
    weight = int8()
    with mode(), pytest.raises(NotImplementedError, match="Int8 has no rule for the view aten"):
        view(weight)


WRITES = {
    "add_": lambda w: w.add_(1),
    "setitem": lambda w: w.__setitem__((0, slice(1, 3)), 7.0),
    "mask": lambda w: w.__setitem__(X[0] < -0.5, 7.0),
    "out": lambda w: torch.add(X[0], 1, out=w),
    "copy_": lambda w: w.copy_(X[0]),
    "data": lambda w: w.data.mul_(3),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "init": lambda w: torch.nn.init.eye_(w),
    "diagonal": lambda w: w.fill_diagonal_(7),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_without_a_rule_raises_and_changes_nothing(write):
    weight = int8()
    before = weight.dense()
    with pytest.raises(NotImplementedError, match=r"Int8 has no rule for aten.*writes in place"):
        write(weight)
    assert torch.equal(weight.dense(), before)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_assign_receives_every_write(write):
    weight = doubled()
    alias, expected = weight.detach(), weight.dense()
    write(weight)
    write(expected)
    assert_close(alias.dense(), expected)


def test_running_statistics_count_as_written():
    mean, variance = doubled(4), torch.ones(4)
    expected = mean.dense()
    F.batch_norm(X[0], mean, variance.clone(), training=True)
    F.batch_norm(X[0], expected, variance.clone(), training=True)
    assert_close(mean.dense(), expected)
    frozen = Int8(torch.ones(4, dtype=torch.int8), torch.tensor(2.0))
    assert_close(F.batch_norm(X[0], frozen, variance), F.batch_norm(X[0], frozen.dense(), variance))
    with pytest.raises(NotImplementedError, match="writes in place"):
        F.batch_norm(X[0], frozen, variance, training=True)


def test_changing_the_geometry_in_place_raises():
    with pytest.raises(NotImplementedError, match="shape or strides"):
        doubled().t_()
    with pytest.raises(NotImplementedError, match="no rule for the view"):
        torch.empty(0).set_(doubled())


def test_an_assign_that_rebinds_is_refused():
    class Rebinding(Doubled):
        def assign(self, values):
            self.halves = values / 2

    with pytest.raises(RuntimeError, match="rebinds `halves`"):
        Rebinding(torch.ones(2)).add_(1)


def test_setting_data_replaces_the_fields():
    weight, other = torch.nn.Parameter(int8()), int8(2, 5, gain=2)
    weight.data = other
    assert torch.equal(weight, other.dense())
    with pytest.raises(TypeError, match="cannot be set to a Tensor"):
        weight.data = torch.zeros(2, 5)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_apply_to_inner_keeps_the_wrapper_and_views_alias(mode):
    weight = doubled().replace(label="kept")
    expected = weight.dense()
    with mode():
        views = [weight.t(), weight[1:], *weight.split(2), weight.view(3, 4), weight.detach()]
        views[1].zero_()
    expected[1:].zero_()
    for view, want in zip(views, [expected.t(), expected[1:], *expected.split(2), expected, expected]):
        assert (type(view), view.label) == (Doubled, "kept")
        assert_close(view.dense(), want)


def test_apply_to_inner_on_chosen_fields():
    class Scalable(Int8):
        pass

    Scalable.apply_to_inner(aten.neg, aten.neg_, fields=["scale"])
    weight = Scalable(int8().codes, torch.rand(3, 1))
    expected, negated = -weight.dense(), -weight
    assert weight.neg_() is weight
    assert_close([weight.dense(), negated.dense()], [expected, expected])
    assert negated.codes.data_ptr() != weight.codes.data_ptr()


def test_apply_to_inner_notices_a_view_of_the_wrong_shape():
    class Repeated(TraceableTensor):
        pattern: torch.Tensor

        def dense(self):
            return self.pattern.repeat(2)

    Repeated.apply_to_inner(aten.slice)
    with pytest.raises(RuntimeError, match=r"gives shape \(4,\) where \(2,\) is due"):
        Repeated(torch.ones(4))[:2]


@pytest.mark.parametrize(
    ("target", "call"),
    [
        (F.linear, lambda w: F.linear(X, w)),
        (aten.linear.default, lambda w: F.linear(X, w)),
        (aten.matmul, lambda w: X.mT @ w),
        (aten.sin, torch.sin),
        (aten.mm.default, lambda w: X[0].T @ w),
        (F.normalize, F.normalize),
        (torch.Tensor.cos, lambda w: w.cos()),
    ],
)
def test_rules_are_inherited_and_may_decline(target, call):
    class Parent(Int8):
        pass

    class Child(Parent):
        pass

    def make(cls):
        return cls(torch.ones(3, 4), torch.ones(3, 1))

    fallback = call(make(Child))
    Parent.implements(target)(lambda *args, **kwargs: torch.tensor(1.0))
    assert (call(make(Parent)), call(make(Child))) == (1, 1)
    Child.implements(target)(lambda *args, **kwargs: torch.tensor(2.0))
    assert (call(make(Parent)), call(make(Child))) == (1, 2)
    Child.implements(target)(lambda *args, **kwargs: NotImplemented)
    assert call(make(Child)) == 1
    assert torch.equal(call(make(Int8)), fallback)


def test_mixes_with_other_subclasses():
    class Plain(torch.Tensor):
        pass

    weight = int8()
    for result in (X.as_subclass(Plain) + weight, weight + X.as_subclass(Plain)):
        assert type(result) is Plain
        assert_close(result.as_subclass(torch.Tensor), X + weight.dense())
    assert_close(F.linear(TwoTensor(X, -X), weight).b, F.linear(-X, weight.dense()))
    assert_close(doubled().zero_() + weight, weight.dense())


def test_nesting():
    inner = doubled()
    outer = Doubled(inner)
    assert_close(F.linear(X, outer), F.linear(X, inner.halves * 4))
    assert type(outer.t().halves) is Doubled
    outer.fill_(8)
    assert torch.equal(inner.halves, torch.full((3, 4), 2.0))
    with pytest.raises(NotImplementedError, match="Int8 has no rule for the view"):
        Doubled(int8()).t()


def test_backward_saves_the_wrapper_and_not_its_dense_values():
    weight, saved = int8(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        F.linear(X[0].clone().requires_grad_(), weight)
    assert [type(tensor) for tensor in saved if tensor.shape == (4, 3)] == [PassingView]


def test_a_class_with_two_bases_takes_dense_from_the_one_that_overrides_it():
    class Inheriting(Doubled):
        pass

    class Overriding(Doubled):
        def dense(self):
            return super().dense() + 1

    class Both(Inheriting, Overriding):
        pass

    weight = Both(torch.ones(1)).requires_grad_()
    assert ((weight + 0).item(), weight.dense().item(), weight.dense().requires_grad) == (3, 3, True)


def test_sharing_memory_shares_the_inner_tensors():
    weight = Doubled(int8())
    assert not weight.is_shared()
    assert weight.share_memory_() is weight
    assert [tensor.is_shared() for tensor in (weight, weight.halves.codes, weight.halves.scale)] == [True] * 3


@pytest.mark.parametrize("use", [torch.from_dlpack, lambda w: w.apply_(abs)])
def test_use_of_the_wrappers_own_memory_raises(use):
    with pytest.raises(TypeError, match="A Doubled has no memory of its own"):
        use(doubled())


def test_tolist_is_not_rounded_by_autocast():
    class Squared(TraceableTensor):
        root: torch.Tensor

        def dense(self):
            return self.root @ self.root

    weight = Squared(torch.tensor([[1.001]]))
    with torch.autocast("cpu"):
        assert weight.tolist() == weight.dense().tolist()
