"""Limits, strategies, the pytest test and the graph text."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT

if RELEASE < (2, 4):
    pytest.skip("the laws need torch 2.4", allow_module_level=True)

from wrapper_classes import Doubled, doubled, int8

from dynamo_subclass_fix.testing import LAWS, FactoryError, assert_graph, captured_graph, law_tests, limits, strategies

BY_NAME = {law.name: law for law in LAWS}
quick = hypothesis.settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(hypothesis.HealthCheck)
)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 6), (4, 6)],
        lambda shape: shape in ((2, 6), (4, 6)),
        st.tuples(st.sampled_from([2, 4]), st.just(6)),
    ],
    ids=["list", "predicate", "strategy"],
)
def test_a_factory_is_given_only_what_its_limits_allow(shapes):
    given = []

    @limits(shapes=shapes, dtypes=torch.float64)
    def factory(tensor):
        given.append((tuple(tensor.shape), tensor.dtype))
        return Doubled(tensor)

    BY_NAME["detach_aliases"].check(factory)
    assert set(given) == {((2, 6), torch.float64), ((4, 6), torch.float64)}


@pytest.mark.parametrize("limit", [{"shapes": (4, 8)}, {"shapes": []}, {"shapes": [(-1,)]}, {"dtypes": ["float32"]}])
def test_bad_limits_are_refused(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        limits(**limit)


def test_what_a_factory_refuses_is_left_out():
    def factory(tensor):
        assert tensor.dim() == 2 and tensor.shape[1] % 32 == 0
        return Doubled(tensor)

    assert BY_NAME["detach_aliases"].check(factory, examples=5) > 1


def test_a_factory_that_takes_one_shape_is_checked_on_it():
    def factory(tensor):
        assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == ((5, 6, 3), torch.float32, True)
        return Doubled(tensor)

    assert BY_NAME["detach_aliases"].check(factory, examples=1) >= 1


@pytest.mark.parametrize(
    ("factory", "message"), [(lambda t: t, "returned a Tensor"), (lambda t: 1 / 0, "ZeroDivisionError")]
)
def test_a_factory_that_never_works_is_an_error_and_no_verdict(factory, message):
    with pytest.raises(FactoryError, match=message):
        BY_NAME["detach_aliases"].check(factory)


def test_law_tests_has_one_id_for_each_law():
    cases = law_tests(Doubled, expected_failures={"views_alias": "known"}).pytestmark[0].args[1]
    assert [case.id for case in cases] == list(BY_NAME)
    assert [case.id for case in cases if case.marks] == ["views_alias"]
    with pytest.raises(ValueError, match="no law is named 'views'"):
        law_tests(Doubled, expected_failures={"views": "misspelt"})


def test_law_tests_skips_with_the_reason():
    class Plain(torch.Tensor):
        pass

    with pytest.raises(pytest.skip.Exception, match="not a wrapper"):
        law_tests(lambda t: t.as_subclass(Plain))(BY_NAME["flatten_round_trip"])


def test_tensors_come_in_every_layout():
    seen = set()

    @quick
    @hypothesis.given(strategies.tensors(strategies.shapes([(2, 3)]), strategies.dtypes([torch.int8])))
    def collect(tensor):
        seen.add((tensor.dtype, tensor.stride(), tensor.storage_offset()))

    collect()
    assert seen == {(torch.int8, *layout) for layout in [((3, 1), 0), ((1, 2), 0), ((3, 1), 6), ((6, 2), 0)]}


@quick
@hypothesis.given(strategies.tensors(dtype=st.just(torch.float32)), strategies.programs())
def test_a_writable_wrapper_runs_programs_as_its_dense_values_do(tensor, program):
    program, operands = program.fit(Doubled(tensor.clone()))
    wrapper, dense = Doubled(tensor / 2), tensor.clone()
    got, want = (program.function()(x, *operands) for x in (wrapper, dense))
    torch.testing.assert_close([got * 1, wrapper * 1], [want, dense], rtol=1e-3, atol=1e-2)


def test_graph_text_is_the_same_on_every_release():
    def program(x, frozen, trained):
        trained.detach().add_(1)
        return torch.nn.functional.linear(x, frozen).double().chunk(2)[0]

    assert_graph(
        program,
        (torch.ones(2, 5, 4), int8(), doubled(2)),
        """\
in0: float32[2]
in1: float32[2, 5, 4]
in2: int8[3, 4]
in3: float32[3, 1]
v0: float32[2] = aten.mul(in0, 2)
v1: float32[2] = aten.clone(v0)
v2: float32[2] = aten.add(v1, 1)
v3: float32[2] = aten.div(v2, 2)
v4: float32[2] = aten.copy(in0, v3)
v5: float32[10, 4] = aten.view(in1, [10, 4])
v6: float32[3, 4] = aten.mul(in2, in3)
v7: float32[3, 4] = aten.mul(v6, 1)
v8: float32[4, 3] = aten.t(v7)
v9: float32[10, 3] = aten.mm(v5, v8)
v10: float32[2, 5, 3] = aten.view(v9, [2, 5, 3])
v11: float64[2, 5, 3] = aten._to_copy(v10, dtype=float64)
v12: tuple = aten.split(v11, 1)
v13: float64[1, 5, 3] = getitem(v12, 0)
return v4, v13""",
    )


def test_a_different_graph_fails(monkeypatch):
    monkeypatch.setattr("expecttest.ACCEPT", False, raising=False)
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    with pytest.raises(AssertionError, match=r"aten\.cos"):
        assert_graph(torch.cos, (int8(),), captured_graph(torch.sin, int8()))


def test_the_docs_list_every_law():
    page = (ROOT / "docs/subclass-laws.md").read_text()
    assert [law.name for law in LAWS if f"| `{law.name}` | {law.statement} |" not in page] == []
