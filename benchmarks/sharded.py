"""Fine-tune a language model with `shard=True`, beside plain fastai: losses and peak memory."""

import argparse
import os
import threading
from pathlib import Path
from pydoc_data.topics import topics

import torch
from fastai.text.all import CrossEntropyLossFlat, DataLoader, DataLoaders, Learner, accuracy, set_seed
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fastai_xla import calls
from fastai_xla.all import xla_release

MiB = 2**20


class Logits(torch.nn.Module):
    def __init__(self, lm: torch.nn.Module) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lm(input_ids=ids, use_cache=False).logits


def learner(args: argparse.Namespace, bs: int) -> Learner:
    set_seed(0)
    ids = AutoTokenizer.from_pretrained(args.model)(" ".join(topics["specialnames"].split())).input_ids
    ids = [i % 4096 for i in ids] if args.layers else ids
    rows = [(row[:-1], row[1:]) for row in torch.tensor(ids).split(args.length + 1)[: args.steps * args.cores + 4]]
    dls = DataLoaders(DataLoader(rows[4:], bs=bs, drop_last=True), DataLoader(rows[:4], bs=1))
    if args.layers:
        sizes = dict(vocab_size=4096, hidden_size=2048, intermediate_size=5632, num_attention_heads=16)
        lm = LlamaForCausalLM(LlamaConfig(num_hidden_layers=args.layers, **sizes))
    else:
        lm = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lm = lm if args.all_weights else get_peft_model(lm, LoraConfig(r=8))
    return Learner(dls, Logits(lm), CrossEntropyLossFlat(), metrics=accuracy)


def own_memory(pid: int) -> int:
    "The bytes of a process that no file backs."
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def memory(worker: int) -> dict[str, int]:
    assert calls.warm.pool
    shared = os.fstat(calls.warm.pool.arena.fd).st_blocks * 512
    return {"notebook": own_memory(os.getpid()), "shared": shared, "worker": own_memory(worker)}


def watch(worker: int, samples: list[dict[str, int]], done: threading.Event) -> None:
    while not done.wait(0.02):
        samples.append(memory(worker))


def by_core(learn: Learner) -> list[int]:
    "The bytes of weights on each."
    from fastai_xla.backend import private

    by_weight = [
        [part.nbytes for _, part in private.parts(p)] if "devices" in private.shardings([p])[0] else [p.nbytes]
        for p in learn.model.parameters()
    ]
    return [sum(sizes[core % len(sizes)] for sizes in by_weight) for core in range(max(map(len, by_weight)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="in its place, a Llama of width 2,048 with random weights")
    parser.add_argument("--all-weights", action="store_true", help="train those, and not LoRA's adapters")
    for name, default in dict(cores=8, epochs=1, steps=6, length=32, lr=1e-3).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    options = dict(num_cores=args.cores, shard=True)

    items = DataLoader([(torch.zeros(1), 0)], bs=1)
    empty = Learner(DataLoaders(items, items), torch.nn.Linear(1, 1), CrossEntropyLossFlat())
    worker = empty.xla_run(lambda *_: os.getpid(), LlamaForCausalLM, LoraConfig, **options)  # it imports those
    idle, samples, done = memory(worker), list[dict[str, int]](), threading.Event()
    learn = learner(args, 1)
    for p in learn.model.parameters():
        p.data = p.data.clone()  # transformers maps them from their file, where they would not be counted
    weights = sum(p.nbytes for p in learn.model.parameters())
    (watcher := threading.Thread(target=watch, args=(worker, samples, done), daemon=True)).start()
    learn.xla_fit(args.epochs, args.lr, **options)
    done.set()
    watcher.join()
    print(learn.xla_report())
    held, recorder = learn.xla_run(by_core, **options), learn.recorder
    xla_release()
    learn.model = learn.opt = None

    plain = learner(args, args.cores)
    with plain.no_bar():
        plain.fit(args.epochs, args.lr)
    for name, each in (("shard=True", recorder), ("plain fastai", plain.recorder)):
        print(f"{name:13}", *(f"{float(x):.5f}" for x in (*each.losses, *each.values[-1][1:])))
    peak = {name: size - idle[name] for name, size in max(samples, key=lambda sample: sum(sample.values())).items()}
    sizes = {"weights": weights, "on the fullest core": max(held), "on all cores": sum(held)}
    sizes |= {f"at the peak, {name}": size for name, size in (peak | {"in all": sum(peak.values())}).items()}
    sizes["the most outside the worker"] = max(s["notebook"] + s["shared"] for s in samples) - idle["notebook"]
    for name, size in sizes.items():
        print(f"{name:28}{size / MiB:8.0f} MiB{size / weights:7.3f} times the weights")


if __name__ == "__main__":
    main()
