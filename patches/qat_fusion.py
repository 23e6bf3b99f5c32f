"""Inductor calls eager's kernel for each fake-quantiser, so a compiled step is no faster than an eager one."""

import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

import dynamo_subclass_fix  # noqa: F401


def main():
    quantiser, x = FusedMovingAvgObsFakeQuantize(), torch.randn(64)
    compiled = torch.compile(lambda x: quantiser(x))
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compiled(x)
    shapes = [event.input_shapes[0] for event in profile.events() if "_obs_fq_helper" in event.name]
    assert [64] not in shapes, "eager's fake-quantising kernel is given the whole tensor"


if __name__ == "__main__":
    main()
