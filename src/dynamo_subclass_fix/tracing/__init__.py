"""Tensor subclasses in Dynamo. docs/architecture.md explains the design."""
