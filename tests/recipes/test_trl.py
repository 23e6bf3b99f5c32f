"""TRL's trainers with `torch_compile=True`."""

import pytest
from trl_runs import run_trainer

from dynamo_subclass_fix import watch
from harness import assert_same

pytest.importorskip("trl", minversion="1.20")


@pytest.mark.parametrize(("kind", "settings"), [("SFT", {"packing": True}), ("DPO", {})])
def test_trainer_has_no_break_and_resumes_where_eager_ends(tmp_path, kind, settings):
    expected = run_trainer(kind, tmp_path / "eager", **settings)
    with watch() as report:
        assert_same(run_trainer(kind, tmp_path / "compiled", "aot_eager", **settings), expected)
    assert (report.breaks, report.fallbacks) == ([], []), report
    assert report.graphs >= 1
    assert not any("_forward_hooks" in recompile.guard for recompile in report.recompiles), report

    halfway = str(tmp_path / "compiled" / "checkpoint-2")
    assert_same(run_trainer(kind, tmp_path / "resumed", "aot_eager", halfway, **settings)[1], expected[1])
