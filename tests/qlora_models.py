"""Small random language models with quantised layers and LoRA adapters, for tests and benchmarks."""

import tempfile

import torch

SIZES = {
    "tiny": {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4},
    # The layer sizes of SmolLM2-135M.
    "small": {"vocab_size": 1024, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9},
    # Those of Llama 3 8B.
    "large": {"vocab_size": 1024, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
}
_KEY_VALUE_HEADS = {"tiny": 2, "small": 3, "large": 8}


def four_bit(linear, quant_type="nf4", double_quant=False, compute_dtype=None):
    """A `Linear4bit` with the weights of `linear`, which has never been called."""
    from bitsandbytes.nn import Linear4bit

    has_bias = linear.bias is not None
    layer = Linear4bit(linear.in_features, linear.out_features, has_bias, compute_dtype, double_quant, quant_type)
    layer.to(linear.weight.dtype).load_state_dict(linear.state_dict())
    # Newer releases repack the weights on some CPUs at the first evaluation, after which they cannot be trained.
    layer.support_avx512bf16_for_cpu = False
    return layer.to("cpu")


def twins(**settings):
    """Two equal 4-bit layers, one to run eagerly and one to compile."""
    linear = torch.nn.Linear(64, 64)
    return four_bit(linear, **settings), four_bit(linear, **settings)


def base_model(convert=four_bit, architecture="llama", size="tiny", layers=1, **settings):
    """The same random model on every call, with `convert(linear)` in place of each linear layer but the head.

    `convert=None` leaves it unquantised. The layers are swapped here because transformers 4.49 quantises on GPUs only.
    """
    import transformers

    torch.manual_seed(0)
    settings = {**SIZES[size], "num_key_value_heads": _KEY_VALUE_HEADS[size], "use_cache": False, **settings}
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=layers, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parent in list(model.base_model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is not torch.nn.Linear:
                continue
            if child.bias is not None:
                torch.nn.init.normal_(child.bias, std=0.02)
            if convert is not None:
                setattr(parent, name, convert(child))
    kinds = {type(module).__name__ for module in model.modules()}
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = "Linear4bit" in kinds, "Linear8bitLt" in kinds
    return model


def loaded_on_gpu(quantisation, dtype=torch.float32, **settings):
    """`base_model`, saved and then loaded with these arguments of `BitsAndBytesConfig`."""
    import transformers

    config = transformers.BitsAndBytesConfig(**quantisation)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            base_model(None, **settings).to(dtype).save_pretrained(folder)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, quantization_config=config, device_map={"": 0}, torch_dtype=dtype)


def with_adapters(model, checkpointing=False, reentrant=True, **lora):
    """`model` prepared for training as peft's guide does it, by default with an adapter on every linear layer."""
    import peft

    model = peft.prepare_model_for_kbit_training(model, checkpointing, {"use_reentrant": reentrant})
    torch.manual_seed(1)
    lora = {"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **lora}
    model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero, they would hide a wrong gradient of lora_A.
            torch.nn.init.normal_(parameter, std=0.01)
    return model.train()


def batch(seed=0, tokens=8):
    """Two sequences for a model of any size; the second is padded by an amount that depends on the seed."""
    ids = torch.randint(SIZES["tiny"]["vocab_size"], (2, tokens), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1, tokens - 1 - seed % 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train(model, forward, batches):
    """One step of gradient descent for each batch. Returns each step's loss and gradients."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    history = []
    for inputs in batches:
        optimizer.zero_grad()
        loss = forward(**inputs).loss
        loss.backward()
        optimizer.step()
        history.append((loss.detach(), [parameter.grad.clone() for parameter in trained]))
    return history


def saved_for_backward(run, model):
    """The bytes of each storage, other than the model's parameters, that autograd keeps during `run()`."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor  # Held, so that no other takes its address.
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run()
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return [tensor.untyped_storage().nbytes() for tensor in kept.values()]
