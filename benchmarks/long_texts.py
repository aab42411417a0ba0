"""The bytes that XLA:CPU assigns to the steps of a thin Llama, in blocks and whole."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
from fastai.text.all import Callback, CrossEntropyLossFlat, DataLoader, DataLoaders, Learner, Perplexity, accuracy
from transformers import LlamaConfig, LlamaForCausalLM

import fastai_xla.all  # noqa: F401
from fastai_xla.ops import attention
from fastai_xla.train import heads

CASES = [(1, 4096, 256), (1, 8192, 256), (1, 16384, 256), (4, 1024, 32768)]  # texts, tokens and classes


class TakeLogits(Callback):
    def after_pred(self) -> None:
        self.learn.pred = self.pred.logits


class Assigned(Callback):
    "The bytes of the largest graph that each pass has compiled."

    def __init__(self, dumps: Path) -> None:
        self.dumps, self.sizes = dumps, list[int]()

    def after_train(self) -> None:
        reports = [path.read_text() for path in self.dumps.glob("*buffer-assignment.txt")]
        self.sizes.append(max(int(re.findall(r"Total bytes used: (\d+)", report)[0]) for report in reports))
        for path in self.dumps.iterdir():
            path.unlink()

    after_validate = after_train


def measure(dumps: Path, texts: int, tokens: int, classes: int) -> list[int]:
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=classes, use_cache=False, **sizes))
    dl = DataLoader([(row[:-1], row[1:]) for row in torch.randint(classes, (texts, tokens + 1))], bs=texts)
    cbs = [TakeLogits(), assigned := Assigned(dumps)]
    learn = Learner(DataLoaders(dl, dl), model, CrossEntropyLossFlat(), metrics=[accuracy, Perplexity()], cbs=cbs)
    with learn.to_xla(1).no_bar(), learn.no_logging():
        learn.fit(1)
    learn.from_xla()
    return assigned.sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true", help="turn the blocks off")
    parser.add_argument("--longest", type=int, default=16384, help="leave out longer texts")
    args = parser.parse_args()
    if args.whole:
        attention.LEAST_SCORES = heads.LEAST_LOGITS = sys.maxsize
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dumps} --xla_dump_hlo_as_text"
        for texts, tokens, classes in (case for case in CASES if case[1] <= args.longest):
            training, validation = (size / 2**20 for size in measure(Path(dumps), texts, tokens, classes))
            print(f"{texts} x {tokens} tokens, {classes} classes: {training:.0f} MiB, {validation:.0f} in validation")


if __name__ == "__main__":
    main()
