import logging

import pytest
import torch

from harness import Compiler

log = logging.getLogger("tests.subclasses")


class Tagged(torch.Tensor):
    tag = "new"

    def __repr__(self):
        return f"Tagged({self.tag}, {self.tolist()})"


class Announcing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            print("sin was called")
        return super().__torch_function__(func, types, args, kwargs or {})


SHOWS = {
    "print": lambda y: print(y),
    "in a list": lambda y: print([y]),
    "f-string": lambda y: print(f"{y}"),
    "repr in an f-string": lambda y: print(f"{y!r}"),
    "str": lambda y: print(str(y)),
    "logger": lambda y: log.warning("%s", y),
}


@pytest.mark.parametrize("show", SHOWS.values(), ids=SHOWS)
def test_subclass_is_shown_as_in_eager_or_breaks_the_graph(same_output, switched_on, show):
    def program(x):
        y = x + 1
        y.tag = "shown"
        show(y)
        y.tag = "changed"
        return y.mul_(2)

    def calls():
        return [(torch.ones(2).as_subclass(Tagged),)]

    same_output(program, calls, fullgraph=False)
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        Compiler()(program)(*calls()[0])


def test_plain_values_of_a_subclass_are_deferred(same_output):
    def program(x):
        y = x + 1
        print(y.tag, y.shape, y.as_subclass(torch.Tensor))
        return y.mul_(2)

    assert len(same_output(program, lambda: [(torch.ones(2).as_subclass(Tagged),)])) == 1


def test_override_that_prints_is_heard_once_for_each_call(same_output):
    graphs = same_output(lambda x: torch.sin(torch.sin(x)), lambda: [(torch.ones(2).as_subclass(Announcing),)] * 2)
    assert len(graphs) == 1
