"""Each mistake names the function and the remedy, even where graph breaks are allowed."""

import pytest
import torch
from native.arithmetic import raw_add_into, raw_scale, same_shape

from dynamo_subclass_fix import opaque
from harness import Compiler, assert_same

pytestmark = pytest.mark.usefixtures("patches_off")


@pytest.fixture(params=[True, False], ids=["fullgraph", "breaks allowed"])
def fails_compiled(request, backend):
    def check(message, function, *args):
        with pytest.raises(Exception, match=message):
            Compiler(backend, fullgraph=request.param)(lambda *args: function(*args))(*args)

    return check


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda x: x.new_empty(2), r"shape \[3\], torch.float32 on cpu where `like` gives shape \[2\]"),
        (lambda x: torch.empty_like(x, dtype=torch.int32), "where `like` gives .*int32"),
        (lambda x: (torch.empty_like(x),), "a Tensor where `like` gives a tuple"),
        (lambda x: x[:1].expand(3), r"strides \(1,\) where `like` gives an expanded tensor"),
        (lambda x: None, "a Tensor where `like` gives None"),
        (lambda x: {"out": torch.empty_like(x)}, "`like` returned a dict"),
    ],
    ids=["shape", "dtype", "structure", "expanded", "nothing", "dict"],
)
def test_result_disagrees_with_like(fails_compiled, like, message):
    @opaque(like=like)
    def double(x):
        return raw_scale(x)

    fails_compiled(f"`double`: .*{message}", double, torch.ones(3))


def test_result_is_checked_on_every_call(backend):
    @opaque(like=same_shape)
    def positives(x):
        return x[x > 0]

    compiled = Compiler(backend)(positives)
    for _ in range(20):
        compiled(torch.ones(3))
    with pytest.raises(RuntimeError, match="`positives`: it returned shape"):
        compiled(torch.tensor([1.0, -1, 1]))


def test_result_with_other_strides_is_copied_with_a_warning(backend):
    packed = opaque(lambda x: x.contiguous(), like=lambda x: torch.empty_like(x))
    x = torch.randn(3, 4).t()
    with pytest.warns(UserWarning, match=r"strides \(3, 1\) where `like` gives \(1, 4\)"):
        assert_same(Compiler(backend)(packed)(x), x)


def test_missing_like(fails_compiled):
    function = opaque(raw_scale)
    fails_compiled("`raw_scale`: it returns a value, so it needs `like=`", lambda x: function(x) + 1, torch.ones(3))
    with pytest.raises(TypeError, match="needs `like=`"):
        function(torch.ones(3))


def test_undeclared_mutation(fails_compiled):
    message = "`raw_add_into`: it wrote to `out`. Add 'out' to `mutates`"
    fails_compiled(message, opaque(raw_add_into), torch.ones(3), torch.ones(3))


def test_undeclared_mutation_that_at_first_changes_nothing(backend):
    compiled = Compiler(backend)(opaque(raw_add_into))
    with_nan = torch.tensor([1.0, torch.nan])
    for _ in range(10):
        compiled(with_nan, torch.zeros(2))
    with pytest.raises(RuntimeError, match="it wrote to `out`"):
        for _ in range(10):
            compiled(with_nan, torch.ones(2))


def test_bad_declarations():
    with pytest.raises(ValueError, match=r"`raw_add_into`: `mutates` names 'output'\. .*: out, x"):
        opaque(raw_add_into, mutates=("output",))
    with pytest.raises(TypeError, match="`raw_scale`: `like` must be a function, not Tensor"):
        opaque(raw_scale, like=torch.empty(3))
    with pytest.raises(TypeError, match="opaque decorates a function, not str"):
        opaque("scale")


@pytest.mark.parametrize("argument", [object(), [{1, 2}], raw_scale], ids=["object", "set in a list", "function"])
def test_unsupported_argument(fails_compiled, argument):
    message = r"`raw_scale`: `factor` holds a \w+, which is an unsupported argument. Pass its contents"
    fails_compiled(message, opaque(raw_scale, like=same_shape), torch.ones(3), argument)


def test_wrong_call(fails_compiled):
    fails_compiled("`raw_scale`: too many", opaque(raw_scale, like=same_shape), torch.ones(3), 1, 2)


class Trainable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    @opaque(like=lambda self, x: torch.empty_like(x), backward=lambda grads, outputs, self, x: grads)
    def forward(self, x):
        return raw_scale(self.weight)


@pytest.mark.parametrize(
    ("function", "needs_gradient", "message"),
    [
        (opaque(raw_scale, like=same_shape), [True], "`raw_scale`: `x` requires a gradient. Give `backward=`"),
        (opaque(raw_add_into, mutates="out"), [False, True], "`raw_add_into`: `x` requires a gradient. Give"),
        (opaque(raw_add_into, mutates="out"), [True, False], "it writes to `out`, which requires a gradient"),
        (Trainable(), [False], "`Trainable.forward`: `self.weight` requires a gradient, which only arguments get"),
    ],
    ids=["result", "through a mutation", "mutated", "attribute"],
)
def test_gradient_that_would_be_lost(fails_compiled, function, needs_gradient, message):
    args = [torch.ones(3, requires_grad=flag) for flag in needs_gradient]
    fails_compiled(message, function, *args)
    with pytest.raises(RuntimeError, match=message):
        function(*args)


def test_backward_returns_too_many_gradients(backend):
    function = opaque(raw_scale, like=same_shape, backward=lambda grads, outputs, x, factor: (grads[0], None))
    for run in (function, Compiler(backend)(function)):
        with pytest.raises(RuntimeError, match=r"`raw_scale`: `backward` returned \(Tensor, NoneType\).* 1 in all"):
            run(torch.ones(3, requires_grad=True)).sum().backward()


def read_elsewhere(owner):
    return getattr(owner, "hidden", 0)


class Stateful:
    def __init__(self):
        self.calls, self.hidden, self.history = 0, 1, []

    @opaque(like=lambda self, x: torch.empty_like(x))
    def assigns(self, x):
        self.calls += 1
        return x + 1

    @opaque(like=lambda self, x: torch.empty_like(x))
    def appends(self, x):
        self.history.append(1)
        return x + 1

    @opaque(like=lambda self, x: torch.empty_like(x))
    def delegates(self, x):
        return x + read_elsewhere(self)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Stateful.assigns, "it assigns `self.calls`"),
        (Stateful.appends, "it changes the items or attributes of `self.history`"),
        (Stateful.delegates, "it reads `self.hidden`, which its own code does not name"),
    ],
    ids=["assigns", "appends", "delegates"],
)
def test_use_of_self_that_a_graph_cannot_follow(fails_compiled, method, message):
    fails_compiled(message, method, Stateful(), torch.ones(3))
