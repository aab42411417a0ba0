"""One chip's memory for tuning Llama-3-8B's shapes on a v5e-8, from `xla_check`. No weight is ever made.

The recipe is the tutorial's: bfloat16 weights, LoRA on every linear layer, checkpointing and `shard=True`.
"""

import argparse

import torch
from fastai.data.core import DataLoaders
from fastai.metrics import accuracy
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, default_data_collator

from fastai_xla.all import hf_learner

SHAPES = dict(vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8)


def learner(tokens, layers):
    "With one text on each core."
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=8192, **SHAPES)
    with torch.device("meta"):
        lm = LlamaForCausalLM(config).bfloat16()
        lm.gradient_checkpointing_enable()
        lm = get_peft_model(lm, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    item = dict(input_ids=[1] * tokens, attention_mask=[1] * (tokens - 1) + [0], labels=[1] * (tokens - 1) + [-100])
    dls = DataLoaders(*(DataLoader([item] * 16, bs, collate_fn=default_data_collator) for bs in (1, 8)))
    return hf_learner(dls, lm, metrics=accuracy).to_bf16()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 2048, 4096, 8192])
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    print("| Tokens | GiB on each chip | Compiler | Replayed |\n| --- | --- | --- | --- |")
    for tokens in args.tokens:
        check = learner(tokens, args.layers).xla_check("v5e-8", shard=True)
        compiler = "XLA:CPU" if check.is_estimate else "TPU"
        print(f"| {tokens:,} | {check.memory / 2**30:.1f} | {compiler} | {check.replayed} |", flush=True)
