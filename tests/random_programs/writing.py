"""For writing a program out in the words of the random ones, so that their judge can compare it."""

from random_programs import wrappers
from random_programs.judge import Outcome
from random_programs.program import Program

CALL, BACKWARD = "r = program(a, b, p)", "backward(plain_loss(r))"
HOOKED_CALL = f"with saved_tensors_hooks(pack, lambda tensor: tensor): {CALL}"
IN_INFERENCE = f"with torch.inference_mode(): {CALL}"
TRAINED = "a = new(Sub, noise(), True, 2); b = new(Sub, noise(), True, 2); p = noise().requires_grad_()"
FROZEN = "a = new(Sub, noise(), False, 2); b = new(Sub, noise(), False, 2); p = noise()"
WRAPPED = "a = wrap(noise(), True); b = wrap(noise()); p = noise().requires_grad_()"
INFERRED = "with torch.inference_mode(): a = new(Sub, noise(), False, 2)"
PARAMETER = {"base": "torch.nn.Parameter"}
RIGHT = (Outcome.UNBROKEN, Outcome.BROKEN, Outcome.SAVES_OTHERS, Outcome.WRAPPER_VERSION)
LOGGING = """\
@classmethod
def __torch_function__(cls, func, types, args=(), kwargs=None):
    LOG.append(func.__name__)
    return super().__torch_function__(func, types, args, kwargs or {})"""
KEEPING = """\
@classmethod
def __torch_function__(cls, func, types, args=(), kwargs=None):
    result = super().__torch_function__(func, types, args, kwargs or {})
    if isinstance(result, cls):
        result.parents = args
    return result"""
UNWRAPPING = """\
@classmethod
def __torch_function__(cls, func, types, args=(), kwargs=None):
    plain = [a.as_subclass(torch.Tensor) if isinstance(a, cls) else a for a in args]
    with torch._C.DisableTorchFunctionSubclass():
        return func(*plain, **(kwargs or {}))"""


def program(body, result, *steps, members=(), base="torch.Tensor", in_module=False):
    return Program(0, base, members, (), tuple(body.split("; ")), (result,), steps, in_module, dynamic=False)


def over_wrappers(body, result, *steps, members=()):
    written = program(body, result, *steps, members=members, base="Base")
    return wrappers.generate(0).but(**vars(written))
