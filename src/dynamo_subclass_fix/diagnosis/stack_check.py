"""A tiny QLoRA model on the installed transformers, peft and bitsandbytes, which must train as one right graph."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dynamo_subclass_fix.diagnosis.watching import watch

LIBRARIES = ("transformers", "peft", "bitsandbytes")
_WIDTH, _VOCABULARY = 64, 32


def installed_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name) is not None]


class _Perceptron(torch.nn.Module):
    """Stands in for a language model where transformers is not installed."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.q_proj = torch.nn.Embedding(_VOCABULARY, _WIDTH), torch.nn.Linear(_WIDTH, _WIDTH)

    def forward(self, input_ids: Tensor, **_: Tensor) -> dict[str, Tensor]:
        return {"loss": self.q_proj(self.embedding(input_ids)).square().mean()}


def _build(libraries: list[str], device: str) -> Any:
    torch.manual_seed(0)
    model: Any = _language_model() if "transformers" in libraries else _Perceptron()
    if "bitsandbytes" in libraries:
        _quantise(model)
    model = model.to(device)
    if "peft" in libraries:
        import peft

        is_language_model = "transformers" in libraries
        model = peft.prepare_model_for_kbit_training(model, is_language_model, {"use_reentrant": False})
        task = "CAUSAL_LM" if is_language_model else None
        adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type=task)
        model = peft.get_peft_model(model, adapters)
    return model.train()


def _language_model() -> torch.nn.Module:
    import transformers

    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=_VOCABULARY, **sizes))


def _quantise(model: Any) -> None:
    """transformers would do this while loading, but its older releases only on a GPU."""
    from bitsandbytes.nn import Linear4bit

    for parent in list(getattr(model, "base_model", model).modules()):
        for name, old in list(parent.named_children()):
            if type(old) is torch.nn.Linear:
                new = Linear4bit(old.in_features, old.out_features, old.bias is not None, quant_type="nf4")
                new.load_state_dict(old.state_dict())
                setattr(parent, name, new)
    model.is_loaded_in_4bit = True


def _train(model: torch.nn.Module, forward: Callable[..., Any], device: str) -> list[Tensor]:
    trained, results = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    for step in range(2):  # A second graph would show at the second step.
        tokens = ((torch.arange(16, device=device) * 5 + step) % _VOCABULARY).view(2, 8)
        mask = (torch.arange(16, device=device) < 15 - step).long().view(2, 8)
        loss = forward(input_ids=tokens, attention_mask=mask, labels=tokens)["loss"]
        results += [loss.detach(), *torch.autograd.grad(loss, trained)]
    return results


def check_the_stack_trains(libraries: list[str], backend: str) -> None:
    """Raises unless two steps take one graph, and give eager's losses and gradients."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        reference, model = _build(libraries, device), _build(libraries, device)
        expected = _train(reference, reference, device)
    except Exception as error:
        raise RuntimeError(f"these libraries cannot train it eagerly either, on the {device}: {error!r}") from error
    try:
        with watch() as report:
            results = _train(model, torch.compile(model, backend=backend), device)
    except Exception as error:
        if not (report.breaks or report.fallbacks):
            raise
        raise AssertionError(f"it raised {type(error).__name__}.\n{report}") from error
    if not report.one_graph:
        raise AssertionError(str(report))
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
