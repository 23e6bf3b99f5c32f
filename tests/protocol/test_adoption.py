import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dynamo_subclass_fix import TraceableTensor
from harness import Compiler


@pytest.fixture
def foreign():
    class Foreign(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, inner, gain=1):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

        def __init__(self, inner, gain=1):
            self.inner, self.gain = inner, gain

        def __repr__(self):
            return "Foreign"

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            gain = next(arg.gain for arg in tree_leaves(args) if isinstance(arg, cls))
            result = func(*tree_map_only(cls, lambda arg: arg.inner, args), **(kwargs or {}))
            return cls(result * gain if func is torch.ops.aten.sin.default else result, gain)

    return Foreign


@pytest.mark.usefixtures("patches_on_and_off")
def test_an_adopted_class_compiles_with_guards_and_dynamic_shapes(foreign):
    assert TraceableTensor.adopt(foreign) is foreign
    compiler = Compiler()
    run = compiler(lambda x: torch.cat([x, x]).sin(), dynamic=True)
    for rows, gain in ((3, 1), (5, 1), (5, 2)):
        values = torch.randn(rows, 4)
        result = run(foreign(values, gain))
        assert (type(result), result.shape, result.gain) == (foreign, (2 * rows, 4), gain)
        assert_close(result.inner, torch.cat([values, values]).sin() * gain)
    assert len(compiler.graphs) == 2


def test_state_that_cannot_be_guarded_is_named_or_ignored(foreign):
    instance = TraceableTensor.adopt(foreign)(torch.ones(2))
    instance.cache = {"last": torch.ones(1)}
    with pytest.raises(TypeError, match=r"Foreign.cache\['last'\] is a tensor"):
        instance.__tensor_flatten__()
    TraceableTensor.adopt(foreign, ignore=["cache"])
    names, context = instance.__tensor_flatten__()
    assert names == ["inner"]
    assert foreign.__tensor_unflatten__({"inner": instance.inner}, context, (2,), (1,)).cache is None


@pytest.mark.parametrize(
    ("cls", "message"), [(int, "subclass of torch.Tensor"), (torch.nn.Parameter, "no wrapper"), (TwoTensor, "already")]
)
def test_only_a_wrapper_without_the_protocol_is_adopted(cls, message):
    with pytest.raises(TypeError, match=message):
        TraceableTensor.adopt(cls)
