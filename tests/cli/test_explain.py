import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dynamo_subclass_fix.cli.main import main
from dynamo_subclass_fix.diagnosis import Report
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT, needs_torch, run_python

pytestmark = needs_torch(2, 4, "cannot be watched")

ONE_BREAK = """
    import os, sys, torch
    def step(x):
        x = x + 1
        print("inside", flush=True)
        return x * 2
    torch.compile(step, backend="eager")(torch.ones(3))
"""
DDP = """
    import os, torch, torch.distributed as dist
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
        def forward(self, x):
            return self.layers(x)
    dist.init_process_group("gloo")
    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    torch.nn.parallel.DistributedDataParallel(compiled, bucket_cap_mb=1)(torch.ones(2, 512)).sum().backward()
    dist.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]


def stored(name="report.json"):
    return json.loads(Path(name).read_text())


@pytest.fixture
def pretender(script):
    """A program that leaves the recording of a compilation, so that the parent's part is tested without torch."""
    sample = Path(__file__).parent.parent / "diagnosis" / "report_version_1.json"
    return script(f"""
        import os, shutil, sys
        if os.environ.get("DYNAMO_SUBCLASS_FIX") == "off" or "--always" in sys.argv:
            shutil.copy({str(sample)!r}, os.environ["_DYNAMO_SUBCLASS_FIX_RECORDINGS"])
        print("mode", os.environ.get("DYNAMO_SUBCLASS_FIX"))
        sys.exit(int(sys.argv[1]))
    """)


def test_the_report_outlives_a_program_that_ends_without_cleaning_up(script, capfd):
    name = script(ONE_BREAK + "    os._exit(5)")
    assert main(["explain", "--json", "report.json", name]) == 5
    assert capfd.readouterr().out.startswith("inside\n\n2 graphs and 1 break from 1 cause.\n")
    report = stored()
    assert (report["version"], report["graphs"], report["recompiles"], report["exit_status"]) == (1, 2, [], 5)
    (found,) = report["breaks"]
    assert (found["file"], found["line"], found["count"]) == (os.path.abspath(name), 4, 1)
    assert found["reason"] == "printing cannot be part of a graph"
    assert "is_compiling" in found["advice"]
    assert report["torch_version"] == torch.__version__


@pytest.mark.parametrize(("limit", "own_status", "status"), [(2, 0, 0), (1, 0, 1), (0, 0, 1), (1, 9, 9)])
def test_max_breaks_fails_a_job_but_hides_no_status(pretender, capfd, limit, own_status, status):
    assert main(["explain", "--max-breaks", str(limit), pretender, str(own_status), "--always"]) == status
    assert (f"2 breaks found, but --max-breaks allows {limit}." in capfd.readouterr().out) == (limit < 2)


def test_max_breaks_fails_where_the_compiler_cannot_be_watched(script, capfd):
    script("", "torch/__init__.py")
    script("", "torch/_dynamo.py")
    assert main(["explain", "--max-breaks", "0", script("import torch._dynamo; print('went on')")]) == 1
    assert capfd.readouterr().out.startswith("went on\n\nNo verdict: ImportError")


def test_compare_keeps_the_stock_run_out_of_the_output_and_the_status(pretender, capfd):
    assert main(["explain", "--compare", "--max-breaks", "0", "--json", "report.json", pretender, "0"]) == 0
    output = capfd.readouterr()
    assert output.out.startswith("mode None\n\nNothing was compiled.\n")
    assert "mode off" in output.err
    assert "| with the patches" in output.out
    assert (len(stored()["stock"]["breaks"]), stored()["breaks"]) == (2, [])


def test_ranks_write_whole_reports_and_files_of_their_own(pretender):
    command = [sys.executable, "-m", "dynamo_subclass_fix", "explain", "--json", "report.json", pretender]
    with open("log", "a") as log:
        ranks = [
            subprocess.Popen(
                [*command, "0", *["--always"] * rank],
                env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"},
                stdout=log,
            )
            for rank in range(2)
        ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert not Path("report.json").exists()
    for rank in range(2):
        report = stored(f"report.rank{rank}.json")
        assert (report["rank"], len(report["breaks"])) == (rank, 2 * rank)
        assert f"Rank {rank}: {Report.from_dict(report)}\n" in Path("log").read_text()


def test_compare_inside_torchrun_is_refused_with_the_way_round(pretender, monkeypatch, capfd):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}.items():
        monkeypatch.setenv(name, value)
    assert main(["explain", "--compare", pretender, "0"]) == 2
    assert "explain --compare -m torch.distributed.run" in capfd.readouterr().err


def test_a_report_that_cannot_be_stored_after_all_is_still_shown(script, capfd):
    os.mkdir("reports")
    assert main(["explain", "--json", "reports/report.json", script("import os; os.rmdir('reports')")]) == 2
    output = capfd.readouterr()
    assert "Nothing was compiled." in output.out
    assert "cannot write the report" in output.err


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_and_a_pipe_does_not(script, no_color, coloured):
    words = ["-m", "dynamo_subclass_fix", "explain", script("")]
    assert "\x1b" not in run_python(*words).stdout
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        environment = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
        subprocess.run([sys.executable, *words], stdout=stdout, env=environment, check=True)
        assert (b"\x1b[" in shown.read(4096)) == coloured


def test_compare_shows_a_subclass_break_beside_one_graph(script, capfd):
    name = script("""
        import torch, dynamo_subclass_fix
        class Scaled(torch.nn.Parameter):
            def __matmul__(self, other):
                return (self.data * self.scale) @ other
        weight = Scaled(torch.ones(3))
        weight.scale = 2
        with dynamo_subclass_fix.disabled():
            torch.compile(lambda x: x * x.sum().item(), backend="eager")(torch.ones(3))
        print(torch.compile(lambda x: print(weight @ x), backend="eager", fullgraph=True)(torch.ones(3)))
    """)
    assert main(["explain", "--compare", "--json", "report.json", name]) == 0
    report = stored()
    assert (report["one_graph"], report["stock"]["one_graph"], report["stock"]["exit_status"]) == (True, False, 1)
    assert {"subclass-tracing", "deferred-output"} <= {patch["name"] for patch in report["patches"] if patch["used"]}
    assert {patch["reason"] for patch in report["stock"]["patches"]} == {"DYNAMO_SUBCLASS_FIX=off"}
    output = capfd.readouterr().out
    assert "On stock torch the program exited with status 1" in output
    assert "under `disabled()` or after `revert()` is left out" in output


@pytest.mark.slow
def test_under_torchrun(script):
    words = [*TORCHRUN, "-m", "dynamo_subclass_fix", "explain", "--json", "report.json", script(DDP)]
    done = run_python(*words, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert f"Rank {rank}: One graph and no breaks; DDP cuts it into 3 pieces." in done.stdout
        assert stored(f"report.rank{rank}.json")["breaks"] == []


@pytest.mark.slow
def test_around_torchrun(script, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert main(["explain", "--json", "report.json", *TORCHRUN, script(DDP)]) == 0
    report = stored()
    assert (report["one_graph"], report["processes"], len(report["ddp_splits"])) == (True, 2, 1)


@pytest.mark.slow
@pytest.mark.skipif(RELEASE >= (2, 7), reason="stock torch traces Params4bit")
def test_compare_on_the_qlora_example(script, capfd):
    pytest.importorskip("bitsandbytes", minversion="0.46")
    pytest.importorskip("peft")
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    from qlora_models import base_model

    base_model(None).save_pretrained("model")
    characters = tokenizers.models.BPE({chr(code): code for code in range(128)}, merges=[], unk_token="?")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(characters)).save_pretrained("model")
    example = [str(ROOT / "examples" / "qlora.py"), "--model=model", "--steps=2", "--tokens=8", "--backend=aot_eager"]
    assert main(["explain", "--compare", "--json", "report.json", *example]) == 0
    assert stored()["one_graph"]
    assert "tensor-subclass" in {found["cause"] for found in stored()["stock"]["breaks"]}
    assert "| One graph and no breaks." in capfd.readouterr().out


def test_program_that_fails_after_one_graph_is_not_called_one_graph(script, capfd):
    program = script("""
        import torch
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
        raise KeyError
    """)
    assert main(["explain", "--json", "report.json", program]) == 1
    assert "The program failed. Until then: 1 graph and no breaks." in capfd.readouterr().out
    report = Report.from_dict(stored())
    assert (report.program_failed, report.one_graph) == (True, False)
