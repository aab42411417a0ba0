"""The models that the benchmark trains, each with random data for a number of steps."""

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.tabular.model import TabularModel
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models.resnet import BasicBlock, resnet18

CLASSES = 10


def thin_resnet18(width=4):
    "ResNet-18's operations with almost no arithmetic, so that the host sets the pace, as it does on a TPU."
    layers = [nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    for stage in range(4):
        shortcut = nn.Sequential(nn.Conv2d(width, width, 1, 2, bias=False), nn.BatchNorm2d(width)) if stage else None
        layers += [BasicBlock(width, width, 2 if stage else 1, shortcut), BasicBlock(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class Transformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.embedding, self.encoder = nn.Embedding(100, width), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


# Each has a model, its inputs for `n` items, a batch size, and the steps in a timed epoch: traced, and replayed.
MODELS = {
    "thin ResNet-18": (thin_resnet18, lambda n: [torch.randn(n, 3, 8, 8)], 8, (80, 400)),
    "transformer": (Transformer, lambda n: [torch.randint(100, (n, 16))], 8, (100, 400)),
    "tabular": (
        lambda: TabularModel([(20, 8)] * 4, 8, CLASSES, [200, 100]),
        lambda n: [torch.randint(20, (n, 4)), torch.randn(n, 8)],
        64,
        (200, 400),
    ),
    "ResNet-18": (lambda: resnet18(num_classes=CLASSES), lambda n: [torch.randn(n, 3, 32, 32)], 16, (40, 40)),
}


def dataset(name, steps):
    _, inputs, bs, _ = MODELS[name]
    return TensorDataset(*inputs(steps * bs), torch.randint(CLASSES, (steps * bs,)))


def loaders(name, steps):
    bs = MODELS[name][2]
    return DataLoaders(DataLoader(dataset(name, steps), bs=bs, shuffle=True), DataLoader(dataset(name, 1), bs=bs))


def learner(name, steps):
    return Learner(loaders(name, steps), MODELS[name][0](), CrossEntropyLossFlat(), metrics=accuracy)
