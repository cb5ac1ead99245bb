"""Adapters that peft saves, and what the harness loads from them."""

import peft
import torch
from transformers import AutoModelForCausalLM

from bench.models.loading.networks import load_network
from bench.models.loading.source import find_model


def lora(*targets, **options):
    return peft.LoraConfig(r=2, lora_alpha=2, target_modules=list(targets or ["q_proj"]), **options)


def tune(base, folder, config, rows=None, size=0.1, **saving):
    """Saves an adapter whose every trained weight has moved, and returns peft's model."""
    torch.manual_seed(0)
    net = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    if rows:
        net.resize_token_embeddings(rows, mean_resizing=False)
    tuned = peft.get_peft_model(net, config).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight), alpha=size)
    tuned.save_pretrained(folder, **saving)
    return tuned


@torch.no_grad()
def logits(net):
    return net(input_ids=torch.arange(net.config.vocab_size).flip(0)[None]).logits.float()


def loaded(folder, dtype="float32"):
    return load_network(find_model(str(folder)), "cpu", dtype)
