import pytest
import torch
from native.arithmetic import add_into, raw_add_into, scale

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same, needs_torch

pytestmark = pytest.mark.usefixtures("patches_off")


@opaque(mutates="out")
def add_position(out):
    """Writes where each element lies in memory, so that any change of layout shows."""
    positions = torch.arange(1000.0).as_strided(out.shape, out.stride())
    out.numpy()[...] += positions.numpy()


def into_an_input(a, b):
    before = a * 1
    add_into(a, b)
    return before, a + 1


def into_an_intermediate_twice(a, b):
    out = a.sin()
    add_into(out, b)
    between = scale(out)
    add_into(x=b, out=out)
    return between, out


def into_a_row(a, b):
    add_into(a[1], b[0])
    return a.sum()


def into_strided_views(a, b):
    c = (a + b).t()
    add_position(c[1:, ::2])
    add_position(a[:, 1])
    return c


def from_itself(a, b):
    add_into(a, a)


def from_another_part(a, b):
    add_into(a[0], a[2])


def from_an_overlapping_part(a, b):
    flat = b.view(-1)
    add_into(flat[1:], flat[:-1])


@opaque(mutates=("first", "second"))
def add_positions(first, second):
    add_position(first)
    add_position(second)


def into_two_views_at_once(a, b):
    add_positions(a[:, :2], a[:, 2:])
    c = b * 2
    add_positions(c[:2], c[1:])
    return c


PROGRAMS = [
    into_two_views_at_once,
    into_an_input,
    into_an_intermediate_twice,
    into_a_row,
    into_strided_views,
    from_itself,
    from_another_part,
    from_an_overlapping_part,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_writes_are_seen_as_in_eager(program, same_as_eager):
    same_as_eager(program, torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.parametrize("program", [into_a_row, into_strided_views, from_an_overlapping_part])
def test_writes_to_views_with_dynamic_sizes(program, same_as_eager):
    same_as_eager(program, torch.randn(5, 4), torch.randn(5, 4), dynamic=True)


@pytest.mark.inductor
@pytest.mark.parametrize("backend", ["inductor"], indirect=True)
def test_writes_are_seen_as_in_eager_under_inductor(same_as_eager):
    def everything(*pairs):
        return [program(*pair) for program, pair in zip(PROGRAMS, pairs)]

    same_as_eager(everything, *[(torch.randn(3, 4), torch.randn(3, 4)) for _ in PROGRAMS])


@pytest.mark.inductor
@pytest.mark.parametrize("backend", ["inductor"], indirect=True)
def test_write_to_a_view_of_a_result_that_inductor_lays_out_differently(same_as_eager):
    def program(image, weight):
        features = torch.nn.functional.conv2d(image, weight)
        add_position(features[0, 1:, :, 1:])
        return features

    same_as_eager(program, torch.randn(1, 2, 5, 6), torch.randn(3, 2, 2, 2))


def test_lists_of_tensors_with_a_result(same_as_eager):
    @opaque(like=lambda outs, x, more: x.new_empty(()), mutates=("outs", "more"))
    def add_to_all(outs, x, more=None):
        for out in outs:
            raw_add_into(out, x)
        return x.sum()

    same_as_eager(lambda a, b, x: add_to_all([a, b], x) + a + b, *map(torch.randn, (4, 4, 4)))


def test_mutated_argument_may_be_the_result(same_as_eager):
    @opaque(like=lambda out, x: out, mutates=("out",))
    def add_and_return(out, x):
        raw_add_into(out, x)
        return out

    same_as_eager(lambda a, b: add_and_return(a, b).mul_(2) + 1, torch.randn(4), torch.randn(4))


def test_optimiser_step_writes_to_a_parameter(same_as_eager):
    with torch.no_grad():
        same_as_eager(lambda p, update: add_into(p, update), torch.nn.Parameter(torch.randn(4)), torch.randn(4))


def test_writes_in_inference_mode(same_as_eager):
    with torch.inference_mode():
        same_as_eager(into_a_row, torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.inductor
@needs_torch(2, 6, "a mutating operator is not safe")
def test_inductor_hands_over_the_callers_own_memory():
    addresses = []

    @opaque(mutates=("out",))
    def fill(out, x):
        addresses.append(out.data_ptr())
        raw_add_into(out, x)

    def program(cache, x):
        fill(cache, x)
        fill(cache[4:], x)

    cache = torch.zeros(8)
    Compiler("inductor")(program)(cache, torch.ones(4))
    assert addresses == [cache.data_ptr(), cache[4:].data_ptr()]
    assert_same(cache, torch.ones(8))
