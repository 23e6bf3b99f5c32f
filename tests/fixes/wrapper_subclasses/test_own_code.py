"""A wrapper's own code runs while compiling. What it reads is guarded, and what it would write breaks the graph."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from subclass_zoo import plain
from wrapper_zoo import Boxed, with_factor

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler, needs_torch

GAIN = 1.0
log = logging.getLogger("tests.own_code")


class Slotted:
    __slots__ = ("gain",)


def in_global():
    def change(value):
        global GAIN
        GAIN = value

    return lambda self: GAIN, change


def in_closure():
    gain = None

    def change(value):
        nonlocal gain
        gain = value

    return lambda self: gain, change


def in_attribute(make):
    owner = make()
    return lambda self: owner.gain, lambda value: setattr(owner, "gain", value)


def in_item(make):
    table = make()
    return lambda self: float(table[0]), lambda value: table.__setitem__(0, value)


def in_constant_key():
    table = {}
    return lambda self: table.get("gain", 2.0), lambda value: value == 2 or table.update(gain=value)


def in_absent_attribute():
    owner = types.SimpleNamespace()
    return lambda self: getattr(owner, "gain", 2.0), lambda value: value == 2 or setattr(owner, "gain", value)


def in_computed_name():
    owner = types.SimpleNamespace()
    return lambda self: getattr(owner, type(self).__name__), lambda value: setattr(owner, "Varied", value)


def in_context_variable():
    variable = contextvars.ContextVar("gain")
    return lambda self: variable.get(), variable.set


def in_environment():
    return lambda self: float(os.getenv("OWN_CODE_GAIN")), lambda value: os.environ.update(OWN_CODE_GAIN=str(value))


def in_table(write):
    table = torch.zeros(())
    return lambda self: table, lambda value: write(table).fill_(value)


def in_log_level():
    return lambda self: 2.0 + log.isEnabledFor(logging.INFO), lambda value: log.setLevel(30 if value == 2 else 10)


@dataclasses.dataclass
class Record:
    gain: float = 0.0


def in_record_as_a_dict():
    record = Record()
    return lambda self: sum(dataclasses.asdict(record).values()), lambda value: setattr(record, "gain", value)


def in_event():
    event = threading.Event()
    return lambda self: 2.0 + event.is_set(), lambda value: value == 2 or event.set()


def in_cache():
    record = Record()
    gain = functools.cache(lambda: record.gain)
    return lambda self: gain(), lambda value: (setattr(record, "gain", value), gain.cache_clear(), gain())


SETTINGS = {
    "record as a dict": in_record_as_a_dict,
    "event": in_event,
    "cleared cache": in_cache,
    "global": in_global,
    "closure": in_closure,
    "class attribute": functools.partial(in_attribute, lambda: type("Settings", (), {})),
    "module attribute": functools.partial(in_attribute, lambda: types.ModuleType("settings")),
    "layer's attribute": functools.partial(in_attribute, torch.nn.Module),
    "slot": functools.partial(in_attribute, Slotted),
    "thread local": functools.partial(in_attribute, threading.local),
    "constant key": in_constant_key,
    "dict": functools.partial(in_item, dict),
    "list": functools.partial(in_item, lambda: [0]),
    "user dict": functools.partial(in_item, collections.UserDict),
    "array": functools.partial(in_item, lambda: numpy.zeros(1)),
    "absent attribute": in_absent_attribute,
    "computed name": in_computed_name,
    "context variable": in_context_variable,
    "environment": in_environment,
    "tensor": functools.partial(in_table, lambda table: table),
    "tensor's data": functools.partial(in_table, lambda table: table.data),
    "log level": in_log_level,
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_change_of_what_the_handler_reads_costs_one_more_graph(same_as_eager, setting):
    def case(compile):
        (factor, change), run, seen = setting(), compile(lambda x: x.sin()), []
        x = with_factor(factor)(plain())
        for value in (2.0, 3.0):
            change(value)
            seen += [run(x), run(x)]
        return seen

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("name", ["global", "closure", "class attribute", "constant key", "dict", "tensor"])
def test_setting_that_the_compiled_code_changes_is_seen(same_as_eager, name):
    def case(compile):
        factor, change = SETTINGS[name]()
        change(2.0)

        def program(x):
            before = x.sin()
            change(3.0)
            return before, x.sin()

        return compile(program)(with_factor(factor)(plain()))

    same_as_eager(case, graphs=None)


def test_setting_on_a_line_that_does_not_run_costs_no_graph(same_as_eager):
    def case(compile):
        settings = types.SimpleNamespace(verbose=False, calls=0)

        def factor(self):
            if settings.verbose:
                print(settings.calls)
            return 2.0

        run, x = compile(lambda x: x.sin()), with_factor(factor)(plain())
        return [run(x) for settings.calls in range(3)]

    same_as_eager(case)


def test_setting_of_torchs_own_is_guarded(same_as_eager):
    def case(compile):
        run, seen = compile(lambda x: x.sin()), []
        x = with_factor(lambda self: 2.0 + torch._inductor.config.coordinate_descent_tuning)(plain())
        for flag in (False, True):
            with torch._inductor.config.patch(coordinate_descent_tuning=flag):
                seen.append(run(x))
        return seen

    same_as_eager(case, graphs=2)


def test_other_keys_attributes_and_branches_cost_no_graph(same_as_eager):
    def case(compile):
        options, arguments = {"gain": 2.0, "step": 0}, types.SimpleNamespace(step=0, is_random=False)

        def factor(self):
            noise = random.random() if arguments.is_random else 0.5
            return options["gain"] + options.get("bias", 0) + getattr(arguments, "shift", 1) + noise

        run, x = compile(lambda x: x.sin()), with_factor(factor)(plain())
        return [run(x) for options["step"], arguments.step in enumerate(range(3))]

    same_as_eager(case)


def test_rule_that_is_registered_later_is_used(same_as_eager):
    def case(compile):
        class Scaled(TraceableTensor):
            codes: torch.Tensor

            def dense(self):
                return self.codes * 2

        w, x = Scaled(plain()), plain()
        run = compile(lambda x: F.linear(x, w))
        first = run(x)
        Scaled.implements(F.linear)(lambda x, w: F.linear(x.round(), w.dense()))
        return first, run(x)

    same_as_eager(case, graphs=2)


@pytest.mark.parametrize("order", [(None, 3.0), (3.0, None)])
def test_attribute_that_is_not_flattened_is_seen(same_as_eager, order):
    def case(compile):
        cls, run, seen = with_factor(lambda self: self.gain, gain=2.0), compile(lambda x: x.sin()), []
        for gain in order:
            x = cls(plain())
            vars(x).update({} if gain is None else {"gain": gain})
            seen.append(run(x))
        return seen

    same_as_eager(case, graphs=None)


EFFECTS = {
    "count": lambda self, state: state.update(count=state["count"] + 1),
    "append": lambda self, state: state["list"].append(1),
    "first call": lambda self, state: state.setdefault("has run", True),
    "metadata": lambda self, state: self.label.append(1),
    "own attribute": lambda self, state: setattr(self, "last", self.inner * 2),
    "table": lambda self, state: state["table"][0].add_(1),
    "print": lambda self, state: print("used"),
    "log": lambda self, state: log.error("used"),
    "random": lambda self, state: state["list"].append(random.random()),
    "iterator": lambda self, state: state["list"].append(next(state["ticks"])),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_effect_happens_as_often_as_in_eager(same_as_eager, capsys, caplog, effect):
    def case(compile):
        random.seed(0)
        caplog.clear()
        state = {"count": 0, "list": [], "table": torch.zeros(2)}
        state.update({"ticks": itertools.count()} if effect is EFFECTS["iterator"] else {})
        x = with_factor(lambda self: [effect(self, state), 2.0][1])(plain(), [])
        run = compile(lambda x: x.sin() + 1)
        results, messages = [run(x) for _ in range(3)], [r.msg for r in caplog.records if r.name == log.name]
        state.pop("ticks", None)
        return results, x, state, capsys.readouterr().out, messages, random.random()

    same_as_eager(case, graphs=None)


def test_effect_is_named_under_fullgraph_and_leaves_no_trace():
    calls = []
    x = with_factor(lambda self: calls.append(1) or 2.0)(plain())
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"(?s)wrapper-effect.*a Varied changes `calls`"):
        Compiler()(lambda x: x.sin())(x)
    assert calls == []


def test_cache_of_tensors_is_never_filled_with_fakes(same_as_eager):
    def case(compile):
        table = functools.lru_cache(lambda: torch.full((), 2.0))
        x = with_factor(lambda self: table())(plain())
        return compile(lambda x: x.sin())(x), table()

    same_as_eager(case, graphs=None)


def test_effect_in_the_backward_pass_alone_happens_at_each_step(same_as_eager):
    def case(compile):
        calls = []
        x = with_factor(lambda self: calls.append(1) or 2.0)(plain()).requires_grad_()
        run = compile(lambda x: x.cos().sum())
        for _ in range(3):
            run(x).backward()
        return x.grad, calls

    same_as_eager(case, graphs=None)


def test_setting_that_changes_between_the_passes_is_refused():
    factor, change = in_closure()
    change(2.0)
    loss = Compiler()(lambda x: x.cos().sum())(with_factor(factor)(plain()).requires_grad_())
    change(3.0)
    with pytest.raises(RuntimeError, match="dynamo_subclass_fix: .* between the forward and the backward pass"):
        loss.backward()


@pytest.mark.parametrize("factor", [lambda self: GAIN, lambda self: print(end="") or 1.0], ids=["guarded", "stopped"])
def test_another_tracer_sees_the_handler_and_stays_on(factor):
    events, before = collections.Counter(), sys.gettrace()

    def tracer(frame, event, argument):
        if frame.f_code is Boxed.__torch_dispatch__.__code__:
            events[event] += 1
            return tracer
        return None

    run, x = Compiler(fullgraph=False)(lambda x: x.sin()), with_factor(factor)(plain())
    sys.settrace(tracer)
    try:
        run(x)
        after = sys.gettrace()
    finally:
        sys.settrace(before)
    assert after is tracer
    assert events["line"] > events["call"] == events["return"] > 0


@needs_torch(2, 5, "torch itself keeps it")
def test_guard_keeps_no_wrapper_alive():
    run, x = Compiler()(lambda x: x.sin()), Boxed(plain())
    run(x)
    alive = weakref.ref(x.inner)
    del x
    gc.collect()
    assert alive() is None


def test_handler_may_call_a_function_that_is_compiled_on_its_own(same_result):
    doubled = torch.compile(lambda inner: inner.abs().max() * 2, backend="aot_eager")
    cls = with_factor(lambda self: doubled(self.inner))
    same_result(lambda x: x.sin() + 1, lambda: cls(plain()), calls=2)
