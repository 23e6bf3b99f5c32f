"""What `run` and `explain` share. These programs import no torch, so each takes a moment."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dynamo_subclass_fix.cli.main import main
from harness import needs_torch, run_python

WATCHABLE = needs_torch(2, 4, "cannot be watched")
COMMANDS = ["run", pytest.param("explain", marks=WATCHABLE)]
TOOL = ("-m", "dynamo_subclass_fix")
INTROSPECTION = """
    import sys, __main__
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, vars(__main__) is globals())
    print(sys.flags.optimize, sys.warnoptions, sys._xoptions, sys.stdout.write_through, "torch" in sys.modules)
    raise SystemExit(7)
"""


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "words",
    [["app/main.py", "--json", "-m", "--", "-h", "a b"], ["-m", "app.main", "--help"], ["-m", "app"], ["app"]],
    ids=["script", "module", "package", "folder"],
)
def test_the_program_runs_as_python_would_run_it(script, command, words):
    script(INTROSPECTION, "app/main.py")
    script(INTROSPECTION, "app/__main__.py")
    script("print('imported')", "app/__init__.py")
    options = ["-u", "-O", "-Wignore", "-Xint_max_str_digits=0", "-Xno_debug_ranges"]
    plain, launched = run_python(*options, *words), run_python(*options, *TOOL, command, *words)
    assert (plain.returncode, launched.returncode, launched.stderr) == (7, 7, "")
    assert launched.stdout.partition("\nNothing was compiled.")[0] == plain.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_a_traceback_is_pythons_own(script, command):
    name = script("def fail(): raise KeyError('lost')\nfail()")
    plain, launched = run_python(name), run_python(*TOOL, command, name)
    assert (launched.returncode, launched.stderr) == (1, plain.stderr)


def test_the_patches_are_on_in_every_kind_of_worker(script):
    name = script("""
        import multiprocessing, subprocess, sys
        ASK = "import sys; print('dynamo_subclass_fix' in sys.modules, flush=True)"
        def ask():
            exec(ASK)
        if __name__ == "__main__":
            ask()
            subprocess.run([sys.executable, "-c", ASK])
            for method in ("spawn", "forkserver", "fork"):
                worker = multiprocessing.get_context(method).Process(target=ask)
                worker.start()
                worker.join()
    """)
    assert run_python(name).stdout.split() == ["False"] * 5
    assert run_python(*TOOL, "run", name).stdout.split() == ["True"] * 5


def test_another_environments_python_is_left_alone(script):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    script("import sys; print('dynamo_subclass_fix' in sys.modules)", "ask.py")
    done = run_python(*TOOL, "run", script("import subprocess; subprocess.run(['other/bin/python', 'ask.py'])"))
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_the_users_sitecustomize_still_runs(script):
    script("GREETING = 'hello'", "site/sitecustomize.py")
    path = os.pathsep.join(filter(None, [os.path.abspath("site"), os.environ.get("PYTHONPATH")]))
    done = run_python(*TOOL, "run", script("import sitecustomize; print(sitecustomize.GREETING)"), PYTHONPATH=path)
    assert (done.stdout, done.stderr) == ("hello\n", "")


@WATCHABLE
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to-explain", "to-the-group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once_and_the_report_is_written(script, send, number):
    name = script(f"""
        import os, signal, time
        received = []
        signal.signal({number}, lambda *_: received.append(1))
        print("ready", flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(0.5)
        print("received", len(received), flush=True)
        signal.signal({number}, signal.SIG_DFL)
        os.kill(os.getpid(), {number})
    """)
    command = [sys.executable, *TOOL, "explain", "--json", "report.json", name]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # Background jobs inherit an ignored SIGINT.
    ) as explain:
        assert explain.stdout.readline() == "ready\n"
        send(explain.pid, number)
        output = explain.communicate(timeout=60)[0]
    assert output.startswith("received 1\n\nNothing was compiled.")
    assert explain.returncode == json.loads(Path("report.json").read_text())["exit_status"] == -number


@WATCHABLE
@pytest.mark.parametrize(
    ("prelude", "interrupt", "signals"),
    [
        ("os.setpgrp()", signal.SIG_DFL, [(os.killpg, signal.SIGINT)]),
        ("", signal.SIG_IGN, [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]),
        ("signal.signal(signal.SIGINT, signal.SIG_DFL)", signal.SIG_IGN, [(os.kill, signal.SIGINT)]),
        pytest.param(
            "",
            signal.SIG_DFL,
            [(os.kill, signal.SIGKILL)],
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent"),
        ),
    ],
    ids=["own group", "ignored first", "no longer ignored", "killed"],
)
def test_a_signal_that_would_end_the_program_under_python_ends_it(script, prelude, interrupt, signals):
    name = script(f"import os, signal, time\n{prelude}\nprint('ready', flush=True)\ntime.sleep(30)\nprint('woke')")

    def start_as_a_job():
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, interrupt)

    command = [sys.executable, *TOOL, "explain", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=start_as_a_job) as explain:
        assert explain.stdout.readline() == "ready\n"
        for send, number in signals:
            time.sleep(0.5)
            send(explain.pid, number)
        assert "woke" not in explain.communicate(timeout=60)[0]
    assert explain.returncode == -signals[-1][1]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run"], "no program given"),
        (["run", "absent.py"], "absent.py: no such file"),
        (["run", "--fast", "program.py"], "--fast"),
        (["run", "-m", "absent"], "absent: no such module"),
        (["run", "-m", "json.absent"], "json.absent: no such module"),
        (["run", "-m", "program.part"], "no such module"),
        (["run", "-m", ".program"], "not a module's name"),
        (["run", "-m", "email"], "without __main__.py"),
        (["run", "."], "__main__.py"),
        (["explain", "absent.py"], "absent.py: no such file"),
        (["explain", "--json"], "expected one argument"),
        (["explain", "--max-breaks", "-1", "program.py"], "--max-breaks"),
        (["explain", "--max-breaks", "few", "program.py"], "'few'"),
        *(
            pytest.param(["explain", "--json", path, "program.py", "data.txt"], complaint, marks=WATCHABLE)
            for path, complaint in [
                ("absent/report.json", "No such file or directory"),
                ("data.txt/report.json", "Not a directory"),
                (".", "not a file's name"),
                ("", "not a file's name"),
                ("program.py", "would replace"),
                ("data.txt", "would replace"),
            ]
        ),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_before_the_program_starts(script, capfd, words, complaint):
    script("print('started')")
    script("precious", "data.txt")
    before = {file: file.read_text() for file in Path().iterdir()}
    assert main(words) == 2
    output = capfd.readouterr()
    assert output.out == ""
    assert len(output.err.splitlines()) == 1
    assert complaint in output.err
    assert {file: file.read_text() for file in Path().iterdir()} == before
