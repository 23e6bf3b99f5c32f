import contextlib
import logging
import os
import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness import Compiler

log = logging.getLogger("tests.deferred")


@pytest.fixture(autouse=True)
def info_level():
    log.setLevel(logging.INFO)
    yield
    log.setLevel(logging.NOTSET)


@pytest.mark.parametrize("stacklevel", [1, 2, 3])
def test_warning_is_blamed_on_eagers_line(same_output, stacklevel):
    def deprecated(x):
        warnings.warn(f"got {x}", RuntimeWarning, stacklevel)
        return x + 1

    def program(x):
        warnings.warn(
            RuntimeWarning("an instance"),
            stacklevel=min(stacklevel, 2),
        )
        return deprecated(x * 2)

    same_output(program)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="`skip_file_prefixes` is new in Python 3.12")
def test_warning_is_blamed_on_the_first_file_that_is_not_skipped(same_output):
    prefix = os.path.splitext(__file__)[0]

    def program(x):
        warnings.warn("careful", RuntimeWarning, stacklevel=1, skip_file_prefixes=(prefix,))
        return x + 1

    same_output(program)


@pytest.mark.inductor
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_record_outlives_the_next_replay_of_a_cuda_graph(caplog):
    def program(x):
        log.info("%s", x + 1)
        return x * 2

    run = torch.compile(program, fullgraph=True, mode="reduce-overhead")
    for step in range(5):
        run(torch.full((2,), step, device="cuda"))
    assert [record.args[0].tolist() for record in caplog.records if record.name == log.name] == [
        [step + 1] * 2 for step in range(5)
    ]


def test_frame_resumed_after_a_break_keeps_its_name_and_caller(same_output, switched_on):
    def program(x):
        x = x + 1
        torch._dynamo.graph_break()
        x = x + 1
        log.info("here")
        log.info("there", stacklevel=2)
        return x + 1

    assert len(same_output(program, fullgraph=False)) == 2


def test_filters_apply_on_each_call():
    def program(x):
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return x + 1

    run, x = Compiler()(program), torch.zeros(1)
    with pytest.warns(RuntimeWarning, match="careful"):
        run(x)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        run(x), run(x)
        assert len(seen) == 1
        warnings.filterwarnings("error", module=__name__)
        with pytest.raises(RuntimeWarning, match="careful"):
            run(x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_warning_that_becomes_an_error_comes_before_the_write(switched_on, fullgraph):
    def program(x):
        step = torch.ones_like(x)
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return x.add_(step)

    run, x = Compiler(fullgraph=fullgraph)(program), torch.zeros(1)
    with pytest.warns(RuntimeWarning, match="careful"):
        run(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(torch._dynamo.exc.Unsupported if fullgraph else RuntimeWarning):
            run(x)
    assert x.item() == 1


def test_warning_inside_finally_or_torchs_own_managers_is_deferred(same_output):
    def program(x):
        try:
            with torch.no_grad():
                warnings.warn("careful", RuntimeWarning, stacklevel=1)
        finally:
            x = x + 1
        return x

    same_output(program)


def _warn(x):
    warnings.warn("careful", RuntimeWarning, stacklevel=1)
    return x + 1


def _caught(x):
    try:
        with torch.no_grad():
            return _warn(x)
    except RuntimeWarning:
        return x - 1


def _caught_by_anything(x):
    try:
        return _warn(x)
    except:  # noqa: E722
        return x - 1


@pytest.mark.parametrize("program", [_caught, _caught_by_anything])
def test_warning_that_the_program_may_catch_is_refused(refused, program):
    refused(program, "may catch or filter the warning")


def test_warning_that_the_program_suppresses_takes_eagers_path(switched_on):
    def program(x):
        with contextlib.suppress(RuntimeWarning):
            x = _warn(x)
        return x * 2

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert Compiler(fullgraph=False)(program)(torch.ones(1)).item() == 2


def test_every_way_to_reach_a_logger(same_output):
    class Prefixed(logging.LoggerAdapter):
        def process(self, message, kwargs):
            return f"[0] {message}", kwargs

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.log, self.say, self.adapter = log, log.warning, Prefixed(log, {})

        def forward(self, x):
            x = x + 1
            log.debug("hidden")
            self.log.info("sum %s of %d", x.sum(), 3)
            self.say("bound %(n)d", {"n": 1})
            self.adapter.error("adapted", extra={"step": 1})
            log.log(logging.CRITICAL, "by level")
            logging.warning("root")
            logging.getLogger("tests.deferred").info("by name")
            return x

    assert len(same_output(Model())) == 1


def test_level_changes_without_a_new_graph(transcript):
    def program(x):
        log.debug("detail")
        return x + 1

    compile = Compiler()
    run = compile(program)
    with transcript() as stream:
        for level in (logging.INFO, logging.DEBUG, logging.INFO):
            log.setLevel(level)
            run(torch.ones(1))
    assert stream.getvalue().count("detail") == 1
    assert len(compile.graphs) == 1


def test_is_enabled_for_follows_every_setting():
    child = log.getChild("child")
    run = Compiler()(lambda x: x + child.isEnabledFor(logging.INFO) + child.getEffectiveLevel())

    def check():
        assert run(torch.zeros(1)).item() == child.isEnabledFor(logging.INFO) + child.getEffectiveLevel()

    with contextlib.ExitStack() as undo:
        undo.callback(logging.disable, logging.NOTSET)
        undo.callback(child.setLevel, logging.NOTSET)
        check()
        log.setLevel(logging.ERROR)
        check()
        child.setLevel(logging.DEBUG)
        check()
        logging.disable(logging.INFO)
        check()


def test_silenced_call_is_left_out_until_its_level_is_enabled():
    def region(x):
        log.debug("inside %s", x)
        return x.sin()

    def program(x):
        return checkpoint(region, x, use_reentrant=False)

    run = Compiler()(program)
    assert run(torch.zeros(1)).item() == 0
    log.setLevel(logging.DEBUG)
    with pytest.raises(Exception, match="checkpoint"):
        run(torch.zeros(1))


def test_traceback_is_refused():
    def program(x):
        log.exception("failed")
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported, match="it logs a traceback"):
        Compiler()(program)(torch.ones(1))


def test_method_that_dynamo_is_told_to_ignore_stays_silent(transcript):
    config = torch._dynamo.config
    setting = next(
        (name for name in ("ignore_logging_functions", "ignore_logger_methods") if hasattr(config, name)), ""
    )
    if not setting:
        pytest.skip("this torch release cannot ignore logger methods")

    def program(x):
        log.info("ignored")
        return x + 1

    with config.patch({setting: {logging.Logger.info}}), transcript() as stream:
        Compiler()(program)(torch.ones(1))
    assert not stream.getvalue()
