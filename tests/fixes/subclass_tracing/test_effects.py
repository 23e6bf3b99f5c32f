"""What Python and autograd keep beside a tensor's values: lifetimes, dictionaries, versions and modes."""

import contextlib
import copy
import gc

import pytest
import torch
from subclass_zoo import Bare, Shifting, Weight, of, plain, weight
from torch._dynamo.variables import VariableTracker

from harness import Compiler, needs_torch, run_python


def test_finaliser_runs_for_each_instance(same_as_eager):
    def case(compile):
        class Counted(torch.Tensor):
            live = 0
            __torch_function__ = torch._C._disabled_torch_function_impl

            def __new__(cls, values):
                Counted.live += 1
                return values.as_subclass(cls)

            def __del__(self):
                Counted.live -= 1

        run = compile(lambda x: Counted(x + 1) * 2)
        results = [run(plain()) for _ in range(3)]
        gc.collect()
        return results, Counted.live

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("sharing", [(True, False), (False, True)])
def test_instances_that_share_a_dictionary_see_each_others_writes(same_as_eager, sharing):
    def program(a, b):
        a.scale = 2.0
        return b * b.scale

    def case(compile):
        run, seen = compile(program), []
        for is_shared in sharing:
            a, b = weight()(), weight()()
            if is_shared:
                b.__dict__ = a.__dict__
            seen.append((run(a, b), b.scale))
        return seen

    same_as_eager(case, graphs=None)


def test_compiling_leaves_no_mark_on_a_weight_and_keeps_it_static():
    layer, compiler = torch.nn.Linear(3, 3), Compiler()
    layer.weight = weight()()
    layer.register_buffer("gain", of(Bare)())
    compiler(lambda x: layer(x) * layer.gain)(plain())
    assert (vars(layer.weight), vars(layer.gain)) == ({"scale": 1.0}, {})


@pytest.mark.parametrize("graphs", [None, 3])
def test_cache_keyed_on_the_version_is_renewed(same_as_eager, graphs):
    def case(compile):
        w, seen = weight()(), []
        run = compile(lambda x: x * w._version)
        for _ in range(3):
            seen += [run(plain()), run(plain())]
            w.detach().add_(1)
        return seen

    same_as_eager(case, graphs=graphs)


@pytest.mark.parametrize("cls", [Bare, Shifting])
def test_version_counts_each_write(same_as_eager, cls):
    def program(w):
        w.add_(1).mul_(2)
        w[0] = 5
        w.data.sub_(1)

    def case(compile):
        w = of(cls)()
        compile(program)(w)
        return w, w._version

    same_as_eager(case)


def test_result_retains_its_gradient(same_as_eager):
    def program(x):
        y = x.sin()
        y.retain_grad()
        return y, y.square().sum()

    def case(compile):
        y, loss = compile(program)(of(Bare)().requires_grad_())
        loss.backward()
        return y.grad

    same_as_eager(case, graphs=None)


@pytest.mark.parametrize("classes", [(Bare, Bare), (Bare, torch.Tensor), (torch.Tensor, Shifting)])
@pytest.mark.parametrize("offsets", [(None, 0), (0, None), (0, 1)])
def test_graph_for_separate_inputs_is_not_used_for_overlapping_ones(same_as_eager, classes, offsets):
    def program(a, b):
        a.add_(1)
        return b * 1

    def case(compile):
        run, seen = compile(program), []
        for offset in offsets:
            base = torch.randn(4)
            second = torch.randn(4)[:3] if offset is None else base[offset : offset + 3]
            seen.append((run(base[:3].as_subclass(classes[0]), second.as_subclass(classes[1])), base))
        return seen

    same_as_eager(case, graphs=2)


def test_instance_made_in_inference_mode_is_an_inference_tensor(same_as_eager):
    def program(x):
        outside = x + 1
        with torch.inference_mode():
            made = x * 2
            return made, made[0], outside

    same_as_eager(lambda compile: [(t, t.is_inference()) for t in compile(program)(of(Bare)())])


def test_view_of_a_weight_is_taken_in_inference_mode(same_as_eager):
    def program(x, w):
        with torch.inference_mode():
            inside = x @ w.t()
        return inside, x * w

    def case(compile):
        results = compile(program)(plain(), weight()())
        return [(t, t.is_inference()) for t in results], torch.is_grad_enabled()

    same_as_eager(case)


@pytest.mark.parametrize("scale", [0.0, 1.0], ids=["singular", "regular"])
def test_error_that_only_the_values_cause_is_caught_by_the_program(same_result, scale):
    def program(w):
        try:
            return torch.linalg.cholesky(w * scale)
        except RuntimeError:
            return w + 1

    same_result(program, lambda: torch.eye(3).as_subclass(Bare), graphs=None)


def test_error_of_an_operation_is_caught_by_the_program(same_result):
    def program(x, w):
        try:
            return x[:, :2] @ w
        except RuntimeError:
            return x @ w

    same_result(program, plain, weight(), graphs=None)


def test_error_of_an_operation_has_eagers_class():
    with pytest.raises(IndexError):
        Compiler(fullgraph=False)(lambda w: w.sum(dim=5))(weight()())


class Recorded(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.parents = args
        return result


@pytest.mark.parametrize(("step", "length"), [(lambda x: x + 1, 300), (lambda x: x * x, 40)], ids=["chain", "shared"])
def test_long_chain_of_results_that_refer_to_each_other(step, length):
    def program(x):
        for _ in range(length):
            x = step(x)
        return x

    x = torch.ones(2).as_subclass(Recorded)
    got, want = Compiler("eager")(program)(x), program(x)
    for _ in range(length):
        assert got.tolist() == want.tolist()
        assert (got.parents[0] is got.parents[1]) == (want.parents[0] is want.parents[1])
        got, want = got.parents[0], want.parents[0]
    assert got is x


def test_work_grows_no_faster_than_the_chain(monkeypatch):
    visits, visit = [], VariableTracker.visit

    def counting(look, *args, **kwargs):
        return visit(lambda tracker: visits.append(None) or look(tracker), *args, **kwargs)

    def work_for(length):
        def program(x):
            for _ in range(length):
                x = x + 1
            return x

        torch._dynamo.reset()
        visits.clear()
        Compiler("eager")(program)(torch.ones(2).as_subclass(Recorded))
        return len(visits)

    # Older releases visit by recursion, and only the outermost call is to count.
    def outermost(look, *args, **kwargs):
        return visit(look, *args, **kwargs) if "counting" in look.__qualname__ else counting(look, *args, **kwargs)

    monkeypatch.setattr(VariableTracker, "visit", staticmethod(outermost))
    assert 0 < work_for(60) <= 8 * work_for(10)


class Labelled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            known = vars(args[0])
            vars(result).update({name: copy.copy(known[name]) for name in ("title", "meta", "steps")})
        return result


def test_value_that_is_only_carried_costs_no_graph(same_as_eager):
    def case(compile):
        run = compile(lambda x: x.sin() + 1)
        labels = [
            {"title": name, "meta": {"organ": name, "size": len(name)}, "steps": [name]} for name in ("a", "bb", "ccc")
        ]
        return [run(of(Labelled, **label)()) for label in labels]

    same_as_eager(case)


def test_carried_value_that_is_also_inspected_is_guarded(same_as_eager):
    def program(x):
        y = x.sin()
        return y + len(y.meta["organ"])

    def case(compile):
        run = compile(program)
        return [run(of(Labelled, title="", meta={"organ": name}, steps=[])()) for name in ("a", "bb")]

    same_as_eager(case, graphs=2)


@needs_torch(2, 13, "there is no redispatch_function")
def test_override_hands_its_kwargs_of_none_to_redispatch(same_result):
    class Redispatching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return torch.overrides.redispatch_function(func, types, args, kwargs)

    same_result(lambda w, x: w * 2 + x * w.shape[0], of(Redispatching), plain)


STALE_VIEW = """
import dynamo_subclass_fix, torch

class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})

def untraced(view):
    view._base.add_(1)
    return torch.Tensor(view)

view = (torch.ones(2, requires_grad=True) * 2).as_subclass(Tagged)
step = torch.compiler.disable(untraced, recursive=False)
print(torch.compile(lambda view: step(view), backend="aot_eager")(view).tolist())
"""


def test_override_that_autograd_calls_while_it_renews_a_view_does_not_deadlock():
    assert run_python("-c", STALE_VIEW, timeout=300).stdout.strip() == "[3.0, 3.0]"


@pytest.mark.parametrize(
    "look_up", [torch.nn.functional.embedding, lambda index, w: w[index], lambda index, w: w.index_select(0, index)]
)
def test_bad_index_is_caught(same_result, look_up):
    def program(index, w):
        try:
            return look_up(index, w)
        except IndexError:
            return w[:1] * 0

    same_result(program, lambda: torch.tensor([7]), lambda: Weight(torch.randn(3, 3)), graphs=None)


def test_index_under_a_handler_for_other_errors_needs_no_break():
    def program(index, w):
        try:
            return w.sin()[index].cos()
        except TypeError:
            return None

    compiler = Compiler(fullgraph=False)
    compiler(program)(torch.tensor([1]), Weight(torch.randn(3, 3)))
    assert len(compiler.graphs) == 1


def test_error_of_an_operation_is_suppressed(same_result):
    def program(w):
        with contextlib.suppress(RuntimeError):
            return torch.linalg.inv(w)
        return w * 0

    same_result(program, lambda: Weight(torch.zeros(3, 3)), graphs=None)


def test_finaliser_of_an_input_runs_without_a_collection_after_a_break():
    ended = []

    class Watched(torch.nn.Parameter):
        def __del__(self):
            ended.append(vars(self).get("role"))

    w = Watched(torch.ones(3), False)
    w.role = "input"
    gc.disable()
    try:
        Compiler(fullgraph=False)(lambda w: Watched(w * 2, False) + 1)(w)
        del w
        assert "input" in ended
    finally:
        gc.enable()


def test_result_shares_the_dictionary_in_which_it_is_stored(same_as_eager):
    class Sharing(torch.Tensor):
        def twin(self):
            twin = self.detach()
            twin.__dict__ = self.__dict__
            return twin

    def program(x):
        x.other = x.twin()

    def case(compile):
        x = torch.ones(2).as_subclass(Sharing)
        x.scale = 2
        compile(program)(x)
        return vars(x.other) is vars(x), x.other.scale

    same_as_eager(case)


def test_value_that_is_found_in_the_dictionary_is_only_carried(same_as_eager):
    class Named(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            if isinstance(result, cls) and "origin" in args[0].__dict__:
                result.origin = args[0].origin
            return result

    def case(compile):
        compiled, inputs = compile(lambda x: x.sin() + 1), [torch.ones(2).as_subclass(Named) for _ in range(4)]
        for x, origin in zip(inputs, "abc"):
            x.origin = origin
        return [getattr(compiled(x), "origin", None) for x in inputs]

    same_as_eager(case, graphs=2)
