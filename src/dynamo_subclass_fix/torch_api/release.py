"""The running torch release. Only `torch_api` and the modules named `old_releases` may test it."""

from __future__ import annotations

import torch

from dynamo_subclass_fix.patching.versions import major_and_minor

RELEASE = major_and_minor(str(torch.__version__))


def require_release(user: str, major: int, minor: int) -> None:
    if (major, minor) > RELEASE:
        raise RuntimeError(f"{user} needs torch {major}.{minor} or later, and this is torch {torch.__version__}")
