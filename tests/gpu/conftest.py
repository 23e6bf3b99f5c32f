import pytest
import torch

from harness import assert_same_picture, describe

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]

SETTINGS = {
    "aot_eager": {"backend": "aot_eager"},
    "inductor": {},
    "cuda_graphs": {"mode": "reduce-overhead"},
    # As releases up to 2.8 do it: a graph is captured whole or not at all.
    "whole_cuda_graphs": {"options": {"triton.cudagraphs": True, "graph_partition": False}},
}
#: A CUDA graph is warmed up by one call, recorded by the second, and replayed from the third on.
CALLS = 4


@pytest.fixture(params=SETTINGS)
def settings(request):
    if "options" in SETTINGS[request.param] and "graph_partition" not in torch._inductor.list_options():
        pytest.skip("this release captures only whole graphs")
    return SETTINGS[request.param]


@pytest.fixture
def same_as_eager(settings):
    """`case(compile)` returns a step, which is called several times. Each result is compared with eager's."""

    def results(case, compile):
        torch.manual_seed(0)
        step, pictures = case(compile), []
        for _ in range(CALLS):
            torch.compiler.cudagraph_mark_step_begin()
            pictures.append(describe(step()))  # The next replay overwrites the result itself.
        return pictures

    def check(case, graphs=1):
        want = results(case, lambda program: program)
        got = results(case, lambda program: torch.compile(program, fullgraph=True, **settings))
        assert_same_picture(got, want)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs

    return check


@pytest.fixture
def replays(monkeypatch):
    """Gains an entry whenever a CUDA graph is replayed."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(None), replay(graph))[1])
    return replayed


@pytest.fixture
def captures(settings):
    return "mode" in settings or "options" in settings
