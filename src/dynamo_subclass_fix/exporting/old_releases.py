"""What export needs on some releases only."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from dynamo_subclass_fix.torch_api.release import RELEASE


@contextlib.contextmanager
def loadable_parameters(model: nn.Module) -> Iterator[None]:
    """Torch 2.9 loads each parameter as one that requires grad, which integers cannot. So these become buffers."""
    buffers: dict[int, Tensor] = {}
    with contextlib.ExitStack() as undo:
        for module in model.modules() if RELEASE == (2, 9) else ():
            tables: list[Any] = [module._parameters, module._buffers]
            for table in tables:
                undo.callback(table.update, dict(table))
                undo.callback(table.clear)
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if not (weight.is_floating_point() or weight.is_complex()):
                    del module._parameters[name]
                    module._buffers[name] = buffers.setdefault(id(weight), weight.detach())
        yield
