import contextlib
import importlib.util
import inspect
import sys
import threading

import pytest
import torch
from torch._dynamo import config, convert_frame, exc, output_graph, symbolic_convert
from torch._dynamo import graph_break as stop

import dynamo_subclass_fix
from dynamo_subclass_fix import watch
from dynamo_subclass_fix.patching import usage
from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.registry import Registry
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import Compiler, needs_torch

pytestmark = needs_torch(2, 4, "cannot be watched")
X = torch.ones(3)


def between(x):
    x = x + 1
    stop()  # breaks
    return x * 2


def first(x):
    stop()  # breaks
    return x * 2


def last(x):
    x.add_(0)
    stop()  # breaks


def two_deep(x):
    return between(x + 1) * 2


def three_deep(x):
    return two_deep(x + 1) * 2


def in_loop(x):
    for _ in range(3):
        x = x + 1
        stop()  # breaks
    return x


def in_try(x):
    try:
        x = x + 1
        stop()  # breaks
    finally:
        x = x * 2
    return x


class Scope:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return None


def in_with(x):
    with Scope():
        x = x + 1
        stop()  # breaks
    return x


def branch(x):
    if x.sum() > 0:  # breaks
        return x + 1
    return x - 1


def deep_branch(x):
    return branch(x + 1) * 2


def branch_in_loop(x):
    for _ in range(3):
        if x.sum() > 0:  # breaks
            x = x + 1
    return x


def two_on_a_line(x):
    return stop() or stop() or x + 1  # breaks


def called_from_a_loop(x):
    for _ in range(3):
        x = between(x)
    return x


def called_twice(x):
    x = between(x)
    return between(x)


def marked_line(function):
    lines, start = inspect.getsourcelines(function)
    return next(start + index for index, line in enumerate(lines) if "# breaks" in line)


def watched(program, *inputs, **settings):
    compiler = Compiler("eager", fullgraph=False)
    compiled = compiler(program, **settings)
    with watch() as report:
        for arguments in inputs or [(X,)]:
            compiled(*arguments)
    assert report.graphs == len(compiler.graphs)
    return report


@pytest.mark.parametrize("patched", [True, False], ids=["patched", "stock"])
@pytest.mark.parametrize(
    ("program", "holder", "cause", "counts", "fallback"),
    [
        (between, between, "explicit", [1], None),
        (first, first, "explicit", [1], None),
        (last, last, "explicit", [1], None),
        (three_deep, between, "explicit", [1], None),
        (in_loop, in_loop, "explicit", [1], "break-in-loop"),
        (in_try, in_try, "explicit", [1], "break-in-block"),
        (in_with, in_with, "explicit", [1], "break-in-block"),
        (branch, branch, "tensor-branch", [1], None),
        (deep_branch, branch, "tensor-branch", [1], None),
        (branch_in_loop, branch_in_loop, "tensor-branch", [1], "break-in-loop"),
        (two_on_a_line, two_on_a_line, "explicit", [1, 1] if sys.version_info >= (3, 11) else [2], None),
        (called_from_a_loop, between, "explicit", [1], "break-in-loop"),
        (called_twice, between, "explicit", [2], None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_true_break_is_reported_once_at_its_line(program, holder, cause, counts, fallback, patched):
    with contextlib.nullcontext() if patched else dynamo_subclass_fix.disabled():
        report = watched(program)
    where = (__file__, marked_line(holder), holder.__name__, cause, None)
    assert [(b.file, b.line, b.function, b.cause, b.library) for b in report.breaks] == [where] * len(counts)
    assert [found.count for found in report.breaks] == counts
    assert report.breaks[0].effect == ("eager" if fallback else "split")
    assert [(f.function, f.cause) for f in report.fallbacks] == ([(program.__name__, fallback)] if fallback else [])


def test_one_graph_and_nothing_compiled_are_told_apart():
    assert watched(lambda x: x + 1).verdict == "One graph and no breaks."
    assert watched(lambda x: x).verdict == "Nothing was compiled."


def test_a_break_that_sends_code_to_eager_comes_first():
    report = watched(lambda x: branch_in_loop(between(x)))
    assert [found.function for found in report.breaks] == ["branch_in_loop", "between"]


def test_a_break_in_a_library_is_put_at_the_users_call(tmp_path):
    file = tmp_path / "site-packages" / "toy.py"
    file.parent.mkdir()
    file.write_text(
        "from torch._dynamo import graph_break\n"
        "def twice(x):\n    x = x + 1\n    graph_break()\n    x = x + 1\n    graph_break()\n    return x\n"
    )
    spec = importlib.util.spec_from_file_location("toy", file)
    spec.loader.exec_module(toy := importlib.util.module_from_spec(spec))

    def program(x):
        x = x + 1

        x = toy.twice(x)  # breaks
        return x * 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "toy", toy)
        report = watched(program)
    assert [(b.file, b.line) for b in report.breaks] == [(__file__, marked_line(program))] * 2
    assert [(b.library.file, b.library.line, b.library.source) for b in report.breaks] == [
        (str(file), 4, "graph_break()"),
        (str(file), 6, "graph_break()"),
    ]
    assert "inside toy.py:6 in twice" in str(report)


def test_a_break_under_fullgraph_is_reported_and_still_raises():
    with watch() as report, pytest.raises(exc.Unsupported):
        torch.compile(three_deep, backend="eager", fullgraph=True)(X)
    assert [(found.line, found.effect) for found in report.breaks] == [(marked_line(between), "error")]
    assert report.fallbacks == []


@pytest.mark.parametrize(
    ("later", "guard", "reason"),
    [
        ((torch.ones(4), "a"), "size mismatch", "shape"),
        ((torch.ones(3, 1), "a"), "rank mismatch", "number of dimensions"),
        ((X.double(), "a"), "dtype mismatch", "dtype"),
        ((torch.ones(3, requires_grad=True), "a"), "requires_grad mismatch", "requires_grad"),
        ((X, "bc"), "name == 'a'", "Python value"),
    ],
)
def test_a_recompilation_shows_the_guard_that_failed(later, guard, reason):
    def program(x, name):
        return x + len(name)

    report = watched(program, (X, "a"), later, later)
    (recompile,) = report.recompiles
    assert (recompile.function, recompile.line) == ("program", program.__code__.co_firstlineno)
    assert guard in recompile.guard
    assert reason in recompile.reason
    assert report.verdict == "2 graphs and no breaks; 1 recompilation."


def test_a_recompilation_that_a_break_causes_is_blamed_on_the_break():
    report = watched(lambda x: x * x.long().sum().item(), (X,), (X * 2,))
    assert [recompile.advice for recompile in report.recompiles] == ["Remove the break on that line."]


def test_a_break_inside_torch_cond_is_reported_at_its_line():
    with watch() as report, pytest.raises(exc.UncapturedHigherOrderOpError):
        torch.compile(lambda x: torch.cond(x.sum() > 0, between, lambda x: x + 1, (x,)), backend="eager")(X)
    assert [(found.line, found.effect) for found in report.breaks] == [(marked_line(between), "error")]


@needs_torch(2, 6, "a backend cannot restart the compilation")
def test_a_graph_that_the_backend_sends_back_counts_once():
    graphs = []

    def fussy(graph, inputs):
        graphs.append(graph)
        if len(graphs) == 1:
            raise exc.TensorifyScalarRestartAnalysis  # As when a float input cannot become a tensor.
        return graph

    with watch() as report:
        torch.compile(lambda x: x + 1, backend=fussy)(X)
    assert (len(graphs), report.one_graph) == (2, True)


@pytest.mark.slow
@pytest.mark.inductor
def test_inductors_forward_and_backward_graphs_count_as_one():
    with watch() as report:
        torch.compile(lambda x: x.sin().sum())(torch.ones(3, requires_grad=True)).backward()
    assert report.one_graph


def test_a_hit_cache_limit_is_no_break_and_no_recompilation():
    with config.patch(cache_size_limit=2):
        report = watched(lambda x, name: x + len(name), *((X, "a" * size) for size in range(5)))
    assert (report.graphs, len(report.recompiles), report.breaks) == (2, 1, [])
    (fallback,) = report.fallbacks
    assert fallback.cause == "recompile-limit"
    assert "name == " in fallback.reason
    assert "the cache limit was hit" in report.verdict


@pytest.mark.parametrize("suppress", [True, False])
def test_a_backend_error_is_reported_whether_or_not_it_is_hidden(suppress):
    def broken(graph, inputs):
        raise OSError("no compiler")

    raises = contextlib.nullcontext() if suppress else pytest.raises(exc.BackendCompilerFailed)
    with config.patch(suppress_errors=suppress), watch() as report, raises:
        torch.compile(lambda x: x + 1, backend=broken)(X)
    (fallback,) = report.fallbacks
    assert fallback.cause == ("suppressed-error" if suppress else "error")
    assert "OSError: no compiler" in fallback.reason
    assert report.graphs == 0


def test_a_switched_off_compiler_is_named():
    with config.patch(disable=True):
        report = watched(lambda x: (lambda y: y + 1)(x))  # Some releases skip these for good.
    assert [fallback.cause for fallback in report.fallbacks] == ["compiler-disabled"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="calling a generator runs no frame, so Dynamo never meets it")
def test_a_generator_is_named():
    def numbers(x):
        yield x + 1

    with watch() as report:
        list(torch.compile(numbers, backend="eager")(X))
    assert [(fallback.function, fallback.cause) for fallback in report.fallbacks] == [("numbers", "generator")]


@needs_torch(2, 5, "dispatch modes do not stop compilation")
def test_a_call_under_a_dispatch_mode_is_named():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        report = watched(lambda x: x + 1)
    assert [fallback.cause for fallback in report.fallbacks] == ["dispatch-mode"]


def partly_disabled(x):
    return not_compiled_itself(x + 1) + 1


def not_compiled_itself(x):
    return three_deep(x.sin()).cos()


if RELEASE >= (2, 4):
    not_compiled_itself = torch.compiler.disable(not_compiled_itself, recursive=False)


@pytest.mark.parametrize("program", [partly_disabled, deep_branch, called_from_a_loop, torch.nn.Linear(3, 2)])
def test_watching_changes_no_result_and_no_graph(program):
    def observe(context):
        torch._dynamo.reset()
        compiler = Compiler("eager", fullgraph=False)
        with context:
            result = compiler(program)(X)
        return result.tolist(), [graph.code for graph in compiler.graphs]

    assert observe(watch()) == observe(contextlib.nullcontext())


def test_code_compiled_earlier_is_watched_unless_it_is_to_be_kept():
    compiled = torch.compile(between, backend="eager")
    compiled(X)
    with watch(reset=False) as kept:
        compiled(X)
    with watch() as fresh:
        compiled(X)
    assert (kept.graphs, fresh.graphs, len(fresh.breaks)) == (0, 2, 1)


def test_watches_nest_and_leave_torch_as_it_was():
    owners = (convert_frame, output_graph, output_graph.OutputGraph, symbolic_convert.InstructionTranslatorBase)

    def hooks():
        found = [value for owner in (*owners, exc.Unsupported) for value in vars(owner).values()]
        return [value for value in found if inspect.isfunction(value) or inspect.ismodule(value)]

    before = hooks()
    with pytest.raises(KeyError), watch() as outer:
        with watch() as inner:
            torch.compile(first, backend="eager")(X)
        torch.compile(last, backend="eager")(X)
        raise KeyError
    torch.compile(between, backend="eager")(X)
    assert (len(inner.breaks), len(outer.breaks)) == (1, 2)
    assert hooks() == before


def test_a_watch_survives_the_switches():
    with watch() as report:
        with dynamo_subclass_fix.disabled():
            torch.compile(first, backend="eager")(X)
        torch.compile(last, backend="eager")(X)
    assert (report.graphs, [found.function for found in report.breaks]) == (2, ["first", "last"])


def test_other_threads_are_watched():
    with watch() as report:
        worker = threading.Thread(target=torch.compile(between, backend="eager"), args=(X,))
        worker.start()
        worker.join()
    assert [found.line for found in report.breaks] == [marked_line(between)]


def test_a_patch_is_used_if_it_counted_a_use_or_its_code_was_traced(monkeypatch):
    from dynamo_subclass_fix.diagnosis import collector

    modules = {"traced": __name__, "counted": "a", "counted-before": "b", "similar-name": __name__[:-1]}
    patches = [Patch(name, "", "", ("absent",), {}, module=module) for name, module in modules.items()]
    monkeypatch.setattr(collector, "registry", Registry(patches, on_switch=lambda: None))
    monkeypatch.setitem(usage.uses, "counted-before", 1)
    with watch() as report:
        torch.compile(lambda x: x + 1, backend="eager")(X)
        monkeypatch.setitem(usage.uses, "counted", 1)
    assert [patch.name for patch in report.patches if patch.used] == ["traced", "counted"]


def test_a_build_without_a_hook_is_refused_and_left_alone(monkeypatch):
    stock = convert_frame._compile
    monkeypatch.delattr(output_graph, "increment_op_count")
    with pytest.raises(RuntimeError, match=r"cannot be watched: .*increment_op_count does not exist"), watch():
        pass
    assert convert_frame._compile is stock
