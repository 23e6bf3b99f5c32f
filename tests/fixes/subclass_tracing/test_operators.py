import enum
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from subclass_zoo import Bare, Recording, of, plain, weight

STEMS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def answering(name):
    def method(self, *others):
        return self.as_subclass(torch.Tensor) + 1, name

    return method


SPECIAL = [f"__{prefix}{stem}__" for stem in STEMS for prefix in ("", "r", "i")]
SPECIAL += [f"__{stem}__" for stem in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem"]]
SPECIAL += [f"__{stem}__" for stem in ["call", "round", "floor", "ceil", "trunc", "divmod", "rdivmod", "reversed"]]
Opinionated = type("Opinionated", (torch.Tensor,), {name: answering(name) for name in SPECIAL})


class Listlike(torch.Tensor):
    def __len__(self):
        return 2

    def __iter__(self):
        yield self.as_subclass(torch.Tensor)[0]
        yield 5

    def __contains__(self, item):
        return item == "all"

    def __bool__(self):
        return self.truth

    def __int__(self):
        return 4

    def __float__(self):
        return 0.5

    def __repr__(self):
        return "a list"

    def __setitem__(self, key, value):
        self.written = (key, value)

    def __delitem__(self, key):
        self.removed = key


class Declining(torch.Tensor):
    def __add__(self, other):
        return NotImplemented

    def __iadd__(self, other):
        return NotImplemented


class Unit:
    def __radd__(self, tensor):
        return tensor * 100

    def __mul__(self, tensor):
        return tensor - 100


class Reshaped(torch.Tensor):
    @property
    def shape(self):
        return (9,)

    def size(self, dim=None):
        return 42

    def sigmoid(self):
        return super().sigmoid() + 1

    def reciprocal(self):
        return self


def test_overridden_operators_win_over_tensors(same_result):
    def program(x, p):
        binary = [getattr(operator, f"__{prefix}{stem}__") for stem in STEMS for prefix in ("", "i")] + COMPARISONS
        results = [function(x, 2) for function in binary] + [function(2, x) for function in binary]
        results += [p + x, p < x, x >= p, x == p, x != p, divmod(x, 2), divmod(2, x), pow(x, 2)]
        return results, -x, +x, abs(x), ~x, x[0], x(1), round(x), math.floor(x), math.ceil(x), reversed(x)

    same_result(program, of(Opinionated), plain)


@pytest.mark.parametrize("make", [of(Bare), weight(requires_grad=False)], ids=["tensor", "parameter"])
def test_inherited_operators_keep_eagers_types(same_result, make):
    def program(x, p):
        whole = (x * 4).long().abs()
        arithmetic = [x + p, p - x, 2 * x, 1 / x, x // 2, 3 % x, x**2, 2**x, x @ p, p @ x, -x, +x, abs(x)]
        bits = [whole & 1, 1 | whole, whole ^ whole, whole << 1, whole >> 1, ~whole]
        return arithmetic, bits, [function(p, x) for function in COMPARISONS], x == None, x != "a", len(x)  # noqa: E711

    same_result(program, make, plain)


def test_in_place_operators_keep_the_object(same_result):
    def program(x, p):
        before = x
        x += 1
        x *= p
        x[0] = 3
        p[1] = x[1]
        p -= x
        return x is before, x, type(p)

    same_result(program, of(Bare, note=1), plain)


def test_container_and_conversion_methods(same_result):
    def program(x):
        first, second = x
        x["a"] = 1
        del x["b"]
        facts = len(x), "all" in x, "none" not in x, int(x), float(x), repr(x), str(x), bool(x), not x
        return first + second, list(x), [item for item in x], facts  # noqa: C416

    same_result(program, of(Listlike, truth=False))


@pytest.mark.parametrize("truth", [True, False])
def test_own_bool_decides_a_branch_in_the_graph(same_result, truth):
    same_result(lambda x: x.sin() if x else x.cos(), of(Listlike, truth=truth))


def test_not_implemented_passes_the_turn(same_result):
    def program(x, p, unit):
        y = x
        y += p
        return y, x + unit, unit * x

    same_result(program, of(Declining), plain, Unit)


def test_operator_that_nobody_implements_raises():
    with pytest.raises(TypeError):
        torch.compile(lambda x: x.sin() + 1, backend="eager")(of(Declining)())


def test_identity_is_that_of_the_objects(same_result):
    def program(x, y):
        view = x.as_subclass(Bare)
        return x + 1, x is y, x is view, x.contiguous() is x, x.float() is x, x is None, x.add_(0) is x

    same_result(program, of(Bare), of(Bare))


def test_torchs_python_code_meets_overridden_methods(same_result):
    same_result(lambda x: (F.sigmoid(x), torch.sigmoid(x), 2 / x, len(x), x.size(0), x.view(x.shape)), of(Reshaped))


def test_overridden_size_misleads_no_shape_guard(same_as_eager):
    def case(compile):
        run = compile(lambda x: x.sin().sum(0), dynamic=True)
        return [run(of(Reshaped, rows, 3)()) for rows in (4, 4, 5)]

    same_as_eager(case, graphs=2)


def test_iteration_fires_the_overrides_that_eager_fires(same_as_eager):
    def program(x):
        a, b, c = x
        return [a + b + c, list(x), tuple(x), [row * 2 for row in x], sum(x), list(enumerate(x))]

    def case(compile):
        x = of(Recording)()
        Recording.calls.clear()
        return compile(program)(x), list(Recording.calls)

    same_as_eager(case)


@pytest.mark.parametrize("make", [of(Bare, note=1), weight()], ids=["tensor", "parameter"])
def test_dropout_that_drops_nothing_returns_its_argument(same_result, make):
    same_result(lambda x: (F.dropout(x, 0.5, False), F.dropout(x, p=0.0), torch.dropout(x, 0.1, False), x * 2), make)


def test_instance_within_the_index_of_a_plain_tensor(same_result):
    def program(p, index):
        p[:, index] = 0
        return p[index, :], p[..., index]

    same_result(program, plain, lambda: torch.tensor([0, 2]).as_subclass(Bare))


class Level(enum.IntEnum):
    HIGH = 3


@pytest.mark.parametrize("make", [of(Bare), weight(requires_grad=False)], ids=["tensor", "parameter"])
def test_numbers_of_other_kinds_as_operands(same_result, make):
    numpy = pytest.importorskip("numpy")
    same_result(lambda x: (numpy.sqrt(4.0) * x, x * Level.HIGH, x == Level.HIGH), make)


def test_operand_may_be_given_by_keyword(same_result):
    same_result(lambda x, p: (x.__rsub__(other=p), x.__pow__(exponent=2)), of(Bare), plain)


def test_power_with_a_modulus_reaches_the_override(same_result):
    same_result(lambda x: pow(x, 2, 3), of(Opinionated))


class Ranked(torch.Tensor):
    def __gt__(self, other):
        return self.rank > other.rank


@pytest.mark.parametrize("gather", [list, iter], ids=["list", "iterator"])
def test_max_of_an_iterable_returns_one_of_its_items(same_result, gather):
    same_result(lambda x, y: (max(gather([x, y])), x + 1), of(Ranked, 1, rank=1), of(Ranked, 1, rank=2), graphs=None)


@pytest.mark.parametrize("choose", [min, max])
def test_min_and_max_return_the_very_operand(same_result, choose):
    def program(x, y):
        chosen = choose(x, y)
        return chosen is x, chosen is y, x + 1

    same_result(program, of(Bare, 1, rank=1), of(Bare, 1, rank=2), graphs=None)


def test_max_of_results_without_attributes_stays_in_the_graph(same_result):
    same_result(lambda x, y: max(x.sum(), y.sum()) + min(x.abs().max(), 100.0), of(Bare), of(Bare))


def test_max_of_an_instance_and_a_plain_tensor_has_the_class_of_the_greater(same_result):
    same_result(lambda x, y: (max(x.sum(), y.sum() + 100), x + 1), of(Bare), plain, graphs=None)


class Interchangeable(torch.Tensor):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 1


class Unique(Interchangeable):
    def __hash__(self):
        return id(self)


@pytest.mark.parametrize(("cls", "graphs"), [(Interchangeable, None), (Unique, 1)])
def test_keys_follow_the_classes_own_hash(same_result, cls, graphs):
    same_result(lambda x, y: x * {x: 2}.get(y, 3), of(cls), of(cls), graphs=graphs)


def test_bound_method_finds_itself_as_a_key(same_result):
    same_result(lambda x: x * {x.add: 2}.get(x.add, 3), of(Bare), graphs=None)
