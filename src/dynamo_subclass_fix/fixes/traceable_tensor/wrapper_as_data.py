"""`plain.data = wrapper` gives the plain tensor the wrapper's empty storage, and its next use ends the process.

Torch first asks an operator whether the two are compatible. We answer it at a dispatch key that only tensors with a
`__torch_dispatch__` have, so no ordinary assignment reaches Python.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dynamo_subclass_fix.patching.seams import Seams

_QUESTION = "_has_compatible_shallow_copy_type"


def install(seams: Seams) -> None:
    usual, libraries = getattr(torch.ops.aten, _QUESTION).default, []

    @torch._dynamo.disable
    def is_compatible(tensor: Tensor, data: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and _has_no_memory(data):
                seams.count_use()
                return False
            return usual._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, data)

    def register() -> None:
        libraries.append(torch.library.Library("aten", "IMPL"))
        libraries[-1].impl(_QUESTION, is_compatible, "PythonTLSSnapshot")

    seams.change(register, lambda: libraries.pop()._destroy())


def _has_no_memory(data: Tensor) -> bool:
    is_wrapper = hasattr(type(data), "__tensor_flatten__") and torch._C._has_storage(data)
    return is_wrapper and not data.is_meta and torch._C._data_address(data) == 0  # type: ignore[attr-defined]
