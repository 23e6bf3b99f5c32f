import pytest
import torch
from native.arithmetic import same_shape, scale

from dynamo_subclass_fix import opaque
from dynamo_subclass_fix.opaque_ops import layout
from harness import Compiler, assert_same, needs_torch, run_python, slow_except_on

pytestmark = pytest.mark.usefixtures("patches_off")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)], indirect=True)
def test_kernel_sees_eagers_strides(backend):
    seen = []

    @opaque(like=same_shape)
    def note(x):
        seen.append(x.stride())
        return x.clone(memory_format=torch.contiguous_format)

    def program(x):
        y = x.t() + 1
        views = (y, y.contiguous(), y[::2], y[:1], x[0].expand(5, 4), y[:, :, None], x.unfold(1, 2, 1))
        return [note(view) for view in views], scale(y.contiguous())

    x = torch.randn(3, 4)
    expected, strides = program(x), seen[:]
    seen.clear()
    assert_same(Compiler(backend)(program)(x), expected)
    assert sorted(seen) == sorted(strides)


@pytest.mark.parametrize("strides", [(1, 3), (8, 2), (0, 1), (1, 1)])
def test_any_layout_can_be_restored(strides):
    original = torch.randn(40).as_strided((3, 4), strides)
    restored = layout.with_strides(original.contiguous(), strides)
    assert restored.stride() == strides
    assert torch.equal(restored, original)


def test_layout_that_is_already_right_is_not_copied():
    x = torch.randn(1, 4)
    assert layout.with_strides(x, (99, 1)).data_ptr() == x.data_ptr()


CACHED_PROGRAM = """
import ctypes, sys, torch
from dynamo_subclass_fix import opaque

class Shift:
    handle = ctypes.c_int(int(sys.argv[1]))

    @opaque(like=lambda self, x, mode: torch.empty_like(x, dtype=getattr(torch, sys.argv[2])))
    def run(self, x, mode):
        return (x + self.handle.value).to(getattr(torch, sys.argv[2]))

shift = Shift()
result = torch.compile(lambda x: shift.run(x, "fast"), fullgraph=True)(torch.zeros(2))
print(result.tolist(), torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@slow_except_on(2, 6)
@pytest.mark.inductor
@needs_torch(2, 4, "Inductor's graph cache is experimental")
def test_disk_cache_serves_another_process_unless_the_results_change(tmp_path):
    def run(*arguments):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_FX_GRAPH_CACHE": "1"}
        done = run_python("-c", CACHED_PROGRAM, *arguments, **cache)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    assert [run(1, "float32"), run(2, "float32"), run(3, "int32")] == ["[1.0, 1.0] 0", "[2.0, 2.0] 1", "[3, 3] 0"]
