"""The programs that are measured. Only worker processes import this."""

import gc
import itertools
import os
import time
import tracemalloc
import weakref

import torch
from qlora_models import base_model, batch, four_bit, loaded_on_gpu, saved_for_backward, with_adapters
from workers import cpu_seconds

import dynamo_subclass_fix  # noqa: F401

SMOLLM2_VOCABULARY = 49152


class Qlora:
    """`compiled` is False, True for the whole model, or "blocks"."""

    def __init__(self, compiled, quantised=True, layers=2, checkpointing=False, whole_vocabulary=False):
        settings = {"vocab_size": SMOLLM2_VOCABULARY, "tie_word_embeddings": True} if whole_vocabulary else {}
        model = base_model(four_bit if quantised else None, size="small", layers=layers, **settings)
        self.model = with_adapters(model, checkpointing)
        for block in self.model.get_base_model().model.layers if compiled == "blocks" else ():
            block.compile()
        self.forward = torch.compile(self.model) if compiled is True else self.model
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=0.01)
        self.batch = batch(tokens=128)

    def first_steps_seconds(self):
        """The C++ compiler's time is included."""
        start = sum(os.times()[:4])
        self.step()
        self.step()
        return sum(os.times()[:4]) - start

    def step(self):
        self.forward(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step_seconds(self):
        return cpu_seconds(self.step, repeats=2)

    def graphs(self):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def saved_bytes(self):
        return sum(saved_for_backward(self.step, self.model))

    def peak_bytes(self):
        """The most that a step has allocated at once, beyond the weights."""
        for _ in range(2):  # Stock torch compiles again at the second step.
            self.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            self.step()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))

    @torch.no_grad()
    def token_seconds(self, sequences):
        self.model.eval()
        token = torch.ones(sequences, 1, dtype=torch.long)
        return cpu_seconds(lambda: self.forward(input_ids=token), repeats=10)

    def cache_lookups(self):
        self.step()
        counters = torch._dynamo.utils.counters["inductor"]
        return counters["fxgraph_cache_hit"], counters["fxgraph_cache_miss"] + counters["fxgraph_cache_bypass"]


class QloraOnGpu:
    """`mode` is that of `torch.compile`, or None for eager."""

    def __init__(self, mode):
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        model = loaded_on_gpu({**nf4, "bnb_4bit_compute_dtype": torch.bfloat16}, torch.bfloat16, size="large", layers=4)
        self.model = with_adapters(model)
        self.forward = torch.compile(self.model, mode=mode, dynamic=False) if mode else self.model
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=0.01)
        self.batch = {name: value.cuda() for name, value in batch(tokens=512).items()}

    def step(self):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.forward(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def first_step_graphs(self):
        self.step()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def step_seconds(self):
        return _gpu_seconds(self.step, repeats=5)

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return torch.cuda.max_memory_allocated() - before

    @torch.no_grad()
    def token_seconds(self):
        def run():
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast("cuda", torch.bfloat16):
                self.forward(input_ids=token)

        self.model.eval()
        token = torch.ones(1, 1, dtype=torch.long, device="cuda")
        return _gpu_seconds(run, repeats=10)


def _gpu_seconds(run, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


class Kernels:
    def __init__(self):
        self.programs = {}

    def seconds(self, operation, shape, compiled):
        from bitsandbytes import functional

        if (operation, shape) not in self.programs:
            packed, state = functional.quantize_4bit(torch.randn(shape), quant_type="nf4")
            x = torch.randn(1, shape[1])
            program = {
                "dequantize_4bit": lambda: functional.dequantize_4bit(packed, state),
                "gemv_4bit": lambda: functional.gemv_4bit(x, packed, state=state),
            }[operation]
            self.programs[operation, shape] = program, torch.compile(program, fullgraph=True, dynamic=False)
        return cpu_seconds(self.programs[operation, shape][compiled], repeats=2)


class Product:
    """A 4-bit layer with double quantisation and a bias, by the clock on the wall."""

    def __init__(self):
        from bitsandbytes.nn import Linear4bit

        self.layer = Linear4bit(4096, 4096, quant_type="nf4").to("cpu")
        self.compiled = torch.compile(self.layer, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def seconds(self, threads, rows, compiled):
        torch.set_num_threads(threads)
        layer, x = self.compiled if compiled else self.layer, torch.randn(rows, 1, 4096)
        start = time.perf_counter()
        layer(x)
        return time.perf_counter() - start


class NoSubclass:
    def __init__(self):
        self.model, self.tokens = base_model(None).model, batch()["input_ids"]
        self.compiled = torch.compile(self.model, backend="aot_eager")

    def forget(self):
        torch._dynamo.reset()

    def call(self):
        self.compiled(self.tokens)


class Tagged(torch.nn.Parameter):
    pass


class Intercepting(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Scaling(torch.nn.Module):
    def __init__(self, weight_class):
        super().__init__()
        self.weight = weight_class(torch.ones(4, 4), requires_grad=False)
        self.weight.scale = 1

    def forward(self, x):
        return x * self.weight.t() * self.weight.scale


def run_nothing(graph, inputs):
    """A backend that leaves only the cost of Dynamo: tracing, guards and the gathering of inputs."""
    result = (torch.ones(4, 4),)
    return lambda *inputs: result


class ManyWeights:
    """A chain of layers that each read an attribute of their weight and call a method of it."""

    def __init__(self, weight_class):
        self.weight_class = {"plain": torch.nn.Parameter, "tagged": Tagged, "intercepting": Intercepting}[weight_class]
        self.x = torch.ones(4, 4)

    def compile_seconds(self, count, whole):
        torch._dynamo.reset()
        self.model = torch.nn.Sequential(*(Scaling(self.weight_class) for _ in range(count)))
        self.compiled = torch.compile(self.model, backend="aot_eager" if whole else run_nothing, fullgraph=True)
        gc.collect()
        return cpu_seconds(lambda: self.compiled(self.x))

    def call_seconds(self):
        return cpu_seconds(lambda: self.compiled(self.x), repeats=100)

    def growth_in_bytes(self, calls):
        """What Python's heap gains over the calls, each of which passes a new instance of the subclass."""
        compiled = torch.compile(lambda weight: self.model[0](weight.t()), backend="aot_eager", fullgraph=True)

        def heap_after(count):
            for _ in range(count):
                compiled(self.weight_class(self.x, requires_grad=False))
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        heap_after(1)
        tracemalloc.start()
        before = heap_after(100)
        growth = heap_after(calls) - before
        tracemalloc.stop()
        return growth

    def weights_that_outlive_the_model(self):
        weights = [weakref.ref(weight) for weight in self.model.parameters()]
        del self.model, self.compiled
        for _ in range(2):
            gc.collect()
        return sum(weight() is not None for weight in weights)


class Chain(ManyWeights):
    """Forty such layers, for counting instructions."""

    def __init__(self, weight_class):
        super().__init__(weight_class)
        self.compile_seconds(40, True)

    forget = NoSubclass.forget

    def call(self):
        self.compiled(self.x)
