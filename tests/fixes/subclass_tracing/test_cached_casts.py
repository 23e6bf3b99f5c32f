"""Weights that change within one autocast block, where eager goes on using its first cast of them."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dynamo_subclass_fix.torch_api.modes import OwnThreadsMode
from dynamo_subclass_fix.tracing.boundary import cached_casts

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_subclass_fix. a weight has changed")


class Weight(nn.Parameter):
    pass


class Overriding(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def counted(w):
    with torch.no_grad():
        w.add_(1)


def through_data(w):
    w.data.add_(1)


def by_assignment(w):
    w.data = w.data + 1


def negated(w):
    w.data.neg_()


WRITES = [counted, through_data, by_assignment, negated]


def product(x, w):
    return x @ w


def two_products(x, other, w):
    return x @ other + x @ w


def whole_numbers(*size):
    """Their products are exact in the lower precision, in whatever order they are summed."""
    return torch.randint(-2, 3, size).float()


def blocks(first, second, write, cls=Weight, quiet_blocks=0):
    def case(compile):
        x, w, results = whole_numbers(4, 4), cls(whole_numbers(4, 4)), []
        other, compiled = cls(torch.zeros(4, 4)), compile(two_products)
        calls = {"compiled": compiled, "eager": two_products}
        for block in range(quiet_blocks + 3):
            with torch.autocast("cpu"):
                results.append(calls[first](x, other, w))
                if block >= quiet_blocks:
                    write(w)
                results.append(calls[second](x, other, w))
            (results[-1] + results[-2]).sum().backward()
        return [each.detach() for each in results], w.grad

    return case


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("cls", [Weight, Overriding])
@pytest.mark.parametrize("write", WRITES)
def test_second_call_uses_the_first_cast(same_as_eager, write, cls, backend):
    same_as_eager(blocks("compiled", "compiled", write, cls), backend=backend)


@pytest.mark.parametrize("calls", [("compiled", "eager"), ("eager", "compiled")])
def test_cast_is_shared_with_uncompiled_code(same_as_eager, calls):
    same_as_eager(blocks(*calls, counted))


def test_old_values_are_warned_of():
    with pytest.warns(UserWarning, match="goes on using its old values"):
        blocks("compiled", "compiled", counted)(lambda program: torch.compile(program, backend="aot_eager"))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("calls", [("compiled", "compiled"), ("compiled", "eager"), ("eager", "compiled")])
def test_change_may_start_in_a_later_block(same_as_eager, calls, write):
    same_as_eager(blocks(*calls, write, quiet_blocks=1))


def around_a_write(program, **settings):
    def case(compile):
        compiled, x, w = compile(program), whole_numbers(4, 4), Weight(whole_numbers(4, 4))
        with torch.autocast("cpu", **settings):
            first = compiled(x, w)
            counted(w)
            return first.detach(), compiled(x, w).detach()

    return case


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w: x @ w.t(),
        lambda x, w: x @ w.as_subclass(torch.Tensor),
        lambda x, w: x @ w.data,
        lambda x, w: x @ w.bfloat16(),
        lambda x, w: F.linear(x, w),
        lambda x, w: w.mm(x),
        lambda x, w: torch.einsum("ij,jk->ik", x, w),
        lambda x, w: torch.tensordot(x, w, 1),
        lambda x, w: torch.linalg.matmul(x, w),
        lambda x, w: F.layer_norm(x.bfloat16(), (4, 4), w),
    ],
)
def test_only_what_eager_keeps_stays_old(same_as_eager, program):
    same_as_eager(around_a_write(program))


def test_without_the_cache_the_new_values_are_used(same_as_eager):
    same_as_eager(around_a_write(product, cache_enabled=False))


def test_weight_that_is_also_needed_as_it_is_raises(same_as_eager):
    with pytest.raises(RuntimeError, match="is also needed in full precision"):
        same_as_eager(around_a_write(lambda x, w: x @ w + w))


def test_changes_between_blocks_are_seen_and_nothing_is_held(same_as_eager):
    def case(compile):
        compiled, x, w, results = compile(product), whole_numbers(4, 4), Weight(whole_numbers(4, 4)), []
        for write in WRITES:
            with torch.autocast("cpu"):
                results += [compiled(x, w).detach() for _ in range(2)]
            write(w)
        reference = weakref.ref(w)
        del w
        gc.collect()
        return results, reference() is None

    same_as_eager(case)


def test_write_that_changes_no_value_is_no_change(same_as_eager):
    same_as_eager(blocks("compiled", "compiled", torch.no_grad()(lambda w: w.clamp_(-9, 9)), quiet_blocks=1))


def test_cache_that_the_compiled_code_turns_off_is_not_used(same_as_eager):
    def program(x, w):
        with torch.autocast("cpu", cache_enabled=False):
            return x @ w

    same_as_eager(around_a_write(program))


def test_weight_that_the_graph_constrains_is_cast_afterwards(same_as_eager):
    def program(x, w):
        with torch.no_grad():
            w.clamp_(-1, 1)
        return x @ w

    def case(compile):
        compiled, x, w = compile(program), whole_numbers(4, 4), Weight(whole_numbers(4, 4))
        with torch.autocast("cpu"):
            return [each(x, w).detach() for each in (compiled, product, compiled)]

    same_as_eager(case)


def test_data_from_inference_mode(same_as_eager):
    def case(compile):
        compiled, x, w = compile(product), whole_numbers(4, 4), Weight(whole_numbers(4, 4))
        with torch.inference_mode(), torch.autocast("cpu"):
            first = compiled(x, w)
            by_assignment(w)
            return first, compiled(x, w)

    same_as_eager(case, graphs=None)


def test_threads_that_overlap_leave_no_mode_behind(monkeypatch):
    monkeypatch.setattr("torch.utils._python_dispatch._is_in_torch_dispatch_mode", False)
    has_entered, may_leave = threading.Event(), threading.Event()

    def use_a_mode():
        with OwnThreadsMode():
            has_entered.set()
            may_leave.wait()

    thread = threading.Thread(target=use_a_mode)
    with OwnThreadsMode():
        thread.start()
        has_entered.wait()
    may_leave.set()
    thread.join()
    assert not is_in_torch_dispatch_mode()


def test_autocast_that_is_turned_on_without_a_block(same_as_eager):
    def case(compile):
        compiled, x, w = compile(product), whole_numbers(4, 4), Weight(whole_numbers(4, 4))
        torch.set_autocast_enabled("cpu", True)
        try:
            return compiled(x, w).detach(), counted(w), compiled(x, w).detach()
        finally:
            torch.set_autocast_enabled("cpu", False)
            torch.clear_autocast_cache()

    same_as_eager(case)


def test_block_that_another_thread_ends_halfway(same_as_eager, monkeypatch):
    """On older releases the end of any thread's block empties the cache of all."""
    find = cached_casts._eagers_casts
    monkeypatch.setattr(cached_casts, "_eagers_casts", lambda *args: (find(*args), torch.clear_autocast_cache())[0])
    same_as_eager(blocks("compiled", "compiled", lambda w: None))


def test_two_values_that_swap_places_are_a_change(same_as_eager):
    def case(compile):
        compiled, x, w = compile(product), torch.eye(8), Weight(torch.arange(64.0).view(8, 8))
        with torch.autocast("cpu"):
            first = compiled(x, w)
            w.data[0, 1], w.data[0, 2] = 2, 1
            return first.detach(), compiled(x, w).detach()

    same_as_eager(case)


class WithAMethod(nn.Parameter):
    def sum(self):
        return torch.Tensor.sum(self)


def writes_between_uses(x, w):
    first = x @ w
    counted(w)
    return first + x @ w


def writes_data_between_uses(x, w):
    first = x @ w
    through_data(w)
    return first + x @ w


def writes_around_a_use(x, w):
    counted(w)
    result = x @ w
    counted(w)
    return result


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
@pytest.mark.parametrize("cls", [Weight, WithAMethod])
@pytest.mark.parametrize("program", [writes_between_uses, writes_data_between_uses, writes_around_a_use])
@pytest.mark.parametrize("is_block_inside", [False, True])
def test_graph_that_outdates_its_own_cast_is_called_twice(same_as_eager, program, cls, is_block_inside):
    def with_a_block(x, w):
        with torch.autocast("cpu"):
            first = x @ w
            with torch.no_grad():
                x = x + 1
            return first + program(x, w)

    def case(compile):
        compiled, x, w = (
            compile(with_a_block if is_block_inside else program),
            whole_numbers(4, 4),
            cls(whole_numbers(4, 4)),
        )
        with contextlib.nullcontext() if is_block_inside else torch.autocast("cpu"):
            return [compiled(x, w).detach() for _ in range(2)]

    same_as_eager(case, graphs=None)
