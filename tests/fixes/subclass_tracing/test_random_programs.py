"""The quick form of tools/fuzz.py, and the rules by which it judges."""

import itertools
import logging

import pytest
from random_programs import judge as judging
from random_programs import wrappers
from random_programs.generator import generate
from random_programs.judge import Outcome, Verdict, is_valid, judge, run_compiled, run_eagerly
from random_programs.observing import Difference, differences
from random_programs.program import Program
from random_programs.scripts import report, script
from random_programs.shrinking import shrink

import dynamo_subclass_fix
from harness import needs_torch, run_python

INPUTS = "a = new(Sub, noise(), True, 2); b = new(Sub, noise(), True, 2); p = noise()"
CALL, BACKWARD = "r = program(a, b, p)", "backward(plain_loss(r[-1:]))"


def valid_programs(count):
    programs = map(generate, itertools.count())
    return itertools.islice((program for program in programs if is_valid(program, run_eagerly(program))), count)


def written(*body, steps=(CALL, BACKWARD)):
    results = tuple(line[:2] for line in body if line.startswith("v"))
    return Program(0, "torch.nn.Parameter", (), (), body, results, (INPUTS, *steps), in_module=False, dynamic=False)


@pytest.fixture
def without_logs():
    """Pytest keeps each record, and the exception in one of torch's would keep a program's tensors alive."""
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def test_random_programs_behave_as_in_eager(without_logs):
    verdicts = ((program, judge(program)) for program in valid_programs(100))
    failures = [report(program, verdict) for program, verdict in verdicts if verdict.failed]
    assert not failures, "\n".join(["Replay one with `tools/fuzz.py --programs 1 --seed SEED`.", *failures])


@needs_torch(2, 8, "stock runs subclasses eagerly, and so is seldom wrong")
def test_search_finds_the_faults_of_stock_torch():
    with dynamo_subclass_fix.disabled():
        assert any(judge(program).failed for program in valid_programs(100))


def test_most_programs_are_valid_and_eager_agrees_with_itself():
    runs = [(program, run_eagerly(program)) for program in map(generate, range(200))]
    assert sum(is_valid(*run) for run in runs) > 140
    assert [program.seed for program, eager in runs if differences(run_eagerly(generate(program.seed)), eager)] == []


def test_the_plain_form_of_a_program_has_no_instance():
    pictures = [picture for seed in range(200) for picture in run_eagerly(generate(seed).but(plain=True))]
    classes = {value for picture in pictures for place, value in picture.items() if place.endswith(":class")}
    assert classes == {"Tensor", "Parameter"}


@pytest.mark.parametrize(
    ("wrong_runs", "outcome"),
    [
        ([], Outcome.UNBROKEN),
        (["patched"], Outcome.WORSE),
        (["patched", "plain"], Outcome.WORSE),
        (["patched", "stock"], Outcome.WRONG),
        (["patched", "stock", "plain"], Outcome.AS_PLAIN),
    ],
)
def test_a_difference_is_excused_only_if_stock_has_it_for_instances_and_for_plain_tensors(
    monkeypatch, wrong_runs, outcome
):
    runs = iter(["patched", "stock", "plain"])

    def run(program, *settings):
        return run_eagerly(program.but(body=("v0 = a * 3",)) if next(runs) in wrong_runs else program)

    monkeypatch.setattr(judging, "run_compiled", run)
    assert judge(written("v0 = a * 2")).outcome is outcome


@pytest.mark.parametrize(
    ("step", "text", "outcome"),
    [
        (BACKWARD, "dynamo_subclass_fix: no", Outcome.REFUSED),
        (BACKWARD, "no", Outcome.WRONG),
        (CALL, "dynamo_subclass_fix: no", Outcome.WRONG),
    ],
)
def test_only_our_own_error_in_backward_counts_as_refused(monkeypatch, step, text, outcome):
    def run(program, *settings):
        raising = f"{step}; raise RuntimeError({text!r})"
        steps = tuple(raising if each == step and not program.plain else each for each in program.steps)
        return run_eagerly(program.but(steps=steps))

    monkeypatch.setattr(judging, "run_compiled", run)
    assert judge(written("v0 = a * 2")).outcome is outcome


HOOKED_CALL = f"with saved_tensors_hooks(pack, lambda tensor: tensor): {CALL}"
LISTED = {
    Outcome.ZEROS: written("v0 = b * 2", "v1 = a * 2", steps=["b.register_hook(note_gradient)", CALL, BACKWARD]),
    Outcome.RESULT_HOOK: written("v0 = a * 2", "v1 = v0.sin()", steps=[CALL, "r[0].retain_grad()", BACKWARD]),
    Outcome.DOUBLE_BACKWARD: written("v0 = a.sin()", steps=[CALL, "double_backward(plain_loss(r), [a])"]),
    Outcome.SAVES_OTHERS: written("v0 = (b * b).detach()", "v1 = a + 1", steps=[HOOKED_CALL, BACKWARD]),
    Outcome.KERNEL_RAISED: written("p.add_(9)", "v0 = bounded(p)", steps=[CALL]),
}


@pytest.mark.parametrize("outcome", LISTED, ids=lambda outcome: outcome.name)
def test_what_compiling_does_to_every_tensor_is_counted_apart(outcome):
    assert judge(LISTED[outcome]).outcome is outcome


def test_shrinking_keeps_only_what_the_failure_needs():
    failure = Verdict(Outcome.WORSE, [Difference(1, "log", [], [1])])

    def judge_by_text(program):
        return failure if ".cos()" in program.source() and CALL in program.steps else Verdict(Outcome.UNBROKEN)

    smallest, _ = shrink(written("v0 = b * 2", "a.k = 3", "v1 = v0.cos()"), failure, judge_by_text)
    assert (smallest.body, smallest.steps) == (("v1 = b.cos()",), (INPUTS, CALL))


@pytest.mark.slow
def test_a_script_shows_the_difference_by_itself(tmp_path):
    program = LISTED[Outcome.ZEROS]
    found = differences(run_compiled(program, "aot_eager"), run_eagerly(program))
    (tmp_path / "case.py").write_text(script(program, Verdict(Outcome.ZEROS, found)))
    result = run_python(tmp_path / "case.py")
    assert (result.returncode, len(result.stdout.splitlines())) == (1, len(found)), result.stderr


def test_random_wrappers_behave_as_in_eager():
    verdicts = ((program, judge(program)) for program in map(wrappers.generate, range(60)))
    failures = [report(program, verdict) for program, verdict in verdicts if verdict.failed]
    assert not failures, "\n".join(["Replay one with `tools/fuzz.py --wrappers --programs 1 --seed SEED`.", *failures])


def test_search_finds_the_faults_of_stock_torch_with_wrappers():
    with dynamo_subclass_fix.disabled():
        assert any(judge(program).failed for program in map(wrappers.generate, range(60)))
