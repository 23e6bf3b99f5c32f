"""The common causes of Dynamo's own graph breaks: how it words each, what it means, and what to do."""

from __future__ import annotations

from typing import NamedTuple


class DynamoCause(NamedTuple):
    #: Stored in reports, so it never changes.
    name: str
    #: Sought in Dynamo's message. A line `via FILE` is added for each frame below the user's, innermost first.
    pattern: str
    #: `{what}` is the first of the pattern's groups that matched.
    reason: str
    #: For a line that the user can edit. Its fields are those of `advice._phrases`.
    advice: str
    #: What a user can do if the line is in a library, beyond avoiding it.
    from_outside: str = ""


_GUARD = "put the call under `if not torch.compiler.is_compiling():`"
_OUTPUT = f"{{defer}} Or {_GUARD}, which drops the output."
_DECORATOR = "`@dynamo_subclass_fix.opaque(like=...)`"
_OPAQUE = (
    f"Put {_DECORATOR} on {{function}} to make it one operator in the graph. "
    "`like` takes the same arguments and returns empty tensors shaped like the results."
)
_SCALARS = "`torch._dynamo.config.capture_scalar_outputs = True`"
_NAME = r"([\w.]*\w)"

#: The first that matches counts.
DYNAMO_CAUSES = (
    DynamoCause(
        "optimizer",
        r"\bvia .*/torch/optim/|Optimizer\.zero_grad",
        "torch's optimisers break the graph on purpose around `step()` and `zero_grad()`",
        "Call them outside the compiled function. To compile the update too, compile `optimizer.step` by itself.",
    ),
    DynamoCause(
        "ddp-wrapper",
        r"\A(?:(?!via ).*\n)*(?:via .*/torch/.*\n)*via .*/torch/nn/parallel/distributed\.py|DistributedDataParallel\b",
        "DistributedDataParallel's own `forward` cannot be traced",
        "Compile the model and then wrap it: `DistributedDataParallel(torch.compile(model))`.",
    ),
    DynamoCause(
        "explicit",
        r"skip function graph_break|torch\._dynamo\.graph_break\(\)",
        "`torch._dynamo.graph_break()` asks for a break",
        "Remove the call if the break is no longer needed.",
    ),
    DynamoCause(
        "disabled-function",
        r"disable\(\)(?:`d| wrapped) function",
        "it calls a function that is marked `torch.compiler.disable`",
        f"Remove the decorator if the function can be traced. If it cannot, use {_DECORATOR} instead.",
    ),
    DynamoCause(
        "print",
        r"builtin:? print\b|\b(?:TextIOWrapper|EncodedFile|OutStream|StringIO)\)+ (?:write|flush)\b",
        "printing cannot be part of a graph",
        _OUTPUT,
        "{defer}",
    ),
    DynamoCause(
        "logging",
        r"Logger\b.* not supported|/logging/__init__\.py",
        "logging cannot be part of a graph",
        _OUTPUT,
        "{defer}",
    ),
    DynamoCause(
        "warning", r"builtin `?_warnings\.warn\b", "`warnings.warn` cannot be part of a graph", _OUTPUT, "{defer}"
    ),
    DynamoCause(
        "progress-bar",
        r"\btqdm\.(?:std|auto|asyncio|notebook|__\w+__)|/tqdm/\w+\.py",
        "Dynamo skips tqdm's code",
        "{defer} Or leave the bar out when `torch.compiler.is_compiling()`, or keep its loop outside the compiled "
        "function.",
        "{defer}",
    ),
    DynamoCause(
        "failed-assertion",
        r"generic_jump ConstantVariable|Data-dependent assertion failed|Assertion failed on symbolic",
        "an `assert` fails for these inputs",
        "Correct the inputs or the assertion: it fails in eager too.",
    ),
    DynamoCause(
        "data-dependent-size",
        r"Could not (?:guard on|extract specialized integer from) data-dependent",
        "the code must know a number or a size that depends on a tensor's data",
        "State what you know of it with `torch._check(n > 0)` before it is used, or use `torch.where` on tensors.",
    ),
    DynamoCause(
        "tensor-branch",
        r"Data-dependent (?:branching|jump)|Dynamic control flow|builtin:? bool \[.*TensorVariable",
        "a branch depends on a tensor's value, which is unknown while compiling",
        "Compute both sides and choose with `torch.where(condition, a, b)`, or use `torch.cond`.",
    ),
    DynamoCause(
        "tensor-slice",
        r"Dynamic slicing",
        "a slice's bound is a tensor, so the result's shape depends on data",
        "Keep the shape and mask instead, as in `x * (torch.arange(len(x)) < n)`, or pass the bound as a Python int.",
    ),
    DynamoCause(
        "tensor-to-list",
        r"\btolist\b",
        "`tolist()` copies a tensor's values into Python",
        "Work on the tensor itself, and call `tolist()` on the result outside the compiled function.",
    ),
    DynamoCause(
        "tensor-to-number",
        r"Tensor\.item\b|aten\._local_scalar_dense",
        "`item()`, `float()` or `int()` copies a tensor's value into Python",
        f"Keep the value as a tensor, or set {_SCALARS}.",
        f"Try {_SCALARS}.",
    ),
    DynamoCause(
        "tensor-comparison",
        r"[Dd]ata dependent operator(?s:.*?)aten\.(\w+)",
        "`torch.{what}` returns a Python value that depends on a tensor's data",
        "Use a form that returns a tensor, such as `(a == b).all()` or `torch.isclose(a, b).all()`.",
    ),
    DynamoCause(
        "data-dependent-shape",
        r"[Dd]ynamic shape operator(?s:.*?)aten\.(\w+)",
        "the shape of the result of `{what}` depends on a tensor's data",
        "Keep the shape fixed with `torch.where(mask, x, 0)`, or set "
        "`torch._dynamo.config.capture_dynamic_output_shape_ops = True`.",
    ),
    DynamoCause("raw-pointer", r"\bdata_ptr\b|DataPtrVariable", "`data_ptr()` reads a raw pointer", _OPAQUE),
    DynamoCause("native-call", r"\b_?ctypes\b|FuncPtr\b", "it calls native code through ctypes", _OPAQUE),
    DynamoCause(
        "backward",
        r"Tensor\.backward\b|torch\.autograd\.grad\b|function `?grad`? in file .*autograd",
        "it runs the backward pass inside the compiled function",
        "Return the loss and call `backward()` outside; the backward pass is compiled all the same.",
    ),
    DynamoCause(
        "requires-grad",
        r"Tensor\.requires_grad|requires_grad_\(\)",
        "it changes a tensor's `requires_grad`",
        "Set `requires_grad` before the compiled function is called, or differentiate with `torch.func.grad`.",
    ),
    DynamoCause(
        "parameter-construction",
        r"nn_parameter construction|nn\.Parameter\(\)|Parameter not python_constant",
        "it makes a parameter or a module",
        "Build it once, in `__init__`, and only use it in the compiled function.",
    ),
    DynamoCause(
        "recurrent-module",
        r"RNN, GRU",
        "Dynamo does not trace `nn.RNN`, `nn.GRU` and `nn.LSTM` by default",
        "Set `torch._dynamo.config.allow_rnn = True`, or loop over `nn.LSTMCell` or `nn.GRUCell`.",
        "Set `torch._dynamo.config.allow_rnn = True`.",
    ),
    DynamoCause(
        "numpy",
        r"numpy function <(?:function|built-in function) (\w+)",
        "NumPy's `{what}` has no counterpart that Dynamo can trace",
        f"Use torch's operators instead, or put {_DECORATOR} on {{function}}.",
    ),
    DynamoCause(
        "sparse-tensor",
        r"sparse Tensor",
        "Dynamo does not trace sparse tensors",
        "Convert the tensor with `to_dense()` outside the compiled function.",
    ),
    DynamoCause(
        "random-state",
        r"Variable\(Generator\)|torch\._C\.Generator|\bmanual_seed\b|\bRandom\.\w+",
        "it seeds or uses a random generator that a graph cannot hold",
        "Seed outside the compiled function and draw with `torch.rand` or `torch.randn`, without `generator=`. "
        "Or draw outside and pass the numbers in as a tensor.",
    ),
    DynamoCause(
        "deepcopy",
        r"copy\.deepcopy",
        "Dynamo does not trace `copy.deepcopy`",
        "Copy a tensor with `x.detach().clone()`, and other objects outside the compiled function.",
    ),
    DynamoCause(
        "clock",
        r"builtin `?time\.\w+|Call to a time function|datetime\.datetime",
        "it reads the clock or sleeps",
        f"Time the compiled function from outside, or {_GUARD}.",
    ),
    DynamoCause(
        "file-access",
        r"builtin:? open\b|builtin `?(?:posix|nt|_?io)\.\w+",
        "it uses a file or the operating system",
        f"Do that outside the compiled function and pass the result in, or {_GUARD}.",
    ),
    DynamoCause(
        "tensor-to-text",
        r"builtin:? (?:str|repr) \[.*TensorVariable|(?:str|repr)\(\) on [Tt]ensor",
        "it turns a tensor's values into text",
        f"Return the tensor and format it outside the compiled function, or {_GUARD}.",
    ),
    DynamoCause(
        "context-manager",
        r"(?:BEFORE_WITH|SETUP_WITH|Unsupported context manager)(?s:.*?)Variable\((\w+)\)",
        "Dynamo cannot enter a `{what}` in a `with` statement",
        "Enter it outside, around the call of the compiled function.",
    ),
    DynamoCause(
        "exception",
        r"Observed exception",
        "the function raises an exception for these inputs",
        "Check for the condition before the compiled function is called, or catch the exception inside it.",
    ),
    DynamoCause(
        "native-function",
        rf"(?:unsupported|trace the)(?: Python)? builtin `?{_NAME}(?:\.? This function|\.?`|\. Please)",
        "`{what}` is written in C, so Dynamo cannot look inside",
        "If its result is always the same, call it through a function marked "
        "`@torch.compiler.assume_constant_result`. If it works on tensors, call it through a function marked "
        f"{_DECORATOR}. If it can be left out, {_GUARD}.",
    ),
    DynamoCause(
        "skipped-function",
        rf"skip function {_NAME}|in skipfiles: {_NAME}|marked as skipped(?s:.*?)function `{_NAME}`",
        "`{what}` lies in code that Dynamo skips",
        f"If it can be left out, {_GUARD}.{{dont_skip}} If its result is always the same, call it through a function "
        "marked `@torch.compiler.assume_constant_result`. Does it print, warn or log? {defer}",
    ),
)

#: Causes in transformers' models, which are known by the source of the lines that lead to the break.
MODEL_CAUSES = (
    DynamoCause(
        "expert-routing",
        r"/transformers/models/.*: .*(?:expert_mask|expert_hit|top_x|expert_size|expert_idx)",
        "which tokens go to which expert depends on data, and so do the sizes of the experts' inputs",
        "The results are eager's. transformers 5 routes tokens inside the graph; on transformers 4 the break stays.",
    ),
    DynamoCause(
        "layer-drop",
        r"/transformers/models/.*: .*(?:layerdrop|skip_the_layer)",
        "layer drop skips layers at random",
        "The results are eager's. For one graph, set each `layerdrop` in the model's configuration to 0.",
    ),
)

UNKNOWN_ADVICE = "Move this out of the compiled function, or write it with tensor operators."
UNKNOWN_AS_OPERATOR = (
    f" If it takes and returns tensors, {_DECORATOR} on {{function}} makes it one operator in the graph."
)
IN_A_LIBRARY = (
    "The line is in {library}. Avoid the option or the call that leads to it, or compile only the modules that do not "
    "contain it. Another release of {library} or of torch may not have this break."
)
