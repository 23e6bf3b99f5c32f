"""Compare a program three ways: eager, patched and, where those differ, stock torch."""

import dataclasses
import enum
import re

import torch

import dynamo_subclass_fix
from harness import Compiler
from random_programs.observing import differences, is_backward, observe

_KERNEL_ERROR = "OverflowError"  # what the operator `bounded` raises
_BREAK_ERRORS = {"Unsupported", "UserError", "UncapturedHigherOrderOpError"}
_BREAK_ERRORS |= {"TorchRuntimeError", "BackendCompilerFailed"}  # Without fullgraph, that code runs eagerly.
_HOOK_ON_RESULT = re.compile(r"r\[\d\]\.(register_hook|retain_grad)")


class Outcome(enum.Enum):
    INVALID = "invalid in eager"
    UNBROKEN = "right, unbroken"
    BROKEN = "right, with breaks"
    REFUSED = "refused"
    NEEDS_BREAK = "needs a graph break"
    AS_PLAIN = "as for plain tensors"
    DOUBLE_BACKWARD = "listed: double backward"
    RESULT_HOOK = "listed: hook on a returned activation"
    ZEROS = "listed: zeros for an unused result"
    KERNEL_RAISED = "listed: effects lost when a kernel raises"
    SAVES_OTHERS = "listed: the compiler chooses what to save"
    WRAPPER_VERSION = "listed: a write counts for a wrapper and its inner tensor alike"
    WORSE = "FAILED: stock is right"
    WRONG = "FAILED: stock is wrong too"


@dataclasses.dataclass
class Verdict:
    outcome: Outcome
    differences: list = dataclasses.field(default_factory=list)  # those of the first step that has any

    @property
    def failed(self):
        return self.outcome in (Outcome.WORSE, Outcome.WRONG)

    @property
    def kind(self):
        """What differs first, without the names of variables. Failures are grouped, and shrunk, by this."""
        _, place, got, want = self.differences[0]
        if place == "error":
            return f"{got.classes[0] if got else 'no error'} for {want.classes[0] if want else 'no error'}"
        owner = "result" if place[0] in "qr" else "input"
        return re.sub(r"^[abpqr]\b", owner, re.sub(r"\[\d+\]", "", place))


def run_eagerly(program):
    return observe(program.source(), program.spelled_steps(), name=f"seed{program.seed}")


def run_compiled(program, backend, fullgraph=False):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()

    def compile_function(function):
        return Compiler(backend, fullgraph)(function, dynamic=program.dynamic or None)

    return observe(program.source(), program.spelled_steps(), compile_function, f"seed{program.seed}")


def is_valid(program, eager):
    """The inputs can be made, and every variable is set before its use."""
    errors = [picture["error"] for step, picture in zip(program.steps, eager) if "program(" in step]
    if eager[0]["error"] or any(error and "NameError" in error.classes for error in errors):
        return False
    # One in eight of the programs that never end is kept, since errors must match too.
    return bool(errors) and (None in errors or program.seed % 8 == 0)


def _first_step(found):
    return [difference for difference in found if difference.step == found[0].step]


def _strips_an_input(packed, in_eager):
    """Whether hooks got an input's memory in a form that eager never gave them, or a plain alias in its stead."""
    forms, memory = {(inputs, seen) for inputs, _, seen in in_eager}, {inputs for inputs, _, _ in in_eager}
    is_new = any(inputs and inputs in memory and (inputs, seen) not in forms for inputs, _, seen in packed)
    missing = {inputs for inputs, is_whole, seen in set(in_eager) - set(packed) if is_whole and seen}
    return is_new or any((inputs, True, False) in set(packed) - set(in_eager) for inputs in missing)


def _without_choice_of_saved(found):
    return [d for d in found if d.place != "packed" or "absent" in d[2:] or _strips_an_input(d.got, d.want)]


def _without_twin_versions(program, found):
    body = "\n".join(program.body)
    writes_a_wrapper = program.base == "Base" and re.search(r"\.(add|mul|copy)_\(|\[0\] = ", body)
    return [d for d in found if not (writes_a_wrapper and d.place.endswith(":version_moved") and d.got is True)]


def _given_zeros(step):
    results = "q + r" if "q + r" in step and "[-1:]" not in step else "r"
    return re.sub(r"^backward\((.*)\)$", rf"backward(with_zeros(\1, {results} + written(a, b, p)))", step)


def _without_zeros(program, found, compiled):
    """Drop what comes of giving zeros to an unused result: zeros for no gradient, and what eager does if given them."""
    zeroed = {
        (step, place.removesuffix(":values"))
        for step, place, got, want in found
        if place.endswith(".grad:values") and want == "absent" and got == [[0.0] * 3] * 3
    }
    found = [d for d in found if not any(d.step == step and d.place.startswith(grad) for step, grad in zeroed)]
    steps = tuple(map(_given_zeros, program.steps))
    if not found or steps == program.steps:
        return found
    given_zeros = run_eagerly(program.but(steps=steps))
    remaining = {difference[:2] for difference in differences(compiled, given_zeros)}
    return [
        d
        for d in found
        if d[:2] in remaining or (d.step, "error") in remaining or d.step >= len(given_zeros)  # no comparison was made
    ]


def _allowed(program, first, compiled, eager, backend, fullgraph):
    """The outcome that allows these differences whatever stock torch does, if there is one."""
    index = first[0].step
    step, error = program.steps[index], compiled[index]["error"]
    if error and fullgraph and not is_backward(step) and _BREAK_ERRORS & set(error.classes):
        return Outcome.NEEDS_BREAK
    if error and is_backward(step) and "dynamo_subclass_fix: " in error.text:
        return Outcome.REFUSED
    if error and error == eager[index]["error"] and error.classes[0] == _KERNEL_ERROR:
        return Outcome.KERNEL_RAISED
    if step.startswith("double_backward("):
        return Outcome.DOUBLE_BACKWARD
    if is_backward(step) and any(map(_HOOK_ON_RESULT.match, program.steps[:index])):
        unhooked = program.but(steps=tuple(step for step in program.steps if not _HOOK_ON_RESULT.match(step)))
        if not judge(unhooked, backend, fullgraph).failed:
            return Outcome.RESULT_HOOK
    return None


def _plain_tensors_differ_alike(program, first, backend):
    """Whether each of these places differs for plain tensors too, and with the same error if it is an error."""
    twin = program.but(plain=True)
    theirs = {d[:2]: d for d in differences(run_compiled(twin, backend), run_eagerly(twin))}
    return all(d[:2] in theirs and (d.place != "error" or d == theirs[d[:2]]) for d in first)


def judge(program, backend="aot_eager", fullgraph=False):
    eager = run_eagerly(program)
    if not is_valid(program, eager):
        return Verdict(Outcome.INVALID)
    compiled = run_compiled(program, backend, fullgraph)
    found = differences(compiled, eager)
    if not found:
        counters = torch._dynamo.utils.counters
        return Verdict(Outcome.BROKEN if counters["graph_break"] or counters["unimplemented"] else Outcome.UNBROKEN)
    if not (found := _without_choice_of_saved(everything := found)):
        return Verdict(Outcome.SAVES_OTHERS, _first_step(everything))
    if not (found := _without_twin_versions(program, everything := found)):
        return Verdict(Outcome.WRAPPER_VERSION, _first_step(everything))
    first = _first_step(_without_zeros(program, found, compiled))
    if not first:
        return Verdict(Outcome.ZEROS, _first_step(found))
    if outcome := _allowed(program, first, compiled, eager, backend, fullgraph):
        return Verdict(outcome, first)
    with dynamo_subclass_fix.disabled():  # Stock torch may break the graph, since that is often how it is right.
        if not differences(run_compiled(program, backend), eager):
            return Verdict(Outcome.WORSE, first)
        alike = _plain_tensors_differ_alike(program, first, backend)
    return Verdict(Outcome.AS_PLAIN if alike else Outcome.WRONG, first)
