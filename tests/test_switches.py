"""The import and the public switches, with the real patches."""

import concurrent.futures
import gc
import sys

import pytest
import torch
from subclass_zoo import Shifting, of, plain, weight

import dynamo_subclass_fix
from harness import Compiler, assert_same, needs_torch, run_python

pytestmark = needs_torch(2, 4, "subclasses are not traced")


def tracing_state():
    return next(entry.state for entry in dynamo_subclass_fix.status() if entry.name == "subclass-tracing")


def test_import_is_quiet_and_loads_no_library():
    program = "import sys; known = set(sys.modules); import dynamo_subclass_fix; print(*set(sys.modules) - known)"
    done = run_python("-W", "error", "-c", program)
    assert done.stderr == ""
    packages = {name.partition(".")[0] for name in done.stdout.split()}
    assert "dynamo_subclass_fix" in packages
    assert not packages & {"torch", "packaging", "bitsandbytes", "transformers", "peft", "tqdm", "inspect"}


@pytest.mark.parametrize("name", ["opaque", "TraceableTensor"])
def test_patches_go_on_when_a_public_name_is_the_first_to_import_dynamo(name):
    done = run_python("-c", f"from dynamo_subclass_fix import {name}, status; print(*status(), sep='\\n')")
    assert "subclass-tracing: applied" in done.stdout, done.stderr
    assert ": failed" not in done.stdout


LATE_IMPORT = """
import multiprocessing, torch

class Weight(torch.nn.Parameter):
    def __add__(self, other):
        return self.data - other

def graphs():
    seen = []
    run = torch.compile(program, backend=lambda graph, _: seen.append(graph) or graph.forward)
    result = run(torch.zeros(2), Weight(torch.ones(2), False))
    return len(seen), result.tolist()

def program(x, w):
    return (w.t() * 0 + (w + 3) + x.sin()).abs()

def in_worker(results):
    import dynamo_subclass_fix
    torch.compiler.reset()
    results.put(graphs())

if __name__ == "__main__":
    graphs()
    import dynamo_subclass_fix
    print(graphs())
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        results = context.SimpleQueue()
        worker = context.Process(target=in_worker, args=(results,))
        worker.start()
        worker.join()
        print(results.get() if worker.exitcode == 0 else "failed")
"""


def test_import_after_compiling_and_in_workers(tmp_path):
    (tmp_path / "late.py").write_text(LATE_IMPORT)
    done = run_python(tmp_path / "late.py", OMP_NUM_THREADS="1")
    assert done.stdout.splitlines() == ["(1, [2.0, 2.0])"] * 3, done.stderr


def test_disabled_nests_and_restores_after_an_error():
    with pytest.raises(KeyError), dynamo_subclass_fix.disabled():
        with dynamo_subclass_fix.disabled():
            pass
        assert tracing_state() == "skipped"
        raise KeyError
    assert tracing_state() == "applied"


def test_unknown_name_lists_the_patches():
    with pytest.raises(ValueError, match="no patch is named 'tracing'; the valid names are subclass-tracing"):
        dynamo_subclass_fix.revert("tracing")


def namespaces():
    """Every attribute of Dynamo's modules and classes."""
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith(("torch._dynamo", "torch._functorch"))
    ]
    owners = [
        *modules,
        *(
            value
            for module in modules
            for value in vars(module).values()
            if type(value) is not type(sys) and isinstance(value, type)
        ),
    ]
    return {
        (id(owner), name): value
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value) or name == "dispatch_table"
    }


@pytest.mark.parametrize("rounds", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_applying_and_reverting_leaves_nothing_behind(rounds):
    with dynamo_subclass_fix.disabled():
        before, finders = namespaces(), list(sys.meta_path)
        gc.collect()
        objects = len(gc.get_objects())
        for _ in range(rounds):
            dynamo_subclass_fix.apply()
            dynamo_subclass_fix.revert()
        gc.collect()
        assert len(gc.get_objects()) - objects < 300
        after = namespaces()
        assert [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)] == []
        assert sys.meta_path == finders


def test_compiling_from_several_threads():
    def work(power):
        def program(x, w):
            return (x.cos() ** power) @ w * w.scale

        program.__code__ = program.__code__.replace()  # a cache of its own
        compiler = Compiler("eager", fullgraph=False)  # True is not safe in threads on stock 2.11.
        return compiler(program)(x, w), program(x, w), len(compiler.graphs)

    x, w = of(Shifting)(), weight(requires_grad=False, scale=plain())()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got, want, graphs in pool.map(work, range(1, 9)):
            assert_same(got, want)
            assert graphs == 1
    counters = torch._dynamo.utils.counters
    assert not counters["graph_break"] + counters["unimplemented"]


def test_cyclic_huge_and_raising_attributes_are_not_touched():
    class Awkward(torch.Tensor):
        @property
        def trap(self):
            raise SystemExit

        def __repr__(self):
            raise SystemExit

    x = of(Awkward, huge=lambda: list(range(10**6)), gain=2)()
    x.loop = {"me": x}
    result = Compiler()(lambda x: x.loop["me"].sin() * x.gain)(x)
    assert torch.equal(result, x.sin() * 2)


STACKS = """
import importlib, re, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
import dynamo_subclass_fix
from dynamo_subclass_fix.patching import stacks

def show():
    shared = [stack for stack in stacks._stacks if len({layer.patch for layer in stack.layers}) > 1]
    without_addresses = lambda site: re.sub("0x[0-9a-f]+", "", str(site))
    print(sorted((without_addresses(stack.site), [layer.patch for layer in stack.layers]) for stack in shared))

show()
dynamo_subclass_fix.revert()
dynamo_subclass_fix.apply()
show()
"""


def test_wrappers_stack_in_one_order_whatever_the_imports():
    modules = ["dynamo_subclass_fix", "torch._dynamo", "torch._functorch.aot_autograd"]
    shown = [
        line for order in (modules, modules[::-1]) for line in run_python("-c", STACKS, *order).stdout.splitlines()
    ]
    assert "'call_user_compiler'" in shown[0]
    assert shown == [shown[0]] * 4
