"""Tiny random models of many transformers architectures, in 4 bits and with adapters, and batches to train them on."""

from typing import NamedTuple

import torch
from qlora_models import batch, four_bit, with_adapters

_COMMON = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {"intermediate_size": 64, "num_key_value_heads": 2}
_BOTH_HALVES = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_attention_heads": 2}
_BOTH_HALVES |= {"encoder_layers": 1, "decoder_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


class Architecture(NamedTuple):
    model_type: str
    head: str
    targets: list
    sizes: dict


ARCHITECTURES = {
    "Llama": Architecture("llama", "CausalLM", ["q_proj"], _DECODER),
    "Mistral": Architecture("mistral", "CausalLM", ["q_proj"], _DECODER),
    "Qwen2": Architecture("qwen2", "CausalLM", ["q_proj"], _DECODER),
    "Gemma 2": Architecture("gemma2", "CausalLM", ["q_proj"], {**_DECODER, "head_dim": 32}),
    "Phi-3": Architecture("phi3", "CausalLM", ["qkv_proj"], _DECODER),
    "GPT-NeoX": Architecture("gpt_neox", "CausalLM", ["dense"], {"intermediate_size": 64}),
    "Falcon": Architecture("falcon", "CausalLM", ["dense"], {}),
    "OPT": Architecture("opt", "CausalLM", ["q_proj"], {"ffn_dim": 64}),
    "Mixtral": Architecture("mixtral", "CausalLM", ["q_proj"], {**_DECODER, "num_local_experts": 2}),
    "Qwen2-MoE": Architecture(
        "qwen2_moe",
        "CausalLM",
        ["q_proj", "down_proj"],
        {**_DECODER, **_EXPERTS, "shared_expert_intermediate_size": 64},
    ),
    "BERT classifier": Architecture("bert", "SequenceClassification", ["query"], {"intermediate_size": 64}),
    "T5": Architecture("t5", "Seq2SeqLM", ["q"], {"d_ff": 64, "d_kv": 32, "num_decoder_layers": 1}),
    "BART": Architecture("bart", "Seq2SeqLM", ["q_proj"], _BOTH_HALVES),
    "Whisper": Architecture(
        "whisper", "SpeechSeq2Seq", ["q_proj"], {**_BOTH_HALVES, "num_mel_bins": 8, "max_source_positions": 4}
    ),
    "ViT": Architecture("vit", "ImageClassification", ["fc1", "dense"], {"intermediate_size": 64, "image_size": 32}),
}


def build(name, checkpointing=True, **settings):
    """Dropout keeps its default, so that a comparison with eager also shows whether the random stream is the same."""
    import transformers

    model_type, head, targets, sizes = ARCHITECTURES[name]
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=128, **tokens, **_COMMON, **sizes, **settings)
    config.use_cache = False
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).float()
    for path, layer in list(model.base_model.named_modules()):
        # Routers stay as they are, and so does T5's `wo`, as when transformers quantises.
        if type(layer) is torch.nn.Linear and layer.out_features >= 64 and not path.endswith(".wo"):
            parent, _, child = path.rpartition(".")
            setattr(model.base_model.get_submodule(parent), child, four_bit(layer))
    model.is_loaded_in_4bit = True
    # In these two, a checkpoint's input needs no gradient, so a re-entrant one would lose the adapters' in eager too.
    reentrant = model_type not in ("bart", "whisper")
    return with_adapters(model, checkpointing, reentrant, target_modules=targets, task_type=None)


def batches(name):
    head, made = ARCHITECTURES[name].head, []
    for seed in range(2):
        inputs, generator = batch(seed), torch.Generator().manual_seed(seed)
        if head == "ImageClassification":
            inputs = {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
        elif head == "SpeechSeq2Seq":
            inputs = {"input_features": torch.randn(2, 8, 8, generator=generator), "labels": inputs["labels"]}
        made.append({**inputs, "labels": torch.tensor([0, 1])} if head.endswith("Classification") else inputs)
    return made
