"""The running torch release. Only modules of this package may test it."""

import torch

from dynamo_subclass_fix.patching.versions import release_of

_release = release_of(str(torch.__version__))
#: Major and minor number. A version that cannot be read counts as newer than any.
RELEASE: tuple[int, int] = (_release.major, _release.minor) if _release else (999, 0)
