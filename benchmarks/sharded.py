"""Fine-tune a pretrained language model with LoRA and `shard=True`, beside plain fastai: losses and peak memory."""

import argparse
import os
import threading
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import torch
from fastai.text.all import CrossEntropyLossFlat, DataLoader, DataLoaders, Learner, accuracy, set_seed
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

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
    rows = [(row[:-1], row[1:]) for row in torch.tensor(ids).split(args.length + 1)[: args.steps * args.cores + 4]]
    dls = DataLoaders(DataLoader(rows[4:], bs=bs, drop_last=True), DataLoader(rows[:4], bs=1))
    lm = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return Learner(dls, Logits(get_peft_model(lm, LoraConfig(r=8))), CrossEntropyLossFlat(), metrics=accuracy)


def own_memory(pid: int) -> int:
    "The bytes of a process that no file backs."
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def watch(worker: int, peaks: dict[str, int], done: threading.Event) -> None:
    "Keep the most that the notebook, the shared memory and the worker have each grown by."
    assert calls._Warm.pool
    arena, first = calls._Warm.pool.arena.fd, {}
    while not done.wait(0.02):
        with suppress(OSError):
            now = {"notebook": own_memory(os.getpid()), "shared": os.fstat(arena).st_blocks * 512}
            for name, size in (now | {"worker": own_memory(worker)}).items():
                peaks[name] = max(peaks.get(name, 0), size - first.setdefault(name, size))


def on_device(learn: Learner) -> tuple[list[int], int]:
    "The bytes of weights on each core, and the worker's memory with them there."
    from fastai_xla.backend import private

    memory = own_memory(os.getpid())
    by_weight = [
        [part.nbytes for _, part in private.parts(p)] if "devices" in private.shardings([p])[0] else [p.nbytes]
        for p in learn.model.parameters()
    ]
    return [sum(sizes[core % len(sizes)] for sizes in by_weight) for core in range(max(map(len, by_weight)))], memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in dict(cores=8, steps=6, length=32).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    options = dict(num_cores=args.cores, shard=True)

    learn = learner(args, 1)
    weights = sum(p.nbytes for p in learn.model.parameters())
    empty = Learner(learn.dls, torch.nn.Linear(1, 1), CrossEntropyLossFlat())
    imported = type(learn.model.lm.base_model.model), LoraConfig  # so that the idle worker has the libraries
    worker = empty.xla_run(lambda *_: os.getpid(), imported, **options)
    idle, peaks, done = own_memory(worker), dict[str, int](), threading.Event()
    threading.Thread(target=watch, args=(worker, peaks, done), daemon=True).start()
    by_core, uploaded = learn.xla_run(on_device, **options)
    learn.xla_fit(1, 1e-3, **options)
    done.set()
    print(learn.xla_report())
    xla_release()

    plain = learner(args, args.cores)
    with plain.no_bar():
        plain.fit(1, 1e-3)
    for name, each in (("shard=True", learn), ("plain fastai", plain)):
        print(f"{name:13}", *(f"{float(x):.5f}" for x in (*each.recorder.losses, *each.recorder.values[-1][1:])))
    sizes = {"weights": weights, "on the fullest core": max(by_core), "on all cores": sum(by_core)}
    sizes |= {"worker after the upload": uploaded - idle} | {f"peak growth, {name}": n for name, n in peaks.items()}
    for name, size in sizes.items():
        print(f"{name:25}{size / MiB:8.0f} MiB{size / weights:7.3f} times the weights")


if __name__ == "__main__":
    main()
