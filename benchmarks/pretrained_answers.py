"""Ask pretrained models real questions with `xla_generate`, and compare the tokens with the CPU's."""

import argparse

import torch
import transformers as hf
from fastai.data.core import DataLoaders

from fastai_xla.all import hf_learner

QUESTIONS = [
    "What is the capital of France?",
    "Translate to German: The house is small, but the garden is large.",
    "Write one sentence about the sea.",
    "Is this review positive or negative? The plot dragged and the acting was wooden.",
    "Name three fruits.",
]


def load(name):
    "The model in float32, its tokenizer, and the questions as it wants them."
    if hf.AutoConfig.from_pretrained(name).is_encoder_decoder:
        kind, tokenizer, texts = hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer.from_pretrained(name), QUESTIONS
    else:
        kind, tokenizer = hf.AutoModelForCausalLM, hf.AutoTokenizer.from_pretrained(name, padding_side="left")
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    return kind.from_pretrained(name, dtype=torch.float32), tokenizer, prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--shard", action="store_true")
    args = parser.parse_args()
    for name in args.models:
        model, tokenizer, prompts = load(name)
        learn, arguments = hf_learner(DataLoaders([], []), model), dict(prompts, max_new_tokens=args.tokens)
        wanted = model.generate(**arguments)
        found = learn.xla_generate(**arguments, num_cores=args.cores, shard=args.shard)
        print(f"\n{name} gives the CPU's tokens: {torch.equal(found, wanted)}\n{learn.xla_report()}")
        start = 0 if model.config.is_encoder_decoder else prompts["input_ids"].shape[1]
        answers = tokenizer.batch_decode(found[:, start:], skip_special_tokens=True)
        print(*(f"{question} {answer!r}" for question, answer in zip(QUESTIONS, answers, strict=True)), sep="\n")


if __name__ == "__main__":
    main()
