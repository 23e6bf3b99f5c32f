import dataclasses
import inspect
import typing
from typing import Any, ClassVar, Optional

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from wrapper_classes import Int8, doubled, int8

from dynamo_subclass_fix import TraceableTensor

aten = torch.ops.aten


def declared(annotations, **members):
    namespace = {"__annotations__": {"held": torch.Tensor, **annotations}, "dense": lambda self: self.held * 1}
    return type("Declared", (TraceableTensor,), {**namespace, "__module__": __name__, **members})


class NoEquality:
    pass


@dataclasses.dataclass
class HoldsATensor:
    table: "torch.Tensor"


def test_geometry_is_that_of_dense():
    class Transposed(TraceableTensor):
        stored: torch.Tensor

        def dense(self):
            return self.stored.t().double()

    tensor = Transposed(torch.zeros(2, 3))
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((3, 2), (1, 3), torch.float64)


def test_dense_may_read_the_shape_and_dtype_of_its_first_tensors():
    class Grouped(TraceableTensor):
        codes: torch.Tensor
        scale: torch.Tensor

        def dense(self):
            return (self.codes.view(-1, 2).to(self.dtype) * self.scale).view(self.shape)

    tensor = Grouped(torch.ones(3, 4, dtype=torch.int8), torch.ones(6, 1, dtype=torch.float16))
    assert (tensor.shape, tensor.dtype, tensor.float().dense().dtype) == ((3, 4), torch.float16, torch.float32)


def test_autocast_does_not_change_the_dtype():
    class LowRank(TraceableTensor):
        left: torch.Tensor
        right: torch.Tensor

        def dense(self):
            return self.left @ self.right

    with torch.autocast("cpu"):
        tensor = LowRank(torch.randn(3, 2), torch.randn(2, 4))
        assert tensor.dtype == torch.float32
        values = tensor.dense()
    assert torch.equal(values, tensor.left @ tensor.right)


def test_repr_reads_no_data():
    assert_expected_inline(
        repr(torch.nn.Parameter(int8(gain=2).to("meta"))),
        """Int8(shape=(3, 4), dtype=torch.float32, device='meta', requires_grad=True, codes=int8[3, 4], scale=float32[3, 1], zero_point=None, gain=2)""",  # noqa: E501
    )


def test_flatten_lists_the_tensors_that_are_present():
    assert int8().__tensor_flatten__()[0] == ["codes", "scale"]
    tensor = int8(zero_point=torch.ones(3, 1), gain=3)
    names, context = tensor.__tensor_flatten__()
    assert names == ["codes", "scale", "zero_point"]
    rebuilt = Int8.__tensor_unflatten__({name: getattr(tensor, name) for name in names}, context, None, None)
    assert rebuilt.gain == 3
    assert torch.equal(rebuilt, tensor.dense())


def test_a_subclass_adds_fields_and_calls_super():
    class Widened(Int8):
        extra: torch.Tensor
        gain = 5

        def dense(self):
            return torch.cat([super().dense(), self.extra], dim=1)

    base = int8(gain=5)
    tensor = Widened(base.codes, base.scale, extra=torch.ones(3, 1)).requires_grad_()
    assert str(inspect.signature(Widened)) == "(codes, scale, zero_point=None, gain=5, *, extra)"
    assert torch.equal(tensor.dense(), torch.cat([base.dense(), torch.ones(3, 1)], dim=1))


@pytest.mark.parametrize(
    "annotation", ["torch.Tensor | None", "Optional[torch.Tensor]", Optional["torch.Tensor"], "Int8 | Declared | None"]
)
def test_optional_tensors_in_any_spelling(annotation):
    cls = declared({"other": annotation, "shared": ClassVar[int]}, other=None, shared=3)
    assert cls(torch.ones(2), int8()).__tensor_flatten__()[0] == ["held", "other"]


@pytest.mark.parametrize(
    ("annotations", "members", "message"),
    [
        ({"tables": list[torch.Tensor]}, {}, "Declared.tables hides a tensor"),
        ({"tables": "dict[str, Optional[torch.Tensor]]"}, {}, "Declared.tables hides a tensor"),
        ({"scale": typing.Union[float, torch.Tensor]}, {}, "Declared.scale hides a tensor"),
        ({"state": HoldsATensor}, {}, "Declared.state hides a tensor"),
        ({"state": Any}, {"state": torch.ones(1)}, "Declared.state is a tensor"),
        ({"settings": NoEquality}, {}, "Declared.settings cannot be compared"),
        ({"limit": float}, {"limit": float("nan")}, "Declared.limit cannot be compared"),
        ({"shape": tuple}, {}, "Declared.shape would hide torch.Tensor.shape"),
        ({"data": torch.Tensor}, {}, "Declared.data would hide torch.Tensor.data"),
        ({"replace": int}, {}, "Declared.replace would hide TraceableTensor.replace"),
        ({"assign": int}, {}, "Declared.assign has the name"),
        ({"other": "Unknown"}, {}, "annotation of Declared.other cannot be read"),
        ({"other": torch.Tensor}, {"other": torch.ones(1)}, "Declared.other is a tensor field"),
        ({"sizes": list}, {"sizes": dataclasses.field(default_factory=list)}, "Declared.sizes is a field"),
        ({}, {"__init__": lambda self, held: None}, "Declared.__init__ would be skipped"),
    ],
)
def test_bad_declaration_fails_at_once_naming_the_field(annotations, members, message):
    with pytest.raises(TypeError, match=message):
        declared(annotations, **members)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2), {"a": [torch.ones(1)]}), r"Declared.extra\['a'\]\[0\] is a tensor"),
        ((torch.ones(2), HoldsATensor(torch.ones(1))), "Declared.extra.table is a tensor"),
        ((torch.ones(2), NoEquality()), "Declared.extra cannot be compared"),
        ((torch.ones(2), (index for index in ())), "Declared.extra cannot be compared"),
        ((None, 1), "Declared.held must be a tensor, not NoneType"),
        ((torch.ones(2),), "missing a required argument: 'extra'"),
    ],
)
def test_bad_value_fails_in_the_constructor(arguments, message):
    with pytest.raises(TypeError, match=message):
        declared({"extra": Any})(*arguments)


def test_the_dataclass_decorator_is_refused():
    with pytest.raises(TypeError, match="Remove @dataclass from Declared"):
        dataclasses.dataclass(declared({}))(torch.ones(2))


def test_dense_must_be_defined_and_give_a_tensor():
    class Abstract(TraceableTensor):
        held: torch.Tensor

    with pytest.raises(NotImplementedError, match=r"Abstract must define dense\(\)"):
        Abstract(torch.ones(2))
    with pytest.raises(TypeError, match="must return a tensor"):
        declared({}, dense=lambda self: None)(torch.ones(2))


def test_a_field_that_changes_the_shape_is_noticed():
    tensor = doubled()
    tensor.halves = torch.ones(1, 4)
    with pytest.raises(RuntimeError, match=r"has shape \(1, 4\), but the tensor has shape \(3, 4\)"):
        tensor + 1
    assert tensor.replace(label="new").shape == (1, 4)


def test_mistaken_targets_are_refused():
    cls = declared({})
    for target in ("linear", torch.nn.Linear, lambda x, weight: x):
        with pytest.raises(TypeError, match="neither an operator nor a function"):
            cls.implements(target)
    with pytest.raises(TypeError, match="takes operators"):
        cls.apply_to_inner(F.relu)
    with pytest.raises(ValueError, match="choose among"):
        cls.apply_to_inner(aten.t, fields=["outer"])
    with pytest.raises(TypeError, match="your own subclass"):
        TraceableTensor.implements(aten.t)
