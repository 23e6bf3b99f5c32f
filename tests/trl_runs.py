"""Short runs of TRL's trainers on a tiny QLoRA model."""

import os
from unittest import mock

import torch
from qlora_models import base_model, with_adapters


def _words(start, count):
    return "".join(f"w{2 + (start * 7 + step * 3) % 100} " for step in range(count))


def _tokenizer():
    import tokenizers
    import transformers

    vocabulary = {"pad": 0, "end": 1, **{f"w{number}": number for number in range(2, 128)}}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="pad"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="pad", eos_token="end")


def run_trainer(kind, folder, backend=None, resume=None, **settings):
    """Three steps with gradient accumulation, evaluation and saving. Returns the losses and the trained adapters."""
    import accelerate
    import datasets
    import trl

    if kind == "SFT":
        rows = [{"text": _words(row, 7)} for row in range(8)]
    else:
        rows = [{"prompt": _words(n, 3), "chosen": _words(n + 1, 4), "rejected": _words(n + 2, 4)} for n in range(8)]
    data, model = datasets.Dataset.from_list(rows), with_adapters(base_model(), True, target_modules=["q_proj"])
    steps = {"max_steps": 3, "logging_steps": 1, "eval_steps": 2, "save_steps": 2, "gradient_accumulation_steps": 2}
    settings |= {"torch_compile": True, "torch_compile_backend": backend} if backend else {}
    settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "eval_strategy": "steps"}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):  # A trainer passes its settings on through the environment.
        arguments = getattr(trl, f"{kind}Config")(str(folder), report_to=[], max_length=16, **steps, **settings)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=arguments, processing_class=_tokenizer(), train_dataset=data, eval_dataset=data
        )
        torch.manual_seed(0)
        trainer.train(resume_from_checkpoint=resume)
    losses = [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    return losses, [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
