"""The models that the benchmark trains, each with random data for a number of steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.tabular.model import TabularModel
from fastai.vision.models.unet import DynamicUnet
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models.resnet import BasicBlock, resnet18
from torchvision.ops import Permute

CLASSES = 10


def thin_resnet18(width=4):
    "ResNet-18's operations with almost no arithmetic, so that the host sets the pace."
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


class Masked(nn.Module):
    "A model from transformers, given its tokens and its ordinary mask."

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


def thin_bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=100, hidden_size=24, intermediate_size=32, num_labels=CLASSES)
    return Masked(BertForSequenceClassification(config))


def thin_llama():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=16, num_attention_heads=2)
    return Masked(get_peft_model(LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, **sizes)), LoraConfig(r=2)))


def thin_vit():
    import timm

    return timm.create_model("vit_base_patch16_224", img_size=32, embed_dim=24, num_classes=CLASSES)


def thin_unet():
    unet = DynamicUnet(thin_resnet18()[:-3], CLASSES, (8, 8))
    return nn.Sequential(unet, Permute([0, 2, 3, 1]))


def texts(words):
    return lambda n: [torch.randint(words, (n, 12)), (torch.arange(12) < torch.randint(4, 12, (n, 1))).long()]


def images(side):
    return lambda n: [torch.randn(n, 3, side, side)]


class Model(NamedTuple):
    make: Callable
    inputs: Callable  # for `n` items
    bs: int
    steps: int  # in a timed epoch, for every loop
    target_shape: tuple = ()


MODELS = {
    "thin ResNet-18": Model(thin_resnet18, images(8), 8, 400),
    "transformer": Model(Transformer, lambda n: [torch.randint(100, (n, 16))], 8, 400),
    "tabular": Model(
        lambda: TabularModel([(20, 8)] * 4, 8, CLASSES, [200, 100]),
        lambda n: [torch.randint(20, (n, 4)), torch.randn(n, 8)],
        64,
        400,
    ),
    "thin BERT": Model(thin_bert, texts(100), 4, 48),
    "thin Llama with LoRA": Model(thin_llama, texts(CLASSES), 4, 48, (12,)),
    "thin ViT": Model(thin_vit, images(32), 4, 48),
    "thin U-Net": Model(thin_unet, images(8), 4, 48, (8, 8)),
    "ResNet-18": Model(lambda: resnet18(num_classes=CLASSES), images(32), 16, 32),
}


def dataset(name, steps):
    model = MODELS[name]
    items = steps * model.bs
    return TensorDataset(*model.inputs(items), torch.randint(CLASSES, (items, *model.target_shape)))


def loaders(name, steps):
    bs = MODELS[name].bs
    return DataLoaders(DataLoader(dataset(name, steps), bs=bs, shuffle=True), DataLoader(dataset(name, 1), bs=bs))


def learner(name, steps):
    return Learner(loaders(name, steps), MODELS[name].make(), CrossEntropyLossFlat(), metrics=accuracy)
