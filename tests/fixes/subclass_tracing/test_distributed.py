from pathlib import Path

from harness import run_python

WAYS = ["ddp_outside", "ddp_inside_with_small_buckets", "fsdp_around_frozen_weights"]


def test_two_ranks_match_one_process():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    script = Path(__file__).with_name("distributed_training.py")
    done = run_python(*launcher, "--local-addr=127.0.0.1", script, *WAYS, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    # Some releases of gloo write to the same stream.
    assert {way: done.stdout.count(f"{way} matches\n") for way in WAYS} == dict.fromkeys(WAYS, 2)
