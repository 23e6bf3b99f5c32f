import contextlib
import importlib.util

import pytest
import torch
from breaking_programs import CASES
from torch.utils.checkpoint import checkpoint

import dynamo_subclass_fix
from dynamo_subclass_fix import watch
from dynamo_subclass_fix.diagnosis.compile_events import Frame, GraphBreak
from dynamo_subclass_fix.torch_api.causes import Cause
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import needs_torch

pytestmark = [needs_torch(2, 4, "cannot be watched"), pytest.mark.filterwarnings("ignore")]


def watched(program, *arguments, **settings):
    with watch() as report:
        result = torch.compile(program, backend="eager", **settings)(*arguments)
    return report, result


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.build.__name__)
def test_the_cause_is_named_and_each_piece_of_advice_removes_the_break(case):
    if not case.since <= RELEASE < case.until:
        pytest.skip("the program has no such break on this release")
    if case.cause == "progress-bar" and importlib.util.find_spec("tqdm") is None:
        pytest.skip("tqdm is not installed")
    program, cures = case.build()
    x = torch.tensor([1.0, 2.0, 3.0])
    want = program(x)

    report, got = watched(program, x)
    torch.testing.assert_close(got, want)
    assert {found.cause for found in report.breaks} == {case.cause}, report
    assert all(found.source.endswith("# breaks") for found in report.breaks), report

    for phrase, cure in cures.items():
        assert phrase in report.breaks[0].advice
        is_setting = hasattr(cure, "__enter__")
        with cure if is_setting else contextlib.nullcontext():
            after, got = watched(program if is_setting else cure, x)
        assert after.one_graph, f"after following {phrase!r}: {after}"
        torch.testing.assert_close(got, want)


class Scaled(torch.nn.Parameter):
    def doubled(self):
        return self * 2


@pytest.mark.skipif(RELEASE >= (2, 7), reason="stock torch traces this subclass")
def test_a_subclass_break_names_the_patch_that_is_off():
    weight = Scaled(torch.ones(3))

    def program(x):
        return x * weight.doubled()

    with dynamo_subclass_fix.disabled("subclass-tracing"):
        report, _ = watched(program, torch.ones(3))
    (found,) = report.breaks
    assert found.reason == "Dynamo does not trace the tensor subclass `Scaled` as a tensor"
    assert found.advice == "Run with the patch `subclass-tracing`, now off (switched off by revert() or disabled())."
    assert watched(program, torch.ones(3))[0].one_graph


def test_advice_for_output_says_when_the_deferring_patch_is_off():
    with dynamo_subclass_fix.disabled("deferred-output"):
        report, _ = watched(lambda x: print(x + 1), torch.ones(3))
    assert report.breaks[0].advice.startswith("Run with the patch `deferred-output`, now off")


def test_advice_for_a_skipped_function_names_only_what_the_release_has():
    report, _ = watched(lambda x: (x + 1, torch.utils.data.get_worker_info()), torch.ones(3))
    (found,) = report.breaks
    assert "DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT=1" in found.advice
    assert "torch.compiler.is_compiling()" in found.advice
    assert ("dont_skip_tracing" in found.advice) == (RELEASE >= (2, 8))


class Leaf(torch.Tensor):
    pass


def new_leaf(x):
    return torch.Tensor._make_subclass(Leaf, x + 1, True)


@pytest.mark.parametrize("call", [new_leaf, lambda x: checkpoint(new_leaf, x, use_reentrant=False)])
def test_a_refusal_reaches_the_report_as_data(call):
    (found,) = watched(lambda x: call(x * 2), torch.ones(3))[0].breaks
    assert (found.cause, found.refusal) == ("patch-limit", "new-leaf")
    assert found.reason == "a new Leaf requires grad, and a graph cannot hold a new leaf"
    assert found.advice == f"{Cause.NEW_LEAF.advice}."


def test_a_refusal_is_on_the_exception_and_in_torchs_fields():
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        torch.compile(new_leaf, backend="eager", fullgraph=True)(torch.ones(3))
    assert raised.value.refusal.cause is Cause.NEW_LEAF
    assert raised.value.gb_type == "dynamo_subclass_fix: new-leaf"
    assert str(raised.value).startswith(raised.value.gb_type)
    assert (f"Hint: {Cause.NEW_LEAF.advice}." in str(raised.value)) == (RELEASE >= (2, 7))


def test_text_that_looks_like_a_refusal_is_not_taken_for_one():
    from dynamo_subclass_fix.diagnosis.advice import explain

    frame = Frame(__file__, 1, "f")
    assert explain(GraphBreak("dynamo_subclass_fix: It broke. Mend it.", (frame,)), frame, ()).cause == "other"


def test_an_unknown_cause_keeps_dynamos_explanation_and_hint():
    from dynamo_subclass_fix.diagnosis.advice import explain

    message = "Odd thing\n  Explanation: It is odd.\n  Hint: Avoid Tensor.item here.\n"
    frame = Frame(__file__, 1, "f")
    cause, reason, advice = explain(GraphBreak(message, (frame,)), frame, ())
    assert (cause, reason) == ("other", "It is odd")
    assert advice.endswith("on `f` makes it one operator in the graph. Dynamo's hint: Avoid Tensor.item here.")


def test_a_size_that_depends_on_data_is_cured_by_a_check():
    def program(x, checked):
        size = x.long().sum().item()
        if checked:
            torch._check(size > 0)
        return x * 2 if size > 0 else x

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        (before, _), (after, _) = (watched(program, torch.ones(3), checked) for checked in (False, True))
    assert "torch._check(n > 0)" in before.breaks[0].advice, str(before)
    assert after.one_graph


def test_an_exception_is_named():
    def program(x):
        raise ValueError(x.dim())

    with watch() as report, pytest.raises(ValueError, match="1"):
        torch.compile(program, backend="eager")(torch.ones(3))
    assert [found.cause for found in report.breaks] == ["exception"]


def test_output_that_cannot_be_deferred_is_not_told_to_defer(monkeypatch):
    class Changing:
        pass

    monkeypatch.setenv("DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT", "1")
    report, _ = watched(lambda x, state: print(x + 1, state), torch.ones(3), Changing())
    (found,) = report.breaks
    assert found.reason.startswith("`print` cannot be deferred until after the graph: ")
    assert "DEFER_OUTPUT" not in found.advice


def test_an_observer_that_cannot_be_traced_is_cured_by_the_fused_one():
    from torch.ao import quantization

    hooked = quantization.FakeQuantize()
    hooked.activation_post_process.register_forward_hook(lambda *_: None)
    fused = quantization.FusedMovingAvgObsFakeQuantize()
    (before, _), (after, _) = (watched(lambda x, q: q(x) + 1, torch.arange(3.0), q) for q in (hooked, fused))
    assert "FusedMovingAvgObsFakeQuantize" in before.breaks[0].advice, str(before)
    assert after.one_graph, str(after)


@pytest.mark.parametrize(
    "frame",
    [Frame(__file__, 1, "forward"), Frame(__file__, 1, "__init__"), Frame("/x/site-packages/lib/a.py", 1, "get")],
)
@pytest.mark.parametrize("message", ["Odd thing", "data_ptr"])
def test_opaque_is_not_advised_for_a_function_that_cannot_take_it(frame, message):
    from dynamo_subclass_fix.diagnosis.advice import explain

    advice = explain(GraphBreak(message, (frame,)), frame, ()).advice
    assert f"`{frame.function}`" not in advice
    assert advice.startswith("The line is in lib.") == ("site-packages" in frame.file)
