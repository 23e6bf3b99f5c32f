import contextlib
import importlib.util

import pytest
import torch
from breaking_programs import CASES

import dynamo_subclass_fix
from dynamo_subclass_fix import watch
from dynamo_subclass_fix.compat.compile_events import Frame, Refusal
from dynamo_subclass_fix.compat.release import RELEASE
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


@pytest.mark.parametrize(
    ("message", "explanation"),
    [
        (
            "dynamo_subclass_fix: `w.data` was set in a checkpoint. Set it outside. Or clone it.",
            ("patch-limit", "`w.data` was set in a checkpoint", "Set it outside. Or clone it."),
        ),
        (
            "dynamo_subclass_fix\n  Explanation: the bias was read\n  Hint: cast it first\n",
            ("patch-limit", "the bias was read", "Cast it first."),
        ),
    ],
)
def test_a_patchs_own_reason_and_remedy_are_shown(message, explanation):
    from dynamo_subclass_fix.diagnosis.advice import explain

    assert explain(Refusal(message, (Frame(__file__, 1, "f"),)), "f") == explanation


def test_an_unknown_cause_keeps_dynamos_explanation_and_hint():
    from dynamo_subclass_fix.diagnosis.advice import explain

    message = "Odd thing\n  Explanation: It is odd.\n  Hint: Avoid Tensor.item here.\n"
    cause, reason, advice = explain(Refusal(message, (Frame(__file__, 1, "f"),)), "f")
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
