import dataclasses
import json
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from dynamo_subclass_fix.diagnosis import Report, text
from dynamo_subclass_fix.diagnosis.combining import combine


@pytest.fixture
def stored():
    """A report as the first release wrote it. Never edit the file: it stands for those that users keep."""
    return json.loads((Path(__file__).parent / "report_version_1.json").read_text())


def holds(written, promised):
    if isinstance(promised, dict):
        return all(key in written and holds(written[key], value) for key, value in promised.items())
    if isinstance(promised, list):
        return len(written) == len(promised) and all(map(holds, written, promised))
    return written == promised


def test_version_1_is_read_and_all_its_keys_are_still_written(stored):
    written = json.loads(json.dumps(Report.from_dict(stored).to_dict()))
    assert isinstance(written["verdict"], str)
    for key in ("verdict", "exit_status", "rank", "stock"):  # Prose, and the keys that `explain` adds.
        del stored[key]
    assert holds(written, stored)


def test_keys_of_a_later_release_are_passed_over(stored):
    before = Report.from_dict(stored)
    stored["novelty"] = stored["breaks"][0]["novelty"] = 1
    assert Report.from_dict(stored) == before


@pytest.mark.parametrize(("wrong", "complaint"), [({"version": 2}, "not 2"), ({"version": 1}, "lacks the key")])
def test_what_is_no_report_is_refused(wrong, complaint):
    with pytest.raises(ValueError, match=complaint):
        Report.from_dict(wrong)


def test_the_text(stored):
    assert_expected_inline(
        str(Report.from_dict(stored)),
        """\
4 graphs and 2 breaks from 2 causes; 1 function not compiled in full; 1 recompilation; DDP cuts a graph into 3 pieces.

Graph breaks, worst first
  /project/train.py:41 in forward: sends code to eager, met 24 times
      hidden = layer(hidden)
    inside kernels/ops.py:12 in dequantize
      address = weight.data_ptr()
    Why: `data_ptr()` reads a raw pointer.
    What to do: Put `@dynamo_subclass_fix.opaque(like=...)` on `dequantize` to make it one operator
    in the graph.

  /project/train.py:58 in step: splits the graph, met once
      scale = loss.item()
    Why: `item()`, `float()` or `int()` copies a tensor's value into Python.
    What to do: Keep the value as a tensor, or set
    `torch._dynamo.config.capture_scalar_outputs = True`.

Not compiled
  /project/train.py:38 in forward: runs eagerly from here
    Why: the break at ops.py:12 is inside a loop.
    What to do: Remove that break.

Recompilations
  /project/train.py:55 in step: recompiled once
      failed guard: tensor 'x' size mismatch at index 0. expected 8, actual 5
    Why: an input's shape or strides changed.
    What to do: Pad to one shape.

Splits made by DDP
  /project/train.py:55 in step: 3 pieces, for buckets of 25 MB; 1 bucket extended
    These are not graph breaks. DDP cuts a traced graph at its gradient buckets so that
    communication overlaps the backward pass. `torch._dynamo.config.optimize_ddp = False` keeps it
    whole, at the cost of that overlap. The warning "Some buckets were extended" is harmless: a
    piece that would have had no output took a few more operators. It matters only if too few pieces
    are left for communication to overlap.

Patches
  used: subclass-tracing
  off: deferred-output (named in DYNAMO_SUBCLASS_FIX_SKIP)""",
    )


def test_the_comparison(stored):
    assert_expected_inline(
        text.render(Report(graphs=1), text.Style(80), stock=Report.from_dict(stored)),
        """\
One graph and no breaks.

Compared with stock torch
  stock torch                           | with the patches
  ------------------------------------- | -------------------------------------
  4 graphs and 2 breaks from 2 causes;  | One graph and no breaks.
  1 function not compiled in full; 1    |
  recompilation; DDP cuts a graph into  |
  3 pieces.                             |
  - `data_ptr()` reads a raw pointer    |
      kernels/ops.py:12                 |
  - `item()`, `float()` or `int()`      |
    copies a tensor's value into Python |
      /project/train.py:58              |""",
    )


def test_workers_that_agree_are_reported_once(stored):
    report = Report.from_dict(stored)
    assert combine([report, Report(), Report.from_dict(stored)]) == dataclasses.replace(report, processes=2)


def test_a_break_in_any_worker_spoils_the_verdict(stored):
    combined = combine([Report(graphs=1), Report.from_dict(stored), Report(graphs=1)])
    assert (combined.graphs, len(combined.breaks), combined.one_graph) == (4, 2, False)
