"""What a warm call costs besides its epoch, when the dataset is a long list of tensor pairs."""

import statistics
import time

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from torch import nn

import fastai_xla.all  # noqa: F401


class Epoch(Callback):
    "Times an epoch's batches, on the worker."

    def before_epoch(self):
        self.began = time.perf_counter()

    def after_validate(self):
        self.seconds = time.perf_counter() - self.began


def measure(count=100_000, cores=1):
    "Rows for the table of figures: the medians of three warm calls."
    items = list(zip(torch.rand(count, 64), torch.randint(10, (count,)), strict=True))
    dls = DataLoaders.from_dsets(items[1000:], items[:1000], bs=64)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    learn, epochs, rest = Learner(dls, model, CrossEntropyLossFlat()), [], []
    for _ in range(4):
        began = time.perf_counter()
        learn.xla_fit(1, cbs=(epoch := Epoch()), num_cores=cores)
        epochs.append(epoch.seconds)
        rest.append(time.perf_counter() - began - epoch.seconds)
    epoch, other = statistics.median(epochs[1:]), statistics.median(rest[1:])
    yield (
        f"A warm call on a list of {count:,} tensor pairs, all but its epoch",
        f"{other:.2f} s, {other / epoch:.2f} of the epoch's {epoch:.1f} s",
    )


if __name__ == "__main__":
    print(*next(measure()), sep=": ")
