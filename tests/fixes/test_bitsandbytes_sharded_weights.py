"""examples/sharded_qlora.py under torchrun."""

import re

import pytest
import torch

from harness import ROOT, needs_torch, run_on_ranks

pytest.importorskip("bitsandbytes", minversion="0.48")  # Older CPU kernels take no floating storage.
pytest.importorskip("peft")
CAN_RUN_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
slow = pytest.mark.slow


@needs_torch(2, 6, "the example is not run")
@pytest.mark.parametrize(
    ("ranks", "version", "options"),
    [
        (2, 2 if CAN_RUN_FSDP2 else 1, []),
        pytest.param(4, 1, ["--checkpointing"], marks=slow),
        pytest.param(4, 2, ["--checkpointing"], marks=slow),
    ],
)
def test_ranks_share_the_weights_and_match_one_process(ranks, version, options):
    if version == 2 and not CAN_RUN_FSDP2:
        pytest.skip("FSDP2 does not run on a CPU")
    done = run_on_ranks(ranks, ROOT / "examples" / "sharded_qlora.py", "--fsdp", version, "--steps", 2, *options)
    assert done.returncode == 0, done.stderr
    whole, *shares = map(int, re.findall(r"\d+", re.search(r"packed bytes: .*", done.stdout)[0]))
    assert (len(shares), sum(shares)) == (ranks, whole)
    assert max(shares) < 1.5 * whole / ranks
    assert re.search(r"graphs: [12], graph breaks: 0", done.stdout)
    differences = [float(number) for number in re.findall(r" by (\S+)", done.stdout)]
    assert (len(differences), max(differences) < 1e-5) == (4, True)
