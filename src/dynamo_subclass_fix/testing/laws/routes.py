"""Laws on the ways out of one process: the meta device, sharding, safetensors and export."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix.protocol import TraceableTensor, flat_files, sharding
from dynamo_subclass_fix.switches import status
from dynamo_subclass_fix.testing.law import Broken, NotApplicable, law
from dynamo_subclass_fix.testing.laws.copies import require_same
from dynamo_subclass_fix.testing.observing import difference, picture
from dynamo_subclass_fix.testing.programs import EVERY_READ, Program
from dynamo_subclass_fix.testing.subject import Case


def _traceable(case: Case) -> TraceableTensor:
    x = case.make().detach()
    if not isinstance(x, TraceableTensor):
        raise NotApplicable("it is not a TraceableTensor")
    return x


class _Holder(nn.Module):
    def __init__(self, weight: Tensor, program: Program | None = None) -> None:
        super().__init__()
        self.weight, self.run = nn.Parameter(weight, requires_grad=False), program and program.function()

    def forward(self, *operands: Tensor) -> object:
        assert self.run is not None
        return tree_map_only(TraceableTensor, lambda result: result.dense(), self.run(self.weight, *operands))


@law(
    "A model that is built on `meta`, given memory by `to_empty()` and loaded, has the tensor that was saved.",
    cure="Keep everything that depends on the values in tensor fields, and let `empty_like` keep the class.",
    examples=15,
)
def meta_round_trip(case: Case) -> None:
    saved, model = _Holder(_traceable(case)), _Holder(_traceable(case.another()).to("meta"))
    model.to_empty(device="cpu").load_state_dict(saved.state_dict())
    require_same("to_empty() and load_state_dict()", model.weight, saved.weight)


@law(
    "Each shard that `shard_along` gives has its part of the dense values, and the shards join to the same tensor.",
    cure="In `shard_along`, name every field that follows the dimension, and give a granularity at which no block of "
    "values is cut.",
)
def shards_match_dense(case: Case) -> None:
    x = _traceable(case)
    if not (dims := sharding.axes_of(type(x))):
        raise NotApplicable("it has no `shard_along`")
    units = {dim: sharding.granularity_of(x, dim) for dim in dims if dim < x.dim()}
    if x.dim() != 2 or not (units := {dim: unit for dim, unit in units.items() if x.shape[dim] > unit}):
        raise NotApplicable("it is no matrix that is large enough to be cut")
    for dim, unit in units.items():
        cut = max(x.shape[dim] // unit // 2, 1) * unit
        spans = [(0, cut), (cut, x.shape[dim] - cut)]
        shards = [sharding.part_of(x, dim, *span) for span in spans]
        for span, shard in zip(spans, shards):
            got, want = ({"dense()": values} for values in (shard._compute_dense(), x.dense().narrow(dim, *span)))
            if seen := difference(got, want, exact=False):
                raise Broken(f"for the shard x.narrow({dim}, {span[0]}, {span[1]}), {seen}")
        require_same(f"the shards along dimension {dim}, joined", sharding.joined(shards, dim), x, whole=False)


@law(
    "Saving to safetensors and loading again keeps the class, the values and every attribute.",
    cure="Keep metadata to numbers, strings, dtypes, containers, and the enums and dataclasses that annotations name.",
    examples=15,
)
def safetensors_round_trip(case: Case) -> None:
    x = _traceable(case)
    stored = copy.deepcopy(flat_files.packed({"x": x}))
    require_same("load(save(x))", flat_files.unpacked(stored, "memory")["x"], x)


@law(
    "As a weight, the tensor is exported by `torch.export`, and the program gives eager's values.",
    cure="Export runs `dense()` and the rules on tensors without data: no `.item()`, `data_ptr()`, NumPy, `opaque` or "
    "branching on values.",
    examples=2,
    programs=[EVERY_READ],
    compiles=True,
)
def export_matches_eager(case: Case, program: Program) -> None:
    x = _traceable(case)
    if (patch := next(each for each in status() if each.name == "subclass-export")).state not in ("applied", "waiting"):
        raise NotApplicable(f"the patch {patch}")
    program, operands = program.fit(x)
    if not program.steps:
        raise NotApplicable("it supports none of the operators tried")
    model = _Holder(x, program)
    got, want = (run(*operands) for run in (torch.export.export(model, tuple(operands)).module(), model))
    if seen := difference(picture(got, "result"), picture(want, "result"), exact=False):
        raise Broken(f"exported, {seen}")
