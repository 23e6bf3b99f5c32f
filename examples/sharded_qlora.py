"""QLoRA on a small random Llama that FSDP shards, with each block compiled. It compares itself with one process.

    torchrun --nproc-per-node 2 examples/sharded_qlora.py [--fsdp 1] [--checkpointing]

The packed weights are kept in a floating dtype, as FSDP shards no other. On a CPU, FSDP2 needs torch 2.8.
"""

import argparse
import functools

import bitsandbytes as bnb
import peft
import torch
import torch.distributed as dist
import transformers

import dynamo_subclass_fix

SEQUENCES, TOKENS, VOCABULARY = 8, 16, 128


def quantised(linear):
    settings = {"quant_type": "nf4", "quant_storage": torch.float32}
    layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, torch.float32, **settings)
    layer.weight = bnb.nn.Params4bit(linear.weight.data, module=layer, **settings).to("cpu")
    return layer


def make_model(checkpointing):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    for parent in list(model.model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is torch.nn.Linear:
                setattr(parent, name, quantised(child))
    model.is_loaded_in_4bit = True
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters).train()


def shard(model, version, backend):
    """One unit for each block, as accelerate makes them."""
    blocks = list(model.get_base_model().model.layers)
    for block in blocks:
        block.compile(backend=backend)
    if version == 1:
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        policy = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={type(blocks[0])})
        options = {"use_orig_params": True, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh)
        unit.set_force_sum_reduction_for_comms(True)  # In torch 2.8, gloo sums where it is asked for the mean.
    return model


def whole_gradients(model):
    def gradients():
        found = [weight.grad for weight in model.parameters() if weight.requires_grad]
        return torch.cat([(each.full_tensor() if hasattr(each, "full_tensor") else each).flatten() for each in found])

    if not hasattr(model, "summon_full_params"):
        return gradients()
    with model.summon_full_params(model, with_grads=True, writeback=False):
        return gradients()


def train(model, rows, steps):
    optimiser = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    for step in range(steps):
        ids = torch.randint(VOCABULARY, (SEQUENCES, TOKENS), generator=torch.Generator().manual_seed(step))[rows]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        yield loss.detach(), whole_gradients(model)
        optimiser.step()
        optimiser.zero_grad()


def packed_bytes(model):
    weights = (weight for name, weight in model.named_parameters() if name.endswith("base_layer.weight"))
    return sum((weight.to_local() if hasattr(weight, "to_local") else weight).nbytes for weight in weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fsdp", type=int, choices=(1, 2), default=2)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if SEQUENCES % ranks:
        parser.error(f"the number of ranks must divide {SEQUENCES}")

    alone = make_model(arguments.checkpointing)
    expected = list(train(alone, slice(None), arguments.steps))
    model = shard(make_model(arguments.checkpointing), arguments.fsdp, arguments.backend)
    with dynamo_subclass_fix.watch() as report:
        got = list(train(model, slice(rank, None, ranks), arguments.steps))
    losses, shares = torch.stack([loss for loss, _ in got]) / ranks, [None] * ranks
    dist.all_reduce(losses)
    dist.all_gather_object(shares, packed_bytes(model))
    if rank == 0:
        print(f"packed bytes: {packed_bytes(alone)} in one process, and on each rank {shares}")
        print(f"graphs: {report.graphs}, graph breaks: {sum(found.count for found in report.breaks)}")
        for step, (loss, (_, gradients), (wanted_loss, wanted)) in enumerate(zip(losses, got, expected), start=1):
            differences = f"{abs(loss - wanted_loss):.1e} and the gradients by {(gradients - wanted).abs().max():.1e}"
            print(f"step {step}: loss {loss:.4f}; it differs from one process by {differences}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
