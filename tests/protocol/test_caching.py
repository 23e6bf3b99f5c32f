"""A second process is never served the kernels of another program. Each test shares one cache among its runs."""

import os

import pytest

from harness import ROOT, run_python, slow_except_on

pytestmark = pytest.mark.inductor

PROGRAM = """
import sys, torch
from torch.utils.checkpoint import checkpoint
from dynamo_subclass_fix import TraceableTensor, opaque
from wrapper_zoo import with_factor

class Settings:
    levels = [float(sys.argv[1])]

class Scaled(TraceableTensor):
    held: torch.Tensor

    def dense(self):
        return self.held * Settings.levels[0]

double = opaque(lambda x: x * 2, like=lambda x: torch.empty_like(x), backward=lambda grads, outputs, x: grads[0] * 2)
product = opaque(lambda x, y: x @ y * Settings.levels[0], like=lambda x, y: x.new_empty(len(x), y.shape[1]))
Scaled.apply_to_inner(torch.ops.aten.t)
Scaled.implements(torch.ops.aten.mm)(lambda *both: product(*(getattr(each, "held", each) for each in both)))
Boxed, x = with_factor(lambda self: Settings.levels[0]), torch.ones(1, 1, requires_grad=True)
CASES = {
    "base class": (lambda w: w + 1, Scaled(torch.ones(1))),
    "hand-written": (lambda w: w.sin().inner, Boxed(torch.ones(1))),
    "made in a checkpoint": (lambda x: checkpoint(lambda x: Scaled(x) + 1, x, use_reentrant=False), x),
    "opaque in a checkpoint": (lambda x: checkpoint(lambda x: double(x).sin(), x, use_reentrant=False), x),
    "opaque in a rule": (lambda w: x @ w, Scaled(torch.ones(1, 1))),
}
for name in sys.argv[2:]:
    function, argument = CASES[name]
    result = torch.compile(function, fullgraph=True)(argument)
    torch.testing.assert_close(result, function(argument), msg=name)
    if result.requires_grad:
        result.backward()
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


def hits(folder, levels, *cases, **environment):
    (folder / "program.py").write_text(PROGRAM)
    environment.update(TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"), TORCHINDUCTOR_FX_GRAPH_CACHE="1")
    environment.update(PYTHONPATH=path_with(ROOT / "tests"))
    runs = [run_python(folder / "program.py", level, *cases, **environment) for level in levels]
    assert [run.returncode for run in runs] == [0] * len(runs), [run.stderr for run in runs]
    return [int(run.stdout) for run in runs]


def path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@slow_except_on(2, 16)
def test_change_of_what_a_wrapper_reads_is_not_served_old_kernels(tmp_path):
    hits(tmp_path, (2, 3), "base class", "hand-written", "made in a checkpoint", "opaque in a checkpoint")


@pytest.mark.slow
def test_base_class_is_safe_with_the_patches_off(tmp_path):
    hits(tmp_path, (2, 3), "base class", DYNAMO_SUBCLASS_FIX="off")


@pytest.mark.slow
def test_inductors_own_cache_still_serves(tmp_path):
    first, second = hits(tmp_path, (2, 2), "base class", "opaque in a rule")
    assert first == 0 < second
