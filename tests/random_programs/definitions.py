"""What a program or a step may call, as source text. A program's source holds only the definitions that it names."""

import re

HEADER = """\
import copy, functools, gc, operator, typing, warnings
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

LOG, PACKED, DELETED, MADE = [], set(), [0], []
RANDOM = torch.Generator().manual_seed(0)"""

# Each load of a program has a module name of its own, which keeps its custom operators apart from the others'.
_TEXT = """\
class Doubling:
    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, "_stored", 1) * 2
    def __set__(self, instance, value):
        instance._stored = value

def noise():
    return torch.randn(3, 3, generator=RANDOM)

def new(cls, values, requires_grad, k):
    tensor = torch.Tensor._make_subclass(cls, values, requires_grad)
    object.__getattribute__(tensor, "__dict__").update(k=k, w=noise(), notes=[])
    MADE.append(values)
    return tensor

def make(cls, values):
    return cls(values.as_subclass(torch.Tensor), False) if issubclass(cls, torch.nn.Parameter) else cls(values)

NOTES = [1, 2]

LAYER = torch.nn.Module()

def holding(weight):
    LAYER.weight = weight
    return LAYER

def plain_loss(results):
    with torch._C.DisableTorchFunction():
        return sum(((y * torch.arange(1.0, 10).view(3, 3)).sum() for y in results), torch.zeros(()))

def with_zeros(loss, results):
    with torch._C.DisableTorchFunction():
        total = loss + 0 * plain_loss(results)
        if hasattr(total, "__tensor_flatten__"):
            return total
        total = total.as_subclass(type(loss))
    vars(total).update(vars(loss))
    return total

def written(*inputs):
    with torch._C.DisableTorchFunction():
        return [each for each in inputs if each._version and each.grad_fn is not None]

def backward(loss):
    if loss.requires_grad:
        loss.backward()

def double_backward(loss, tensors):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if loss.requires_grad and leaves:
        grads = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        backward(plain_loss([grad for grad in grads if grad is not None]))

def note_gradient(grad):
    LOG.append(("gradient", type(grad).__name__, getattr(grad, "k", None)))

def pack(tensor):
    with torch._C.DisableTorchFunction():
        memory = torch.Tensor.untyped_storage(tensor)._cdata
        inputs = tuple(index for index, values in enumerate(MADE) if values.untyped_storage()._cdata == memory)
        is_whole = any(torch.Tensor.is_set_to(tensor, values) for values in MADE)
    if inputs or isinstance(tensor, Sub):
        PACKED.add((inputs, is_whole, isinstance(tensor, Sub) and (type(tensor).__name__, tensor.k)))
    return tensor

def rounded(x):
    if getattr(x, "seen", None) != x._version:
        x.cache, x.seen = x.detach().round(), x._version
    return x.cache

@torch.library.custom_op(f"{__name__}::times_k", mutates_args=())
def times_k(x: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return x.contiguous() * getattr(x, "k", 7)
times_k.register_fake(lambda x: x.new_empty(x.shape))
times_k.register_autograd(lambda ctx, grad: grad * 2)

@torch.library.custom_op(f"{__name__}::by_class", mutates_args=())
def by_class(xs: typing.List[torch.Tensor]) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return sum(x.contiguous() * len(type(x).__name__) for x in xs)
by_class.register_fake(lambda xs: xs[0].new_empty(xs[0].shape))
by_class.register_autograd(lambda ctx, grad: [grad, grad])

@torch.library.custom_op(f"{__name__}::add_k_", mutates_args=("x",))
def add_k_(x: torch.Tensor) -> None:
    with torch._C.DisableTorchFunction():
        x.add_(getattr(x, "k", 7))

@torch.library.custom_op(f"{__name__}::bounded", mutates_args=())
def bounded(x: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        if x[0, 0] > 0:
            raise OverflowError("the kernel failed")
        return x.contiguous() * 2
bounded.register_fake(lambda x: x.new_empty(x.shape))
bounded.register_autograd(lambda ctx, grad: grad * 2)

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()
    @staticmethod
    def backward(ctx, grad):
        return torch.mul(grad, ctx.saved_tensors[0]) * 2

class Product(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return torch.mul(x, w).as_subclass(torch.Tensor)
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return torch.mul(grad, w).as_subclass(torch.Tensor), torch.sin(x) * grad * getattr(w, "k", 7)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.w = w
        return x * w.data
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.w.data * ctx.w.k, None

class Mask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, holder):
        ctx.holder = holder
        return x.clone()
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.holder.w + Sub.count, None

class Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, holder):
        ctx.holder = holder
        return x.view_as(x)
    @staticmethod
    def backward(ctx, grad):
        ctx.holder.k += 1
        return -grad, None

class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = (x * 2).as_subclass(Sub)
        result.k = 5
        return result
    @staticmethod
    def backward(ctx, grad):
        return grad * 2

class Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1
    @staticmethod
    def backward(ctx, grad):
        packed = (grad / 8).as_subclass(Sub)
        packed.k = 8
        return packed

class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x
    @staticmethod
    def backward(ctx, grad):
        return grad * 2

class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        weight.data.clamp_(-0.5, 0.5)
        return x * weight
    @staticmethod
    def backward(ctx, grad):
        return grad * 2, grad * 3

class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1
    @staticmethod
    def backward(ctx, grad):
        return grad * grad.k if isinstance(grad, Sub) else grad"""

_DEFINITIONS = {re.search(r"(?m)^(?:def |class )?(\w+)", text)[1]: text for text in _TEXT.split("\n\n")}


def definitions_for(source):
    """The definitions that this source names, and those that they name. Each uses only the ones above it."""
    needed = []
    for name, text in reversed(_DEFINITIONS.items()):
        if re.search(rf"(?<![.\w])(?<!def ){name}\b", source):
            needed.insert(0, text)
            source += "\n" + text
    return needed
