"""What a training image costs the host on the fast path, beside plain fastai's loader.

`python benchmarks/images.py` prints the costs. With `--accuracy FOLDER`, where the folder has Fashion-MNIST's four
files, it trains a small network on each path's batches instead.
"""

import argparse
import gzip
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from fastai.vision import all as fastai
from PIL import Image
from sklearn.datasets import load_sample_images

from fastai_xla.data import sources
from fastai_xla.data.images import ImageSource
from fastai_xla.data.transfer import prepare

RECIPES = {
    "`Resize(460)`, `aug_transforms(size=224, min_scale=0.75)`": lambda: (
        fastai.Resize(460),
        fastai.aug_transforms(size=224, min_scale=0.75),
    ),
    "`RandomResizedCrop(224)`, `aug_transforms()`": lambda: (fastai.RandomResizedCrop(224), fastai.aug_transforms()),
}


def write_photos(folder, count=160):
    "JPEG files of 500 × 375."
    photos = load_sample_images().images
    for i in range(count):
        (folder / str(i % 2)).mkdir(exist_ok=True)
        top, left = i % 40, i % 100
        crop = Image.fromarray(photos[i % 2][top : top + 375, left : left + 500])
        crop.save(folder / str(i % 2) / f"{i}.jpg", quality=90)


def fast_batches(dl):
    "An epoch's batches as a core's loader makes them."
    order, _ = sources.source_of(dl).draw()
    return map(ImageSource(dl).load, order)


def cost(batches):
    "CPU milliseconds and bytes, for each image."
    began, images, size = time.process_time(), 0, 0
    for x, _ in batches():
        images, size = images + len(x), size + x.nbytes
    return 1e3 * (time.process_time() - began) / images, size / images


def measure():
    "Rows of a figure and its result. Each time is the least of three epochs, on one thread."
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        for name, recipe in RECIPES.items():
            item_tfms, batch_tfms = recipe()
            batch_tfms.append(fastai.Normalize.from_stats(*fastai.imagenet_stats))
            dls = fastai.ImageDataLoaders.from_folder(
                folder, valid_pct=0.2, seed=0, item_tfms=item_tfms, batch_tfms=batch_tfms, bs=32, num_workers=0
            )
            dl = dls.train
            runs = [(cost(dl.__iter__), cost(fastai.partial(fast_batches, dl))) for _ in range(3)]
            (plain, plain_size), (fast, fast_size) = map(min, zip(*runs, strict=True))
            rows.append((f"CPU ms an image, {name}", f"{fast:.1f}, against fastai's {plain:.1f} ({fast / plain:.2f}×)"))
            rows.append(
                (
                    "The same in validation, which is fastai's",
                    f"{min(cost(dls.valid.__iter__) for _ in range(3))[0]:.1f}",
                )
            )
    sizes = f"{fast_size:,.0f}, against fastai's {plain_size:,.0f} ({fast_size / plain_size:.2f}×)"
    return [*rows, ("Bytes an image sent to the device", sizes)]


class FastLoader:
    "Gives plain fastai the fast path's batches, so that nothing else differs."

    def __init__(self, dl):
        self.dl = dl

    def __len__(self):
        return len(self.dl)

    def __iter__(self):
        return (prepare(host, None, print).on_device(subclasses=True) for host in fast_batches(self.dl))


def fashion(folder, train=4000, valid=2000):
    def read(name, offset):
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset)

    pictures = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[: train + valid].copy()
    labels = read("train-labels-idx1-ubyte.gz", 8)
    block = fastai.DataBlock(
        (fastai.ImageBlock(fastai.PILImageBW), fastai.CategoryBlock),
        get_x=pictures.__getitem__,
        get_y=lambda i: int(labels[i]),
        splitter=fastai.IndexSplitter(range(train, train + valid)),
        item_tfms=fastai.Resize(56),
        batch_tfms=[*fastai.aug_transforms(size=28, min_scale=0.75), fastai.Normalize(0.29, 0.35)],
    )
    return block.dataloaders(list(range(train + valid)), bs=64, num_workers=0)


def accuracy(folder, fast, seed):
    fastai.set_seed(seed)
    dls = fashion(folder)
    layers = [fastai.ConvLayer(n, m, stride=2) for n, m in ((1, 16), (16, 32), (32, 64))]
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(1024, 10))
    learn = fastai.Learner(dls, model, metrics=fastai.accuracy)
    valid = list(dls.valid)
    learn.dls = fastai.DataLoaders(FastLoader(dls.train) if fast else dls.train, valid)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(4, 1e-2)
    return learn.recorder.values[-1][-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=Path, metavar="FOLDER")
    folder = parser.parse_args().accuracy
    if folder:
        torch.set_num_threads(1)
        for name, fast in (("fastai's loader", False), ("The fast path", True)):
            print(name, *(f"{accuracy(folder, fast, seed):.4f}" for seed in range(3)), sep=" | ", flush=True)
    else:
        for row in measure():
            print(*row, sep=" | ")
