import pytest
import torch
from wrapper_classes import Doubled, int8

from harness import ROOT, run_python, slow_except_on

CLASS = """
import torch
from dynamo_subclass_fix import TraceableTensor

OFFSET = 0

def helper(held):
    return held * 2 + OFFSET

class Edited(TraceableTensor):
    held: torch.Tensor

    def dense(self):
        return helper(self.held) - 1

Edited.implements(torch.ops.aten.sin)(lambda x: x.held.sin())
"""


def hash_of(source):
    namespace = {"__name__": "edited"}
    exec(source, namespace)
    return namespace["Edited"](torch.ones(2))._stable_hash_for_caching()


def test_hash_follows_all_but_the_values():
    assert int8()._stable_hash_for_caching() == int8()._stable_hash_for_caching()
    kinds = [int8(), int8(4), int8(gain=2), int8().double(), int8(zero_point=torch.ones(1)), int8().requires_grad_()]
    kinds += [Doubled(int8()), Doubled(int8(gain=2))]
    assert len({tensor._stable_hash_for_caching() for tensor in kinds}) == len(kinds)


@pytest.mark.parametrize("edit", [("- 1", "- 2"), ("* 2", "* 3"), ("OFFSET = 0", "OFFSET = 1"), (".sin()", ".cos()")])
def test_hash_follows_the_code(edit):
    assert hash_of(CLASS) == hash_of(CLASS) != hash_of(CLASS.replace(*edit))


@pytest.mark.parametrize("decorator", ["functools.cache", "torch.no_grad()", "halved"])
def test_hash_follows_the_code_of_a_decorated_function(decorator):
    source = CLASS.replace(
        "def helper",
        "import functools\n"
        "def halved(inner): return functools.wraps(inner)(lambda held: inner(held) / 2)\n"
        f"@{decorator}\ndef helper",
    )
    assert hash_of(source) == hash_of(source) != hash_of(source.replace("* 2", "* 3"))
    assert (hash_of(source) != hash_of(source.replace("/ 2", "/ 4"))) == (decorator == "halved")


OPAQUE_RULE = """
from dynamo_subclass_fix import opaque

product = opaque(lambda x, y, transposed: x @ y, like=lambda x, y, transposed: x.new_empty(len(x), y.shape[1]))
Edited.apply_to_inner(torch.ops.aten.t)
Edited.implements(torch.ops.aten.mm)(lambda x, w: product(x, w.held, not w.held.is_contiguous()))
x = torch.ones(2, 3, requires_grad=True)
torch.compile(lambda x, w: x @ w)(x, Edited(torch.ones(3, 4))).backward(torch.ones(2, 4))
print(x.grad.sum().item())
"""


@pytest.mark.slow
@pytest.mark.inductor
def test_a_rule_that_calls_an_opaque_function_runs_in_a_second_process(tmp_path):
    for _ in range(2):
        run = run_python("-c", CLASS + OPAQUE_RULE, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert run.stdout.strip() == "24.0", run.stderr


@pytest.mark.slow
def test_hash_is_the_same_in_another_process():
    script = "from wrapper_classes import *; print(Doubled(int8())._stable_hash_for_caching())"
    other = run_python("-c", script, cwd=ROOT / "tests", PYTHONHASHSEED="1")
    assert other.stdout.strip() == Doubled(int8())._stable_hash_for_caching(), other.stderr


@slow_except_on(2, 16)
@pytest.mark.inductor
def test_an_edited_class_does_not_run_cached_kernels(tmp_path):
    use = "print(torch.compile(lambda x: x + 1)(Edited(torch.ones(1))).item())"
    for edit, expected in (("- 1", "2.0"), ("- 5", "-2.0")):
        run = run_python("-c", CLASS.replace("- 1", edit) + use, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert run.stdout.strip() == expected, run.stderr
