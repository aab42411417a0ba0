"""The step of torch_xla's guide as one graph, which is compiled and not run. `graphs` sets its process's flags.

On XLA:CPU, bilinear resizing and `grid_sample` would leave the graph for PyTorch. So the loop has the forms that are
usual in code written for a TPU: two matrix products, and a gather of whole rows for each corner.
"""

import gc
import itertools

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.debug.metrics as met
from real_models import JOBS
from torch import nn
from torch.overrides import TorchFunctionMode

from fastai_xla.backend.private import Graphs, upload
from fastai_xla.objects.walk import live_tensors
from fastai_xla.preflight.estimate import estimate
from fastai_xla.preflight.stand_ins import blank

graphs = Graphs()


def resized(x, size, **options):
    rows, columns = (
        F.interpolate(torch.eye(old)[None], new, mode="linear")[0].to(x.device)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return rows.T @ (x @ columns)


def sampled(x, grid, **options):
    rows, channels, height, width = x.shape
    table = x.permute(0, 2, 3, 1).reshape(-1, channels)
    across, down = (((grid[..., i] + 1) * size - 1) / 2 for i, size in enumerate((width, height)))
    first, total = torch.arange(rows, device=x.device).view(-1, 1, 1) * height * width, 0
    for right, below in itertools.product((0, 1), repeat=2):
        i, j = down.detach().floor() + below, across.detach().floor() + right
        inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
        weight = (1 - (down - i).abs()) * (1 - (across - j).abs()) * inside
        index = first + (i.clamp(0, height - 1) * width + j.clamp(0, width - 1)).long()
        total = total + table[index] * weight[..., None]
    return total.permute(0, 3, 1, 2)


class InOneGraph(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.interpolate and kwargs["mode"] == "bilinear":
            return resized(*args, **kwargs)
        return (sampled if func is F.grid_sample else func)(*args, **(kwargs or {}))


def zeros_on_device(like):
    "Large ones take no memory."
    zeros = blank(like)
    return graphs.share_memory(zeros) if like.nbytes >= 2**20 else upload([zeros], torch_xla.device())[0]


def to_device(model):
    moved = {p: nn.Parameter(zeros_on_device(p)) for p in model.parameters()}
    for layer in model.modules():
        layer._parameters.update({name: moved[p] for name, p in layer._parameters.items() if p is not None})
        layer._buffers.update({name: zeros_on_device(b) for name, b in layer._buffers.items() if b is not None})
    return model.train()


def measure(name, layers, bf16):
    "The `Estimate` of a step after the first."
    model, batch, _ = JOBS[name](layers)
    opt, device = torch.optim.AdamW(to_device(model).parameters()), torch_xla.device()
    for p in model.parameters():
        opt.state[p] = dict(step=torch.tensor(1.0), exp_avg=zeros_on_device(p), exp_avg_sq=zeros_on_device(p))
    averages = [t for state in opt.state.values() for t in state.values() if not t.is_cpu]
    held = [*model.parameters(), *model.buffers(), *averages]
    before = [graphs.graph_inputs([t])[0] for t in held]
    met.clear_counters()
    with InOneGraph(), torch.autocast("xla", torch.bfloat16, enabled=bf16):
        if isinstance(batch, dict):
            loss = model(**{key: t.to(device) for key, t in batch.items()}).loss
        else:
            *inputs, target = (t.to(device) for t in batch)
            loss = F.cross_entropy(model(*inputs), target)
    loss.backward()
    opt.step()
    opt.zero_grad()
    fallbacks = [op for op in met.executed_fallback_ops() if op != "aten::_local_scalar_dense"]  # as of a mask
    assert not fallbacks, f"The hand-written step of {name} is not one graph: {fallbacks}"
    changed = graphs.pending(held)
    gc.collect()
    live = {graphs.value_id(t): t for t in graphs.only(live_tensors("xla"), computed=False)}
    try:  # `sync` computes every tensor that Python holds, oldest first
        return estimate(graphs, [live[key] for key in sorted(live)], list(itertools.compress(before, changed)))
    finally:
        graphs.discard_trace(device)
