"""Whose code Dynamo is tracing. A library's patch changes Dynamo only there, so other programs compile as on stock."""

from __future__ import annotations

from dynamo_subclass_fix.torch_api.frames import frames_of
from dynamo_subclass_fix.torch_api.trackers import Translator


def package_of(tx: Translator) -> str:
    return str(tx.f_globals.get("__name__")).partition(".")[0]


def is_called_by(tx: Translator, *packages: str) -> bool:
    """Whether the traced instruction is in one of these packages, or in a function that one of them has called."""
    return any(package_of(frame) in packages for frame in frames_of(tx.output.current_tx))
