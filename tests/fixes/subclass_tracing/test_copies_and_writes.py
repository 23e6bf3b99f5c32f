"""Copies stay apart from their originals, and a weight may be written around the passes, as in eager."""

import re

import pytest
import torch
from subclass_zoo import Reversed
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, assert_same


class Weight(nn.Parameter):
    pass


def eager(program):
    return program


def filled(tensor):
    copy = torch.zeros(tensor.shape)
    copy[:] = tensor
    return copy


def copies(queue, order, codes):
    """Each gives the values of an input in new memory."""
    floats = [queue.clone().detach(), queue * 1, torch.zeros_like(queue) + queue, torch.ones_like(queue) * queue]
    return [*floats, torch.empty_like(queue).copy_(queue), filled(queue), codes.clone()], order.clone()


@pytest.mark.parametrize("are_instances", [False, True])
def test_copy_outlasts_a_write_to_its_original(are_instances):
    def program(w, *others):
        factors, order = copies(*others)
        return sum(w * factor for factor in factors)[order].sum()

    def gradient(compile):
        w = Weight(torch.ones(3))
        others = [torch.arange(3.0), torch.tensor([0, 2]), torch.tensor([1, 2, 3], dtype=torch.uint8)]
        others = [Weight(each, requires_grad=False) if are_instances else each for each in others]
        loss = compile(program)(w, *others)
        for each in others:
            each.fill_(1)
        loss.backward()
        return w.grad

    assert_same(gradient(Compiler("inductor")), gradient(eager))


def saving(make):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w, queue):
            ctx.save_for_backward(make(queue))
            return w * queue.float()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].float(), None

    return Scale.apply


def added_in_place(queue):
    total = torch.ones_like(queue)
    total.add_(queue)
    return total


USES_OF_A_BUFFER = {
    "product": (lambda w, queue: w * (queue * 3), torch.float),
    "product of a copy": (lambda w, queue: w * (queue.clone() * 3), torch.float),
    "copy of a row": (lambda w, queue: w * queue.view(3, 1).t().clone(), torch.float),
    "copy in 8 bits": (lambda w, queue: w * queue.clone().float(), torch.float8_e4m3fn),
    "copy in a function": (saving(torch.clone), torch.float),
    "copy in 8 bits in a function": (saving(torch.clone), torch.float8_e4m3fn),
    "product in a function": (saving(lambda queue: queue * 3), torch.float),
    "write in a function": (saving(added_in_place), torch.float),
}


@pytest.mark.parametrize("name", USES_OF_A_BUFFER)
def test_what_eager_saves_outlasts_a_change_of_the_buffer_behind_it(same_as_eager, name):
    use, dtype = USES_OF_A_BUFFER[name]

    def case(compile):
        w, queue = Weight(torch.ones(3)), torch.arange(3.0).to(dtype)
        loss = compile(lambda w, queue: use(w, queue).sum())(w, queue)
        queue.data.copy_(torch.full((3,), 8.0))
        loss.backward()
        return w.grad

    if RELEASE < (2, 6) and "function" in name and dtype is torch.float:  # It seems to save the buffer there too.
        with pytest.raises(RuntimeError, match="changed between the forward and the backward pass"):
            case(Compiler("inductor"))
    else:
        same_as_eager(case, backend="inductor")


class KeepOperand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w.clone())
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_copy_that_only_the_backward_needs_is_made_in_the_forward_pass(same_as_eager, backend):
    def case(compile):
        x, w = torch.ones(3, requires_grad=True), Weight(torch.ones(3), requires_grad=False)
        result = compile(lambda x, w: KeepOperand.apply(x, w))(x, w)
        w.data.mul_(0.5)
        result.sum().backward()
        return x.grad

    same_as_eager(case, backend=backend)


@pytest.mark.inductor
@pytest.mark.parametrize("has_function", [False, True])
@pytest.mark.parametrize(
    "form", [lambda t: Weight(t[:, :4].clone(), False), lambda t: t[:, :4].clone(), lambda t: t[:, 1::2]]
)
def test_targets_may_change_although_inductor_rewrites_their_softmax(same_as_eager, form, has_function):
    def program(w, targets):
        return ((Clip.apply(w) if has_function else w).log_softmax(1) * (targets / 2).softmax(1)).sum()

    def case(compile):
        w, targets = Weight(torch.randn(4, 4)), form(torch.randn(4, 8))
        loss = compile(program)(w, targets)
        targets.data.normal_()
        loss.backward()
        return w.grad

    same_as_eager(case, backend="inductor")


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.abs() < 1)
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def test_function_in_a_checkpoint_may_save_an_instance_that_it_makes(same_as_eager):
    def program(x, w):
        return checkpoint(lambda x: Clip.apply(x * w).sin(), x, use_reentrant=False)

    def case(compile):
        w = Weight(torch.randn(9))
        compile(program)(torch.randn(9).as_subclass(Tagged), w).sum().backward()
        return w.grad

    same_as_eager(case)


def test_batch_norm_may_run_twice_before_one_backward(same_as_eager):
    def case(compile):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model[0].weight = Weight(model[0].weight.data)
        compiled = compile(model)
        (compiled(torch.randn(4, 3)) * compiled(torch.randn(4, 3))).sum().backward()
        return model[0].weight.grad, model[1].weight.grad, model[1].running_mean

    same_as_eager(case)


def test_result_between_two_checkpoints_may_be_overwritten_through_data(same_as_eager):
    def program(w):
        hidden = checkpoint(torch.exp, w, use_reentrant=False)
        with torch.no_grad():
            return hidden, checkpoint(lambda x: x @ w, hidden, use_reentrant=False)

    def case(compile):
        w = Weight(torch.randn(3, 3))
        hidden, _ = compile(program)(w)
        hidden.data.zero_()
        hidden.sum().backward()
        return w.grad

    same_as_eager(case)


def test_data_keeps_the_history_of_a_write_beside_its_own_data(same_result):
    def program(w, factor):
        data = w.data
        data.mul_(factor)
        return data, data.data

    same_result(program, lambda: Weight(torch.ones(2)), lambda: torch.randn(2, requires_grad=True), graphs=None)


def test_write_to_a_list_counts_before_the_instance_appears(same_as_eager):
    def program(alias, w):
        torch._foreach_mul_([alias], 2)
        return [w]

    def case(compile):
        w = Weight(torch.ones(2), requires_grad=False)
        return compile(program)(w.detach(), w), w._version > 0

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_written_input_that_is_returned_takes_no_other_results_place(same_as_eager, backend):
    def program(w, hidden, count):
        hidden.mul_(w)
        return w.cos(), count.add_(1), hidden

    def case(compile):
        w = Weight(torch.randn(3))
        results = compile(program)(w, w + 1, torch.zeros(3))
        sum(results).sum().backward()
        return results, w.grad

    same_as_eager(case, backend=backend)


class Remember(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bank):
        ctx.bank = bank
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.bank[:2] = 7
        return grad, None


def test_tensor_that_both_passes_write_to_is_right_or_refused(same_as_eager):
    def program(w, bank):
        result = Remember.apply(w * 1, bank)
        bank[:1] = 1
        return result

    def case(compile):
        bank = torch.zeros(3)
        compile(program)(Weight(torch.ones(3)), bank).sum().backward()
        return bank

    same_as_eager(case, graphs=None)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        case(Compiler())


@pytest.mark.skipif(RELEASE != (2, 6), reason="earlier releases reuse no saved memory, and later ones raise")
def test_retained_graph_gets_no_cached_pass_that_overwrites_what_is_saved(same_as_eager):
    def program(x, w):
        return (x @ w).sin()

    def case(compile):
        x, w = torch.randn(3, 4, requires_grad=True), Weight(torch.randn(4, 4))
        compile(program)(x, w).sum().backward()
        torch._dynamo.reset()
        result = compile(program)(x, w)
        result[0].sum().backward(retain_graph=True)
        result[1].sum().backward()
        return w.grad

    same_as_eager(case, graphs=2, backend="inductor")


def scaled(x, w):
    return (x * (w.scales * 2)).sum() + w.sum()


def gradient_after_new_scales(compile, cls):
    x, w = torch.ones(3, requires_grad=True), cls(torch.ones(3))
    w.scales = torch.arange(3.0)
    loss = compile(scaled)(x, w)
    w.scales.data.mul_(5)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_value_from_an_attribute_is_not_computed_again(backend):
    assert_same(gradient_after_new_scales(Compiler(backend), Weight), gradient_after_new_scales(eager, Weight))


def test_what_must_be_saved_shows_in_the_code_that_keys_the_disk_cache():
    compile = Compiler()
    gradient_after_new_scales(compile, Weight)
    assert re.search(r"saved_\w+ = \w+ \* 2", compile.graphs[0].code)


def test_code_after_weight_clipping_is_compiled():
    def program(x, w):
        w.data.clamp_(-0.5, 0.5)
        return (x * w).sin().sum()

    def run(compile):
        x, w = torch.ones(3, requires_grad=True), Weight(torch.tensor([-2.0, 0.2, 3.0]))
        compile(program)(x, w).backward()
        return w, w.grad, x.grad

    compile = Compiler(fullgraph=False)
    assert_same(run(compile), run(eager))
    assert "sin" in compile.graphs[-1].code


def test_checkpoint_after_a_write_raises_once_a_later_call_has_written_again():
    def program(x, w):
        w.data.mul_(0.5)
        return checkpoint(lambda x: (x * w).sin(), x, use_reentrant=False).sum()

    compiled, x, w = Compiler()(program), torch.ones(3), Weight(torch.ones(3))
    compiled(x, w).backward()
    assert_same(w.grad, torch.full((3,), 0.5).cos())
    first, _ = compiled(x, w), compiled(x, w)
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: a Weight was modified"):
        first.backward()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("is_written_first", [False, True])
def test_trained_leaf_with_dispatch_may_be_written_under_no_grad(same_as_eager, is_written_first):
    def program(x, w):
        early = x + w
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        return (x * w).sin() if is_written_first else early

    def case(compile):
        x, w = torch.ones(3, requires_grad=True), torch.tensor([-2.0, 0.2, 3.0]).as_subclass(Tagged).requires_grad_()
        compiled = compile(program)
        for _ in range(2):
            compiled(x, w).sum().backward()
        return w, w.grad, x.grad

    same_as_eager(case)


def test_equal_results_have_memory_of_their_own():
    first, second = Compiler()(lambda w: (w * w, w * w))(Weight(torch.ones(3)))
    assert first.data_ptr() != second.data_ptr()


def test_detached_result_is_an_object_of_its_own():
    def program(x, w):
        hidden = x + 1
        return hidden, hidden.detach(), w + 1

    hidden, detached, _ = Compiler("inductor")(program)(torch.ones(3), Weight(torch.ones(3), False))
    assert hidden is not detached
    assert hidden.data_ptr() == detached.data_ptr()


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_view_of_a_written_leaf_passes_its_gradient(same_as_eager):
    def program(w):
        with torch.no_grad():
            w.relu_()
        return w.as_subclass(torch.Tensor), w * w

    def case(compile):
        w = torch.randn(3).as_subclass(Tagged).requires_grad_()
        sum(result.sum() for result in compile(program)(w)).backward()
        return w.grad

    same_as_eager(case, graphs=None)


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
def test_checkpoint_recomputes_in_code_that_the_compiler_cannot_take(same_as_eager):
    def program(x, w):
        result = checkpoint(lambda x: (x * w).sin(), x, use_reentrant=False)
        torch._foreach_mul_([result, result], 2)
        return result.sum()

    def case(compile):
        w = Weight(torch.randn(3))
        loss = compile(program)(torch.ones(3), w)
        w.data.mul_(2)
        loss.backward()
        return w.grad

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_result_of_a_view_without_history_requires_grad(same_result, mode):
    def program(w):
        doubled = w * 2
        with mode():
            view = doubled[:]
        return view + 1

    same_result(program, lambda: Weight(torch.ones(3)), graphs=None)


def test_backward_may_run_under_a_dispatch_mode(same_as_eager):
    def case(compile):
        x, w = torch.randn(4, 4, requires_grad=True), Weight(torch.randn(4, 4))
        loss = compile(lambda x, w: (x @ w).sin().sum())(x, w)
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return x.grad, w.grad, counter.get_total_flops()

    same_as_eager(case)


def test_hooks_before_and_after_a_write_each_see_their_gradient(same_as_eager):
    def program(w):
        y = w * 2
        y.register_hook(lambda gradient: gradient + 0.5)
        y.mul_(3)
        y.register_hook(lambda gradient: gradient.clamp(max=0.5))
        return (y * 2).sum()

    def case(compile):
        compile(program)(w := Weight(torch.ones(2))).backward()
        return w.grad

    same_as_eager(case, graphs=None)


@pytest.mark.inductor
def test_result_that_copies_new_data_has_memory_of_its_own(same_as_eager):
    def program(w, x):
        w.data = x * 2
        return w + 0

    def case(compile):
        snapshot = compile(program)(w := Weight(torch.zeros(4), False), torch.ones(4))
        w.data.add_(100)
        return snapshot, w

    same_as_eager(case, backend="inductor")


class Converting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        return (x * w).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3, None


def test_function_may_end_in_a_conversion_that_changes_nothing(same_as_eager):
    def case(compile):
        x = torch.ones(2, requires_grad=True)
        compile(lambda x, w: Converting.apply(x, w).sin())(x, Weight(torch.ones(2), False)).sum().backward()
        return x.grad

    same_as_eager(case)


def test_function_that_gives_back_a_written_weight_shares_its_memory(same_as_eager):
    def program(w):
        with torch.no_grad():
            w.mul_(2)
        return Reversed.apply(w)

    def case(compile):
        result = compile(program)(w := Weight(torch.ones(2)))
        w.data.add_(1)
        return result

    same_as_eager(case, graphs=None)
