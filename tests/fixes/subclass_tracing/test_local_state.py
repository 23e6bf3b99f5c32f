"""What compiled code makes and then changes, and a backward, a hook or a checkpoint reads."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import Compiler


class Weight(nn.Parameter):
    pass


class Tagged(torch.Tensor):
    pass


class Box:
    pass


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, options):
        ctx.options = options
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.options["scale"], None


def hook_reads_the_variable_of_a_loop(x, w):
    for index in range(3):
        x = (x * w).sin()
        x.register_hook(lambda gradient: gradient * (index + 1))  # noqa: B023
    return x * 2


def hook_reads_a_dictionary(x, w):
    options, y = {}, x * w
    y.register_hook(lambda gradient: gradient * options.get("scale", 1.0))
    options["scale"] = 5.0
    return y.sin()


def hook_asks_for_the_grad_mode(x, w):
    y = x * w
    y.register_hook(lambda gradient: gradient * (2 if torch.is_grad_enabled() else 3))
    return y.sin()


def backward_reads_a_dictionary(x, w):
    options = {"scale": 1.0}
    y = Scale.apply(x * w, options)
    options["scale"] = 3.0
    return y


def dictionary_changes_after_a_break(x, w):
    options = {"scale": 1.0}
    y = Scale.apply(x * w, options)
    torch._dynamo.graph_break()
    options["scale"] = 3.0
    return y


def variable_changes_after_a_break(x, w):
    scale = 1.0
    y = checkpoint(lambda x: (x * w * scale).sin(), x, use_reentrant=False)
    torch._dynamo.graph_break()
    scale = 3.0
    return y


def checkpoint_reads_an_object(x, w):
    box = Box()
    box.scale = 1.0
    y = checkpoint(lambda x: (x * w * box.scale).sin(), x, use_reentrant=False)
    box.scale = 3.0
    return y


def checkpoint_reads_a_new_instance(x, w):
    tagged = (x * 1).as_subclass(Tagged)
    tagged.scale = 1.0
    y = checkpoint(lambda x: (x * w * tagged.scale).sin(), x, use_reentrant=False)
    tagged.scale = 3.0
    return y


def over_a_growing_list(read):
    def program(x, w):
        states = [x]
        for _ in range(2):
            states.append(checkpoint(lambda x: (read(states) * w * x).sin(), x, use_reentrant=False))
        return states[-1]

    return program


def read_and_changed(make, read, change):
    def program(x, w):
        state, y = make(), x * w
        y.register_hook(lambda gradient: gradient * read(state))
        change(state)
        return y.sin()

    return program


CHANGING = {
    **{
        program.__name__: program
        for program in (
            hook_reads_the_variable_of_a_loop,
            hook_reads_a_dictionary,
            hook_asks_for_the_grad_mode,
            backward_reads_a_dictionary,
            dictionary_changes_after_a_break,
            variable_changes_after_a_break,
            checkpoint_reads_an_object,
            checkpoint_reads_a_new_instance,
        )
    },
    "member of a set": read_and_changed(set, lambda state: 2 if 1 in state else 3, lambda state: state.add(1)),
    "equal lists": read_and_changed(list, lambda state: 2 if state == [] else 3, lambda state: state.append(1)),
    "vars": read_and_changed(Box, lambda box: len(vars(box)), lambda box: setattr(box, "scale", 2)),
    "last item": over_a_growing_list(lambda states: states[-1]),
    "sum of the items": over_a_growing_list(sum),
    "stack of the items": over_a_growing_list(lambda states: torch.stack(states).sum(0)),
}


def gradients_of(program):
    def case(compile):
        x, w = torch.randn(3, requires_grad=True), Weight(torch.randn(3))
        compile(program)(x, w).sum().backward()
        return x.grad, w.grad

    return case


@pytest.mark.filterwarnings("ignore:dynamo_subclass_fix")
@pytest.mark.parametrize("program", CHANGING.values(), ids=CHANGING)
def test_backward_pass_reads_what_the_call_has_left(same_as_eager, program):
    same_as_eager(gradients_of(program), graphs=None)


def test_item_that_stays_causes_no_break(same_as_eager):
    same_as_eager(gradients_of(over_a_growing_list(lambda states: states[0])))


def test_list_of_the_body_may_change_afterwards(same_as_eager):
    def body(x, w):
        parts = [x * w]
        parts.append(parts[-1].sin())
        return parts

    def program(x, w):
        parts = checkpoint(lambda x: body(x, w), x, use_reentrant=False)
        parts.append(x)
        return sum(parts)

    same_as_eager(gradients_of(program))


def test_backward_raises_once_the_caller_has_changed_what_it_reads():
    def program(x, w):
        options = {"scale": 1.0}
        return Scale.apply(x * w, options), options

    run, x, w = Compiler()(program), torch.randn(3), Weight(torch.randn(3))
    y, options = run(x, w)
    options["other"] = 3.0
    y.sum().backward()
    y, options = run(x, w)
    options["scale"] = 3.0
    with pytest.raises(RuntimeError, match="`scale`, which a backward reads, changed"):
        y.sum().backward()
