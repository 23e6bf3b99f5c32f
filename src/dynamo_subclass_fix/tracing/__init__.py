"""Traces tensor subclasses in Dynamo. `fixes/torch/subclass_tracing.py` lists every place where it steps in."""

from dynamo_subclass_fix.tracing import trackers  # noqa: F401 - the other modules need its classes as they load
