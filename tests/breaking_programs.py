"""A program for each cause of a graph break, beside the program that results from following the advice."""

import copy
import ctypes
import logging
import os
import threading
import time
import warnings
import zlib
from typing import Callable, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config

import dynamo_subclass_fix

CASES = []


class Case(NamedTuple):
    cause: str
    #: Returns the program, and for each phrase of the advice the cured program or a context that cures the program.
    build: Callable
    #: The releases on which the program has this break, from the first to just before the second.
    since: tuple
    until: tuple


def case(cause, since=(2, 4), until=(999, 0)):
    return lambda build: CASES.append(Case(cause, build, since, until))


def deferring():
    return {"DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT=1": mock.patch.dict(os.environ, DYNAMO_SUBCLASS_FIX_DEFER_OUTPUT="1")}


def unless_compiling(program):
    """The cure for a program that returns `x * 2` and has a side effect."""

    def cured(x):
        if not torch.compiler.is_compiling():
            program(x)
        return x * 2

    return {"torch.compiler.is_compiling()": cured}


def as_opaque(function):
    return dynamo_subclass_fix.opaque(like=torch.empty_like)(function)


@case("explicit")
def explicit():
    def program(x):
        torch._dynamo.graph_break()  # breaks
        return x * 2

    return program, {"Remove the call": lambda x: x * 2}


@case("disabled-function")
def disabled_function():
    def double(x):
        return x * 2

    disabled, opaque = torch.compiler.disable(double), as_opaque(double)

    def program(x):
        return disabled(x) + 1  # breaks

    return program, {"Remove the decorator": lambda x: double(x) + 1, "opaque": lambda x: opaque(x) + 1}


@case("print")
def printing():
    def program(x):
        print("step")  # breaks
        return x * 2

    return program, {**deferring(), **unless_compiling(program)}


@case("logging")
def logger_method():
    logger = logging.getLogger("breaking_programs")

    def program(x):
        logger.info("step")  # breaks
        return x * 2

    return program, {**deferring(), **unless_compiling(program)}


@case("logging")
def logging_function():
    def program(x):
        logging.info("step")  # breaks
        return x * 2

    return program, {**deferring(), **unless_compiling(program)}


@case("warning")
def warning():
    def program(x):
        warnings.warn("step", stacklevel=1)  # breaks
        return x * 2

    return program, {**deferring(), **unless_compiling(program)}


@case("progress-bar")
def progress_bar():
    from tqdm import tqdm

    def program(x):
        for _ in tqdm(range(2)):  # breaks
            x = x * 2
        return x

    def cured(x):
        for _ in range(2) if torch.compiler.is_compiling() else tqdm(range(2)):
            x = x * 2
        return x

    return program, {**deferring(), "is_compiling()": cured}


@case("tensor-branch")
def branch():
    def program(x):
        if x.sum() > 0:  # breaks
            return x * 2
        return x - 1

    return program, {
        "torch.where": lambda x: torch.where(x.sum() > 0, x * 2, x - 1),
        "torch.cond": lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,)),
    }


@case("tensor-to-number")
def item():
    def program(x):
        return x * x.sum().item()  # breaks

    return program, {
        "as a tensor": lambda x: x * x.sum(),
        "capture_scalar_outputs = True": config.patch(capture_scalar_outputs=True),
    }


@case("tensor-to-list")
def to_list():
    def program(x):
        return x * sum(x.tolist())  # breaks

    return program, {"the tensor itself": lambda x: x * x.sum()}


@case("tensor-comparison")
def comparison():
    def program(x):
        return x * torch.equal(x, x.abs())  # breaks

    return program, {"(a == b).all()": lambda x: x * (x == x.abs()).all()}


@case("data-dependent-shape")
def boolean_mask():
    def program(x):
        return x[x > 1].sum()  # breaks

    return program, {
        "torch.where(mask, x, 0)": lambda x: torch.where(x > 1, x, 0).sum(),
        "capture_dynamic_output_shape_ops = True": config.patch(capture_dynamic_output_shape_ops=True),
    }


@case("tensor-slice", until=(2, 10))
def slice_by_tensor():
    def program(x):
        return x[: x.argmax()].sum()  # breaks

    return program, {"torch.arange(len(x)) < n": lambda x: (x * (torch.arange(len(x)) < x.argmax())).sum()}


@case("raw-pointer", until=(2, 7))
def pointer():
    def program(x):
        return x + x.data_ptr() % 2  # breaks

    opaque = as_opaque(program)
    return program, {"opaque(like=...)` on `program`": lambda x: opaque(x)}


@case("native-call")
def ctypes_call():
    absolute = ctypes.CDLL(None).abs

    def program(x):
        return x * absolute(-2)  # breaks

    opaque = as_opaque(program)
    return program, {"opaque(like=...)` on `program`": lambda x: opaque(x)}


@case("native-function")
def c_function():
    @torch.compiler.assume_constant_result
    def checksum():
        return zlib.crc32(b"a")

    def program(x):
        return x * (zlib.crc32(b"a") % 7)  # breaks

    return program, {"assume_constant_result": lambda x: x * (checksum() % 7)}


@case("skipped-function")
def skipped_function():
    from torch.utils.data import get_worker_info

    @torch.compiler.assume_constant_result
    def in_main_process():
        return get_worker_info() is None

    def program(x):
        return x * (2 if get_worker_info() is None else 3)  # breaks

    cures = {"assume_constant_result": lambda x: x * (2 if in_main_process() else 3), **unless_compiling(program)}
    if hasattr(torch._dynamo, "dont_skip_tracing"):
        traced = torch._dynamo.dont_skip_tracing(program)
        cures["dont_skip_tracing"] = lambda x: traced(x)
    return program, cures


@case("backward")
def backward():
    weight = torch.ones(3, requires_grad=True)

    def program(x):
        loss = (x * weight).sum()
        loss.backward()  # breaks
        return loss

    return program, {"Return the loss": lambda x: (x * weight).sum()}


@case("optimizer")
def optimizer():
    sgd = torch.optim.SGD([torch.ones(3, requires_grad=True)], lr=0.1)

    def program(x):
        sgd.step()  # breaks
        return x * 2

    return program, {"outside the compiled function": lambda x: x * 2}


@case("requires-grad")
def requires_grad():
    def program(x):
        return (x * 2).requires_grad_()  # breaks

    return program, {"torch.func.grad": lambda x: torch.func.grad(lambda x: (x * x).sum())(x)}


@case("parameter-construction", since=(2, 5))
def parameter():
    norm = nn.LayerNorm(3)

    def program(x):
        return nn.LayerNorm(3)(x)  # breaks

    return program, {"Build it once": lambda x: norm(x)}


@case("recurrent-module")
def recurrent():
    gru = nn.GRU(3, 2)

    def program(x):
        return gru(x[None])[0]  # breaks

    return program, {"allow_rnn = True": config.patch(allow_rnn=True)}


@case("numpy")
def numpy_function():
    import numpy as np

    def program(x):
        return torch.from_numpy(np.unwrap(x.numpy()))  # breaks

    opaque = as_opaque(program)
    return program, {"on `program`": lambda x: opaque(x)}


@case("random-state")
def seeding():
    def program(x):
        torch.manual_seed(0)  # breaks
        return x * 2

    return program, {"Seed outside": lambda x: x * 2}


@case("deepcopy")
def deepcopy():
    def program(x):
        return copy.deepcopy(x) * 2  # breaks

    return program, {"x.detach().clone()": lambda x: x.detach().clone() * 2}


@case("clock")
def clock():
    def program(x):
        time.perf_counter()  # breaks
        return x * 2

    return program, unless_compiling(program)


@case("file-access")
def file_access():
    def program(x):
        os.path.exists("stop")  # breaks
        return x * 2

    return program, unless_compiling(program)


@case("tensor-to-text")
def text():
    def program(x):
        str(x)  # breaks
        return x * 2

    return program, unless_compiling(program)


@case("context-manager")
def context_manager():
    lock = threading.Lock()

    def program(x):
        with lock:  # breaks
            return x * 2

    return program, {"Enter it outside": lambda x: x * 2}


@case("sparse-tensor", since=(2, 5), until=(2, 9))
def sparse():
    matrix = torch.eye(3).to_sparse()
    dense = matrix.to_dense()

    def program(x):
        return matrix @ x  # breaks

    return program, {"to_dense()": lambda x: dense @ x}
