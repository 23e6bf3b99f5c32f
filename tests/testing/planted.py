"""Three sound subclasses, and copies of them with one defect each."""

import copy
import fractions
import itertools

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from dynamo_subclass_fix import TraceableTensor

aten = torch.ops.aten
#: Class name to the factory and the law that must catch it.
DEFECTS = {}


def caught_by(law):
    def register(cls):
        DEFECTS[cls.__name__] = (cls.of, law)
        return cls

    return register


class Halves(torch.Tensor):
    """Sound. Stands for `(first + second) * gain`; views and copies keep the class, and the rest is dense."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, first, second, gain=1.0):
        return torch.Tensor._make_wrapper_subclass(cls, first.shape, strides=first.stride(), dtype=first.dtype)

    def __init__(self, first, second, gain=1.0):
        self.first, self.second, self.gain = first, second, gain

    @classmethod
    def of(cls, tensor):
        return cls(tensor * 0.375, tensor * 0.125, 2.0)

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["first", "second"], self.gain

    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["first"], inner["second"], gain)

    def whole(self):
        return (self.first + self.second) * self.gain

    def each(self, change):
        return type(self)(change(self.first), change(self.second), self.gain)

    def store(self, values):
        self.first.copy_(values / self.gain * 0.75)
        self.second.copy_(values / self.gain * 0.25)

    def take_parts_of(self, other):
        self.first.copy_(other.first)
        self.second.copy_(other.second)

    def view_by(self, func, args, kwargs):
        return self.each(lambda inner: func(inner, *args, **kwargs))

    def cloned(self, kwargs):
        return self.each(lambda inner: inner.clone(**kwargs))

    def detached(self):
        return self.each(torch.detach)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, self = kwargs or {}, args[0]
        if func is aten.detach.default:
            return self.detached()
        if func is aten.clone.default:
            return self.cloned(kwargs)
        if func is aten.copy_.default and type(args[1]) is type(self) and self.gain == args[1].gain:
            self.take_parts_of(args[1])
            return self
        if func.is_view:
            return self.view_by(func, args[1:], kwargs)
        dense_args, dense_kwargs = tree_map_only(Halves, lambda halves: halves.whole(), (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        if func._schema.is_mutable and isinstance(self, Halves):
            self.store(result)
            return self
        return result


class Box(torch.Tensor):
    """Sound. Passes every operator on to `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, **cls.outer(inner))

    def __init__(self, inner):
        self.inner = inner

    @staticmethod
    def outer(inner):
        return {"size": inner.shape, "strides": inner.stride(), "dtype": inner.dtype}

    @classmethod
    def of(cls, tensor):
        return cls(tensor)

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(Box, lambda box: box.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result) if func._schema.is_mutable else result


class Tagged(torch.Tensor):
    """Sound, and no wrapper. Results inherit the tag."""

    @classmethod
    def of(cls, tensor):
        tagged = tensor.as_subclass(cls)
        tagged.tag = "metres"
        return tagged

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, Tagged) and isinstance(args[0], Tagged) and cls.passes_tag_through(func):
            result.tag = args[0].tag
        return result

    @staticmethod
    def passes_tag_through(func):
        return True

    def new_empty(self, *args, **kwargs):  # deepcopy needs it.
        return super().new_empty(*args, **kwargs).as_subclass(type(self))


@caught_by("flatten_round_trip")
class UnflattenDropsMetadata(Halves):
    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["first"], inner["second"])


@caught_by("flatten_round_trip")
class UnflattenSwapsTensors(Halves):
    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["second"], inner["first"], gain)


@caught_by("flatten_round_trip")
class UnflattenReturnsBaseClass(Halves):
    @staticmethod
    def __tensor_unflatten__(inner, gain, size, stride):
        return Halves(inner["first"], inner["second"], gain)


@caught_by("flatten_round_trip")
class UnflattenCopies(Halves):
    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["first"].clone(), inner["second"].clone(), gain)


@caught_by("inner_tensors_declared")
class ForgetsAnInnerTensor(Halves):
    def __tensor_flatten__(self):
        return ["first"], self.gain

    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["first"], torch.zeros_like(inner["first"]), gain)


@caught_by("metadata_comparable")
class TensorInContext(Halves):
    def __tensor_flatten__(self):
        return ["first"], (self.second, self.gain)

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["first"], *context)


class Settings:
    def __init__(self, gain):
        self.gain = gain


@caught_by("metadata_comparable")
class ContextWithoutEquality(Halves):
    def __tensor_flatten__(self):
        return ["first", "second"], Settings(self.gain)

    @classmethod
    def __tensor_unflatten__(cls, inner, settings, size, stride):
        return cls(inner["first"], inner["second"], settings.gain)


@caught_by("metadata_guarded")
class GuardAcceptsAnything(Halves):
    @classmethod
    def __metadata_guard__(cls, before, now):
        return True


@caught_by("metadata_guarded")
class DefaultGainLeftOutOfContext(Halves):
    """Passes the round trip, since the factory uses only the default."""

    @classmethod
    def of(cls, tensor):
        return cls(tensor * 0.75, tensor * 0.25)

    def __tensor_flatten__(self):
        return ["first", "second"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["first"], inner["second"])


@caught_by("outer_matches_content")
class ClaimsToBeContiguous(Box):
    @staticmethod
    def outer(inner):
        return {"size": inner.shape, "dtype": inner.dtype}


@caught_by("outer_matches_content")
class ClaimsToBeFloat32(Box):
    @staticmethod
    def outer(inner):
        return {"size": inner.shape, "strides": inner.stride()}


@caught_by("outer_matches_content")
class ClaimsTheReversedShape(Box):
    @staticmethod
    def outer(inner):
        return {"size": inner.shape[::-1], "strides": inner.stride()[::-1], "dtype": inner.dtype}


@caught_by("rules_match_dense")
class SineOfEachPart(TraceableTensor):
    codes: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def of(cls, tensor):
        return cls(tensor * 4, tensor.new_tensor(0.25))

    def dense(self):
        return self.codes * self.scale


SineOfEachPart.apply_to_inner(aten.sin)


@caught_by("detach_aliases")
class DetachCopies(Halves):
    def detached(self):
        return self.each(torch.clone)


@caught_by("parameter_keeps_class")
class DetachGivesPlain(Halves):
    def detached(self):
        return self.whole()


@caught_by("views_alias")
class ViewsCopy(Halves):
    def view_by(self, func, args, kwargs):
        return self.each(lambda inner: func(inner.clone(), *args, **kwargs))


@caught_by("views_alias")
class ViewsAreDense(Halves):
    def view_by(self, func, args, kwargs):
        return func(self.whole(), *args, **kwargs)


@caught_by("views_alias")
class WritesRebind(Halves):
    def store(self, values):
        self.first, self.second = values / self.gain * 0.75, values / self.gain * 0.25


@caught_by("writes_land")
class WritesAreLost(Halves):
    def store(self, values):
        pass


@caught_by("writes_land")
class WritesMissTheSmallPart(Halves):
    def store(self, values):
        self.first.copy_(values / self.gain * 0.75)


@caught_by("writes_land")
class CopyMissesTheSmallPart(Halves):
    def take_parts_of(self, other):
        self.first.copy_(other.first)


@caught_by("copies_independent")
class CloneSharesOnePart(Halves):
    def cloned(self, kwargs):
        return type(self)(self.first.clone(), self.second, self.gain)


@caught_by("copies_independent")
class CloneDropsMetadata(Halves):
    def cloned(self, kwargs):
        return type(self)(self.first.clone(), self.second.clone())


@caught_by("copies_independent")
class DeepCopyIsShallow(Halves):
    def __deepcopy__(self, memo):
        return copy.copy(self)


@caught_by("serialisation_keeps_everything")
class PickleDropsMetadata(Halves):
    def __reduce_ex__(self, protocol):
        return type(self), (self.first, self.second)


@caught_by("serialisation_keeps_everything")
class ParameterThatLoadsAsPlain(torch.nn.Parameter):
    @classmethod
    def of(cls, tensor):
        return cls(tensor)


@caught_by("copies_independent")
class ParameterWhoseDeepCopyForgets(torch.nn.Parameter):
    @classmethod
    def of(cls, tensor):
        parameter = cls(tensor)
        parameter.bits = 4
        return parameter


@caught_by("detach_aliases")
class DetachLosesTheTag(Tagged):
    @staticmethod
    def passes_tag_through(func):
        return func is not torch.Tensor.detach


@caught_by("compiled_forward")
class BranchesOnValues(Halves):
    def whole(self):
        return super().whole() if self.second.abs().sum() > 0 else self.first * self.gain


calls = itertools.count()


@caught_by("no_hidden_state")
class ReadsHiddenState(Halves):
    def whole(self):
        return super().whole() + next(calls)


@caught_by("no_side_effects")
class CountsItsUses(Halves):
    uses = 0

    def whole(self):
        CountsItsUses.uses += 1
        return super().whole()


@caught_by("no_side_effects")
class PrintsEachUse(Halves):
    def whole(self):
        print("unpacking")
        return super().whole()


@caught_by("compiled_backward")
class TransposeWrongOnlyWhenTraced(Halves):
    """`x @ w` needs no transpose until the backward pass."""

    def view_by(self, func, args, kwargs):
        if func is not aten.t.default:
            return super().view_by(func, args, kwargs)
        if torch._C._current_graph_task_id() == -1:
            raise NotImplementedError(func)
        return self.each(lambda inner: inner.t() if type(inner) is torch.Tensor else -inner.t())


@caught_by("no_needless_recompilation")
class ScaleAsAFloat(Halves):
    @classmethod
    def of(cls, tensor):
        largest = tensor.abs().max().item()
        return cls(tensor / largest * 0.75, tensor / largest * 0.25, largest)


@caught_by("dynamic_shapes")
class SizeInContext(Halves):
    def __tensor_flatten__(self):
        return ["first", "second"], (self.gain, tuple(int(length) for length in self.shape))

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["first"], inner["second"], context[0])


class Halved(TraceableTensor):
    halves: torch.Tensor

    def dense(self):
        return self.halves * 2

    @classmethod
    def of(cls, tensor):
        return cls(tensor / 2)


@caught_by("meta_round_trip")
class EmptiesToDense(Halved):
    pass


EmptiesToDense.implements(aten.empty_like)(lambda x, **options: torch.empty(x.shape, device=options.get("device")))


@caught_by("shards_match_dense")
class StoredUpsideDown(Halved):
    def dense(self):
        return self.halves.flip(0) * 2


StoredUpsideDown.shard_along(0, {"halves": 0})


@caught_by("safetensors_round_trip")
class HoldsAFraction(Halved):
    share: object = fractions.Fraction(1, 2)


@caught_by("export_matches_eager")
class ReadsItsValues(Halved):
    def dense(self):
        return self.halves * (2 if self.halves.sum() > 0 else 3)
