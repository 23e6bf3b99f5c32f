"""The kit catches every planted defect, and raises no alarm for a sound class."""

import copy
import importlib.util
import re
import sys
import types
import unittest
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT

if RELEASE < (2, 4):
    pytest.skip("the laws need torch 2.4", allow_module_level=True)

from torch.testing._internal.two_tensor import TwoTensor

from dynamo_subclass_fix import TraceableTensor
from dynamo_subclass_fix.testing import LAWS, LawViolation


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


planted = load(Path(__file__).with_name("planted.py"))
packed, trainable = (load(ROOT / "examples" / name) for name in ("packed_int4.py", "trainable_split.py"))
BY_NAME = {law.name: law for law in LAWS}
FOR_WRAPPERS = {"flatten_round_trip", "inner_tensors_declared", "metadata_comparable", "outer_matches_content"}
FOR_TRACEABLE = {"rules_match_dense", "meta_round_trip", "shards_match_dense", "safetensors_round_trip"}
FOR_TRACEABLE |= {"export_matches_eager"}
UNEXPORTED = {"export_matches_eager"} if RELEASE < (2, 6) else set()

#: Each sound factory, with the laws that do not apply to it. Any other skip would hide a fault in the kit.
SOUND = {
    "packed_int4": (packed.quantize, {"metadata_guarded", *UNEXPORTED}),
    "trainable_split": (trainable.split, {"metadata_guarded", "shards_match_dense", *UNEXPORTED}),
    "TwoTensor": (lambda t: TwoTensor(t, copy.deepcopy(t).add_(1)), {*FOR_TRACEABLE, "metadata_guarded"}),
    "Halves": (planted.Halves.of, FOR_TRACEABLE),
    "Box": (planted.Box.of, {*FOR_TRACEABLE, "metadata_guarded"}),
    "Tagged": (planted.Tagged.of, {*FOR_TRACEABLE, "no_side_effects", *FOR_WRAPPERS}),
}


@pytest.mark.parametrize("examples", [1, pytest.param(None, marks=pytest.mark.slow)], ids=["brief", "default"])
@pytest.mark.parametrize("law", LAWS, ids=BY_NAME)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_class_keeps_every_law(name, law, examples):
    factory, not_applicable = SOUND[name]
    try:
        held, reason = law.check(factory, examples=examples if law._compiles else None), None
    except unittest.SkipTest as skip:
        held, reason = 0, skip
    assert (held == 0) == (law.name in not_applicable), reason


@pytest.mark.parametrize("name", planted.DEFECTS)
def test_a_planted_defect_is_caught(name):
    factory, law = planted.DEFECTS[name]
    if law in UNEXPORTED:
        pytest.skip("before torch 2.6: subclass weights are not exported")
    try:
        with pytest.raises(LawViolation):
            BY_NAME[law].check(factory)
    except unittest.SkipTest as skip:
        pytest.fail(f"skipped: {skip}")


def test_every_law_has_a_planted_defect():
    assert {law for _, law in planted.DEFECTS.values()} == set(BY_NAME)


def test_a_failure_has_the_law_the_shrunk_example_and_the_cure():
    with pytest.raises(LawViolation) as caught:
        BY_NAME["rules_match_dense"].check(planted.SineOfEachPart.of)
    assert_expected_inline(
        str(caught.value),
        """\
rules_match_dense does not hold
  law:     An operator gives about the same values on a `TraceableTensor` as on its `dense()`.
  example: x = factory(<shape (1,), torch.float32, contiguous, seed 0>)
           def program(x):
               y0 = x.sin()
               return y0
  seen:    x.sin() is off by up to 1.03, among values up to 1
  cure:    Correct the rule for this operator. `apply_to_inner` suits only operators that commute with `dense()`.""",
    )


def test_what_torch_fails_for_any_subclass_is_skipped_with_that_reason():
    with pytest.raises(unittest.SkipTest, match=r"even for a minimal subclass.*broken backend"):
        BY_NAME["compiled_forward"].check(planted.Box.of, backend=broken_backend, examples=1)


@pytest.mark.parametrize("name", ["compiled_forward", "compiled_backward", "dynamic_shapes"])
def test_a_law_does_not_pass_when_nothing_was_compiled(name, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(unittest.SkipTest, match="nothing was compiled"):
        BY_NAME[name].check(planted.Box.of, examples=1)


class Float8(TraceableTensor):
    codes: torch.Tensor

    def dense(self):
        return self.codes.float()


def test_class_is_not_blamed_for_torchs_failure_to_pickle_float8(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(Float8=Float8))
    assert BY_NAME["serialisation_keeps_everything"].check(lambda t: Float8(t.to(torch.float8_e4m3fn)), examples=2)


class BranchesOnItsValues(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return -result if func is torch.Tensor.sin and result.sum() > 0 else result


def test_class_that_is_no_wrapper_is_not_told_of_the_flatten_protocol():
    with pytest.raises(LawViolation) as caught:
        BY_NAME["compiled_forward"].check(lambda tensor: tensor.as_subclass(BranchesOnItsValues), examples=1)
    cures = [str(caught.value), *(BY_NAME[name]._plain_cure for name in ("dynamic_shapes", "metadata_guarded"))]
    assert not any(re.search("flatten|inner tensor", cure) for cure in cures)


def broken_backend(graph, inputs):
    raise RuntimeError("broken backend")


def test_a_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    BY_NAME["no_needless_recompilation"].check(lambda t: planted.Box(torch.rand_like(t)), examples=1)
    assert torch.equal(torch.get_rng_state(), before)
