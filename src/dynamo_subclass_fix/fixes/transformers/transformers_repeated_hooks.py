"""Keep one hook that makes an embedding's output require a gradient, however often transformers adds it.

Each copy fails the graph's guards, until the limit on recompilations sends the model to eager. The new copy is the one
that goes. As without us, the older hook then stays when the model removes the last one that it added.
"""

from __future__ import annotations

from collections.abc import Callable

from torch.utils.hooks import RemovableHandle
from transformers.modeling_utils import PreTrainedModel

from dynamo_subclass_fix.patching.seams import Seams


def install(seams: Seams) -> None:
    def enable(original: Callable[..., object], model: PreTrainedModel) -> object:
        result = original(model)
        for handle in vars(model).get("_require_grads_hooks") or [vars(model).get("_require_grads_hook")]:
            if isinstance(handle, RemovableHandle) and _is_repeat(handle):
                handle.remove()
                seams.count_use()
        return result

    seams.wrap(PreTrainedModel, "enable_input_require_grads", enable, expects=("self",))


def _is_repeat(handle: RemovableHandle) -> bool:
    """Only the hook just before it counts: another in between may replace the output."""
    hooks = handle.hooks_dict_ref() or {}
    if len(hooks) < 2 or next(reversed(hooks)) != handle.id:
        return False
    earlier, latest = (getattr(hook, "__code__", hook) for hook in list(hooks.values())[-2:])
    return earlier is latest
