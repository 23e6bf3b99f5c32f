"""Every cause for which a patch breaks the graph. Reports and the docs' tables are made from these, without torch."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Topic(enum.Enum):
    SUBCLASS = enum.auto()
    LIBRARY = enum.auto()
    OUTPUT = enum.auto()
    QUANTISER = enum.auto()


class Cause(enum.Enum):
    """Each has its topic, what the program does, and the usual advice."""

    NEW_LEAF = (
        Topic.SUBCLASS,
        "making an instance that is a new leaf with `requires_grad=True`",
        "Pass `requires_grad=False`, or make it outside the compiled code",
    )
    CONSTRUCTION = (
        Topic.SUBCLASS,
        "making an instance from a list of tensors, from an array that must be converted, or from no tensor",
        "Make a tensor first, with `torch.as_tensor` or `torch.stack`",
    )
    CONVERSION = (
        Topic.SUBCLASS,
        "turning a wrapper into another subclass, or a tensor into a class that is left to torch",
        "Convert it outside the compiled code",
    )
    CLASS_ASSIGNMENT = (
        Topic.SUBCLASS,
        "setting `__class__` of a plain input, or to a class with another layout",
        "Use `tensor.as_subclass(cls)`",
    )
    CLASS_CHANGE = (
        Topic.SUBCLASS,
        "assigning a method or a special name to a class",
        "Change the class before the call",
    )
    METACLASS = (
        Topic.SUBCLASS,
        "a metaclass with `__call__` or `__instancecheck__`",
        "Use `as_subclass` to make an instance, and test `type(x)` or an attribute",
    )
    DESCRIPTOR = (
        Topic.SUBCLASS,
        "a descriptor that is written in C",
        "Make it a method or a property, or use it outside the compiled code",
    )
    HIDDEN_STATE = (
        Topic.SUBCLASS,
        "a class that hides its `__dict__`, or changes what a slot or `grad` gives",
        "Use it outside the compiled code",
    )
    INPUT_CHANGE = (
        Topic.SUBCLASS,
        "changing an input's size, strides, class or `requires_grad` in place, or registering a hook on it",
        "Do that before the call",
    )
    TENSOR_PROPERTY = (
        Topic.SUBCLASS,
        "using a property of Tensor that a graph does not hold, such as `_base` or `_version`; `retain_grad()`",
        "Do that outside the compiled code",
    )
    TENSOR_VALUES = (
        Topic.SUBCLASS,
        "a special method that needs the values, such as `__bool__`, `__array__` or `__repr__`",
        "Do that outside the compiled code",
    )
    DATA_AFTER_USE = (
        Topic.SUBCLASS,
        "assigning `.data`, or writing through it, in a graph whose backward pass needs that tensor",
        "Change the data before the compiled call, or after the backward pass",
    )
    DATA_ORDER = (
        Topic.SUBCLASS,
        "assigning `.data` of a plain tensor beside an instance's, in a swap, or to memory that is written or kept",
        "Do that outside the compiled code",
    )
    SHARED_DICT = (
        Topic.SUBCLASS,
        "setting an attribute of an instance whose `__dict__` another input shares",
        "Give each a dictionary of its own, or set the attribute before the call",
    )
    FINALISER = (
        Topic.SUBCLASS,
        "making an instance of a class that has `__del__`",
        "Remove `__del__`, or make the instance outside the compiled code",
    )
    OPERATOR_SEES_OBJECT = (
        Topic.SUBCLASS,
        "a custom operator that may look at an instance which compiled code makes or changes, or does so in backward",
        "Pass the operator what it reads, as arguments of their own",
    )
    BACKWARD_READS_CHANGE = (
        Topic.SUBCLASS,
        "changing what the backward of an `autograd.Function`, or a hook, looks up; reading `grad` there",
        "Save the value on `ctx` in `forward`, or put the call under `torch.compiler.disable`",
    )
    BACKWARD_OVERRIDE = (
        Topic.SUBCLASS,
        "a backward whose result depends on whether overrides fire, which is known only when `backward()` is called",
        "Compute on `tensor.as_subclass(torch.Tensor)` in the backward",
    )
    BACKWARD_AUTOCAST = (
        Topic.SUBCLASS,
        "under `autocast`, a backward that asks whether it is on, or computes on with a product in full precision",
        "Decorate the function with `torch.amp.custom_fwd` and `custom_bwd`, which settle its precision",
    )
    GRADIENT_CLASS = (
        Topic.SUBCLASS,
        "a backward or a hook that returns an instance as a gradient, or that tests the class of a wrapper gradient",
        "Return `gradient.as_subclass(torch.Tensor)`, or put the call under `torch.compiler.disable`",
    )
    HOOK_SEES_WRITE = (
        Topic.SUBCLASS,
        "making an instance that autograd saves, or setting its attribute, under the program's hooks on saved tensors",
        "Do that before the call",
    )
    GRAD_AND_BACKWARD = (
        Topic.SUBCLASS,
        "`backward()` in a graph that also uses an instance's `grad`",
        "Call `backward()` outside the compiled code",
    )
    MIN_OR_MAX = (
        Topic.SUBCLASS,
        "`min()` or `max()` of an instance that is an input, has attributes or overrides, or meets another class",
        "Use `torch.minimum` or `torch.maximum`",
    )
    KEY = (
        Topic.SUBCLASS,
        "a key that is a bound method of an instance, or an instance whose `__hash__` is not its identity",
        "Use a name or a number",
    )
    COPY = (
        Topic.SUBCLASS,
        "`copy.deepcopy` of an instance without its own `__deepcopy__`, or a copy of an object that pickles itself",
        "Call its constructor, or `clone()` for a tensor",
    )
    NEEDED_WHILE_COMPILING = (
        Topic.SUBCLASS,
        "giving `assume_constant_result` or `torch.overrides` something that compiled code made or changed",
        "Pass what the function reads of it, or call the function outside the compiled code",
    )
    UNSEEN_CLASS = (
        Topic.SUBCLASS,
        "a function that goes into the graph whole and would not see the class, as under `allow_in_graph`",
        "Pass `tensor.as_subclass(torch.Tensor)`",
    )
    MIXED_OVERRIDES = (
        Topic.SUBCLASS,
        "an instance that meets one of torch's own subclasses, such as a nested or a masked tensor",
        "Pass `tensor.as_subclass(torch.Tensor)`",
    )
    FUNCTION_MODE = (
        Topic.SUBCLASS,
        "an active `TorchFunctionMode` on torch 2.4 and 2.5",
        "Leave the mode, or use torch 2.6 or later",
    )
    WRITE_IN_SUBGRAPH = (
        Topic.SUBCLASS,
        "setting an outer attribute in `checkpoint` or an `autograd.Function`; writing to an outer tensor in backward",
        "Set it before or after that call",
    )
    RECOMPUTED = (
        Topic.SUBCLASS,
        "a `checkpoint` whose second run in eager would show, or would differ from its first",
        "Keep that step, such as a batch norm, outside the checkpoint, or allow graph breaks",
    )
    CONTEXT_MARK = (
        Topic.SUBCLASS,
        "`ctx.mark_dirty`; `ctx.set_materialize_grads(False)` with several results; with no trained argument, a"
        " `forward` that uses a trained tensor or the grad mode",
        "Return a new tensor from the function, or allow graph breaks",
    )
    SUBGRAPH_BOUNDARY = (
        Topic.SUBCLASS,
        "an instance that a higher-order operator would strip, such as one returned up to 2.9 with a tensor attribute"
        " computed inside",
        "Pass `tensor.as_subclass(torch.Tensor)` across, and convert on the other side",
    )
    SAVED_VIEW = (
        Topic.SUBCLASS,
        "an `autograd.Function` that saves a view and has side effects",
        "Save the tensor itself, or a clone",
    )
    UNUSUAL_LAYOUT = (
        Topic.SUBCLASS,
        "an instance that is sparse, nested or quantised by torch",
        "Use it outside the compiled code",
    )
    TANGENT = (Topic.SUBCLASS, "an input that has a forward-mode tangent", "Use `torch.func.jvp` in the compiled code")
    TRAINABLE_CONSTANT = (
        Topic.SUBCLASS,
        "an instance that requires grad, and that Dynamo would make a constant of the graph",
        "Pass it as an argument",
    )
    DISPATCH_OFF = (
        Topic.SUBCLASS,
        "a class's code that torch calls with dispatch turned off, as `torch.tensor([x, y])` does",
        "Use `torch.stack`, or make that call outside the compiled code",
    )
    GUARD_MANAGER = (
        Topic.SUBCLASS,
        "any instance on torch 2.4 and 2.5, with `torch._dynamo.config.enable_cpp_guard_manager` off",
        "Leave `enable_cpp_guard_manager` on",
    )
    UNUSUAL_CALL = (
        Topic.SUBCLASS,
        "a method of Tensor's or `object`'s that is called with unusual arguments",
        "Call it as a method, or outside the compiled code",
    )
    CACHED_CALL = (
        Topic.SUBCLASS,
        "a function under `lru_cache` that draws, has effects, takes a tensor, or reads what was just changed",
        "Call it before the compiled code, and pass its result in",
    )
    GENERATOR = (
        Topic.SUBCLASS,
        "a generator that outlives the graph, is dropped in `try` or given `@no_grad()`; "
        "up to 2.6, one that raises or that two consumers read in turns",
        "Collect its items in a list",
    )
    PYTHON_STATE = (
        Topic.SUBCLASS,
        "`numpy.random`; text made of what changes; up to 2.15, an outer `random.Random`, an error's message, or a "
        "dictionary that changes while it is being read; up to 2.5, an outer deque",
        "Do that outside the compiled code",
    )
    FAILS_IN_EAGER = (
        Topic.SUBCLASS,
        "a call that raises in eager too",
        "Correct the call, which raises in eager too",
    )
    CAUGHT_ERROR = (
        Topic.SUBCLASS,
        "under `except`, a step that may raise: `cholesky`, an index, mixed dtypes, a custom operator with `raise`",
        "Use a form that reports failure in its result, such as `cholesky_ex`",
    )
    WRAPPER_REPLACED = (
        Topic.SUBCLASS,
        "replacing a wrapper's inner tensor or its `data`",
        "Use `copy_` on it, or make a new wrapper",
    )
    WRAPPER_NAMESPACE = (
        Topic.SUBCLASS,
        "a wrapper's `__dict__` or `vars()`; deleting its metadata, or setting that with `object.__setattr__`",
        "Read and assign its attributes in the usual way",
    )
    WRAPPER_SUPER = (
        Topic.SUBCLASS,
        "a wrapper that reads a property of Tensor's through `super()`",
        "Read it outside the compiled code",
    )
    WRAPPER_METADATA = (
        Topic.SUBCLASS,
        "giving a wrapper metadata that holds a tensor, or that cannot be rebuilt while compiling",
        "Make the wrapper before the call",
    )
    WRAPPER_UNFINISHED = (
        Topic.SUBCLASS,
        "a wrapper whose inner tensors are not all set yet",
        "Finish making it before the call",
    )
    WRAPPER_SIZE = (
        Topic.SUBCLASS,
        "a wrapper whose `size` or `stride` takes no argument",
        "Let the override take `dim`",
    )
    WRAPPER_EFFECT = (
        Topic.SUBCLASS,
        "a wrapper's own code that changes state, prints, logs, or uses a clock, an iterator or `random`",
        "Keep state in an inner tensor and draw with torch; if it only fills a cache, run it once eagerly first",
    )
    WRAPPER_READS_CHANGE = (
        Topic.SUBCLASS,
        "changing a setting in compiled code before a wrapper's own code reads it",
        "Change it before the call",
    )
    WRAPPER_UNFLATTENED = (
        Topic.SUBCLASS,
        "a wrapper whose own code reads an attribute that `__tensor_flatten__` leaves out",
        "Put the attribute in the context that `__tensor_flatten__` returns",
    )
    COMPILER_FAILS = (
        Topic.SUBCLASS,
        "a wrapper that fails on fake tensors, or a subclass that the compiler fails on",
        "Let the class support that operator without reading values, or use it under `torch.compiler.disable`",
    )
    WRAPPER_OVERLAP = (
        Topic.SUBCLASS,
        "writing to an input that shares memory with another, in a graph with a wrapper",
        "Pass a clone of one of them",
    )

    OPAQUE_READS_CHANGE = (
        Topic.SUBCLASS,
        "changing a setting or a tensor that an `opaque` function reaches through a global or a closure",
        "Pass it as an argument, or change it before the call",
    )

    BIAS_CAST = (
        Topic.LIBRARY,
        "a 4-bit layer casts its bias after the compiled code has used it",
        "Convert the bias beforehand, and give the layer inputs of one dtype",
    )
    WEIGHT_REPACKING = (
        Topic.LIBRARY,
        "a 4-bit layer repacks its weight after the compiled code has used it",
        "Evaluate the model once before compiling it",
    )
    MODEL_OUTPUT_KEYS = (
        Topic.LIBRARY,
        "up to torch 2.6, a `ModelOutput` made from a dict with other keys than its fields, or in another order",
        "Pass the fields as keyword arguments",
    )
    MODEL_OUTPUT_WRITE = (
        Topic.LIBRARY,
        "on torch 2.6, writing to a `ModelOutput` that was made outside the graph",
        "Make a new one, or write to it outside the compiled code",
    )

    OUTPUT_ARGUMENT = (
        Topic.OUTPUT,
        "an argument that is some other object, a tensor subclass, or a tensor inside a `torch.func` transform",
        "Pass plain tensors, numbers or text",
    )
    OUTPUT_FORMATTED_EARLY = (
        Topic.OUTPUT,
        "an f-string that is kept in a variable while its tensor changes, or that on 2.4 shows a dynamic size",
        "Write the f-string in the call",
    )
    OUTPUT_IN_SUBGRAPH = (
        Topic.OUTPUT,
        "a call in a checkpointed region, `torch.cond` or an `autograd.Function`, unless its log level silences it",
        "Move the call out of there",
    )
    OUTPUT_IN_GENERATOR = (
        Topic.OUTPUT,
        "a call inside a generator that is returned or left unfinished; before torch 2.7, inside any",
        "Use a list or a loop",
    )
    OUTPUT_REDIRECTED = (
        Topic.OUTPUT,
        "output while the compiled code redirects `sys.stdout` or `sys.stderr`",
        "Redirect it outside the compiled function",
    )
    OUTPUT_RESULT_USED = (
        Topic.OUTPUT,
        "using the result of `write`, of a bar's `update`, or of an `item()` in a test with `is`",
        "Move the call out of the compiled function, or put it under `if not torch.compiler.is_compiling():`",
    )
    OUTPUT_CACHED = (
        Topic.OUTPUT,
        "a function under `lru_cache` that does more than emit output, or takes a tensor",
        "Move the call out of the compiled function, or put it under `if not torch.compiler.is_compiling():`",
    )
    WARNING_CAUGHT = (
        Topic.OUTPUT,
        "`warnings.warn` under `except`, or under a context manager that may catch or filter it",
        "Move the warning out of that block",
    )
    WARNING_IS_ERROR = (
        Topic.OUTPUT,
        "a warning that a filter turns into an error, in a graph that changes a tensor or an object",
        "Warn before the compiled call, or change the filter",
    )
    LOGGED_TRACEBACK = (
        Topic.OUTPUT,
        "`logger.exception`, `exc_info=` or `stack_info=`",
        "Log it outside the compiled function",
    )
    UNUSUAL_LOGGER = (
        Topic.OUTPUT,
        "a logger with its own way of testing levels, or one whose name is computed",
        "Get the logger and test its level outside the compiled function",
    )
    BAR_STATE = (
        Topic.OUTPUT,
        "reading or setting the state of a progress bar, such as `bar.n`",
        "Make the bar, and use its state, outside the compiled function",
    )
    BAR_LIFETIME = (
        Topic.OUTPUT,
        "a bar that outlives its graph, is iterated twice, or is of a class that overrides how bars are made",
        "Make the bar outside the compiled function",
    )

    OBSERVER = (
        Topic.QUANTISER,
        "an unfused `FakeQuantize` with a learnt scale or its own `calculate_qparams`, or whose observer has hooks or"
        " is not exactly one of torch's min-max, moving-average, histogram and fixed ones",
        "Use the default `FusedMovingAvgObsFakeQuantize`, or one of torch's own observers without hooks",
    )
    QUANTISER_IN_SUBGRAPH = (
        Topic.QUANTISER,
        "a fake-quantiser inside a checkpointed region, where eager observes a second time during backward",
        "Keep it out of the region",
    )
    FRESH_QUANTISER = (
        Topic.QUANTISER,
        "an unfused fake-quantiser made in compiled code, or a fresh per-channel one whose buffers that code reads "
        "first",
        "Make the model and run it once before compiling it",
    )

    def __init__(self, topic: Topic, summary: str, advice: str) -> None:
        self.topic, self.summary, self.advice = topic, summary, advice

    @property
    def label(self) -> str:
        """Users' stored reports hold this, so a cause is never renamed."""
        return self.name.lower().replace("_", "-")


class Refusal(NamedTuple):
    """One occasion on which a patch would not trace something."""

    cause: Cause
    happened: str
    advice: str
