"""Collects graph breaks and recompilations, groups them, and gives advice. Importing this needs no torch."""

from dynamo_subclass_fix.diagnosis.report import Report
from dynamo_subclass_fix.diagnosis.watching import watch

__all__ = ["Report", "watch"]
