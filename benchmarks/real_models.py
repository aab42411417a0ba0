"""Models at the sizes that people train, with no weights, and one batch for each.

Each is built with a number of layers, so that tests can compile a shallow one at the same width.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fastai.vision.models.unet import DynamicUnet
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet


class Job(NamedTuple):
    model: nn.Module
    batch: tuple | dict  # a dictionary is for a model of transformers, which computes its own loss
    recomputed: float = 0.0  # operations that the library may repeat in the backward pass, to save memory


def stages(*depths, layers):
    return [min(depth, layers or depth) for depth in depths]


def images(rows, side, classes, masks=False):
    return torch.randn(rows, 3, side, side), torch.randint(classes, (rows, side, side) if masks else (rows,))


def texts(rows, length):
    ids = torch.randint(1, 1000, (rows, length))
    ids[0, -9:] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def scores(config, rows, length):
    "The operations in the product of all layers' queries and keys."
    return 2.0 * config.num_hidden_layers * rows * length**2 * config.hidden_size


def resnet50(layers=None):
    with torch.device("meta"):
        model = ResNet(Bottleneck, stages(3, 4, 6, 3, layers=layers))
    return Job(model, images(64, 224, 1000))


def vit_b(layers=None):
    import timm

    with torch.device("meta"):
        model = timm.create_model("vit_base_patch16_224", depth=layers or 12)
    return Job(model, images(32, 224, 1000))


def unet(layers=None):
    "fastai's, on ResNet-34. It runs its encoder to learn the widths, so it cannot be built on the `meta` device."
    encoder = nn.Sequential(*[*ResNet(BasicBlock, stages(3, 4, 6, 3, layers=layers)).children()][:-2])
    return Job(DynamicUnet(encoder, 32, (64, 64)), images(4, 512, 32, masks=True))


def segformer(layers=None):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(num_labels=150, depths=stages(2, 2, 2, 2, layers=layers), drop_path_rate=0.0)
    with torch.device("meta"):
        model = SegformerForSemanticSegmentation(config)
    return Job(model, dict(zip(["pixel_values", "labels"], images(8, 512, 150, masks=True), strict=True)))


def bert_base(layers=None):
    from transformers import BertConfig, BertForSequenceClassification

    with torch.device("meta"):
        model = BertForSequenceClassification(BertConfig(num_hidden_layers=layers or 12))
    return Job(model, texts(16, 512) | {"labels": torch.randint(2, (16,))}, scores(model.config, 16, 512))


def llama_1b(layers=None):
    "Llama-3.2-1B's shapes."
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8)
    config = LlamaConfig(
        vocab_size=128256, num_hidden_layers=layers or 16, tie_word_embeddings=True, use_cache=False, **widths
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    batch, logits = texts(2, 2048), 2.0 * 2 * 2048 * config.hidden_size * config.vocab_size
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return Job(model, batch | {"labels": labels}, scores(config, 2, 2048) + logits)


class DeformableAttention(nn.Module):
    "As in Deformable DETR's encoder: each place attends to a few points that it chooses in each level of features."

    def __init__(self, sides=(64, 32, 16, 8), width=256, heads=8, points=4):
        super().__init__()
        self.sides, self.heads, self.points = sides, heads, points
        self.offsets, self.weights = (nn.Linear(width, n * heads * len(sides) * points) for n in (2, 1))
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, places):
        (rows, count, _), heads, levels = x.shape, self.heads, len(self.sides)
        values = self.value(x).view(rows, count, heads, -1).permute(0, 2, 3, 1).flatten(0, 1)
        grids = places[:, :, None, None, None] + self.offsets(x).view(rows, count, heads, levels, self.points, 2)
        grids, maps = grids.transpose(1, 2).flatten(0, 1), values.split([side**2 for side in self.sides], 2)
        sampled = [
            F.grid_sample(maps[i].unflatten(2, (side, side)), grids[:, :, i], align_corners=False)
            for i, side in enumerate(self.sides)
        ]
        weights = self.weights(x).view(rows, count, heads, -1).softmax(-1).transpose(1, 2).flatten(0, 1)
        mixed = (torch.cat(sampled, -1) * weights[:, None]).sum(-1)
        return self.out(mixed.view(rows, -1, count).transpose(1, 2)).mean(1)


def deformable_attention(layers=None):
    model = DeformableAttention((64, 32, 16, 8)[:layers])
    count = sum(side**2 for side in model.sides)
    return Job(model, (torch.randn(2, count, 256), 2 * torch.rand(2, count, 2) - 1, torch.randint(256, (2,))))


JOBS: dict[str, Callable[..., Job]] = {
    "ResNet-50": resnet50,
    "ViT-B": vit_b,
    "U-Net": unet,
    "SegFormer": segformer,
    "BERT-base": bert_base,
    "Llama-1B": llama_1b,
    "Deformable attention": deformable_attention,
}
