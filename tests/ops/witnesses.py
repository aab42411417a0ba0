"""For each replacement, a call that XLA's own function gets wrong or leaves to the CPU.

As a script, this prints how each call fares without the replacements and with them. Some abort their process, so they
run in a fork, and another takes over after each death.
"""

import json
import math
import multiprocessing
import warnings
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import linalg
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils import _pytree as pytree

RIGHT, FALLS_BACK, WRONG = range(3)


def own_gradient(x):
    w = x.detach().requires_grad_()
    w.sum().backward()
    return w.grad.mul_(x.detach())


def running_variance(norm):
    def witness(x):
        mean, var = x.new_zeros(4), x.new_ones(4)
        return norm(x.view(1, 4, 4), mean, var), var

    return witness


def after_a_change(change):
    def witness(x):
        change(x := x.detach() * 1)
        return x

    return witness


def is_about(share, t):
    return ((t == 0).float().mean() - share).abs() < 0.003


def packed(x):
    weights = [x[:3], x[:3, :1]]
    data, sizes, *_ = pack_padded_sequence(x.view(2, 2, 4), torch.tensor([2, 1]))
    output, _ = torch.gru(data, sizes, x.new_zeros(1, 2, 1), weights, False, 1, 0.0, True, False)
    return pad_packed_sequence(torch.nn.utils.rnn.PackedSequence(output, sizes))[0]


def whole(x):
    return (x.detach() * 3).long()


def lowest(x):
    return x.detach() - math.inf


def image(x):
    return x.view(1, 1, 4, 4)


def cube(x):
    return x.view(2, 2, 4)


def tied(x):
    return x[0] - x[0].detach() + 1


WITNESSES = {  # by the name of the replacement. `x` is a matrix of 4 by 4 that needs a gradient
    "with_own_gradients": own_gradient,
    "batch_norm": running_variance(lambda *args: F.batch_norm(*args, training=True)),
    "instance_norm": running_variance(F.instance_norm),
    "copy": after_a_change(lambda x: x.copy_(torch.arange(4.0))),
    "reshaped": after_a_change(lambda x: x.t().contiguous().add_(1)),
    "of_a_copy": lambda x: x[1:].unsafe_chunk(2, 1),
    "in_turn": after_a_change(lambda x: torch._foreach_mul_([x, x], 3)),
    "set_data": lambda x: setattr(w := torch.zeros(4, 4), "data", x.detach()) or w,
    "vector_norm": lambda x: linalg.vector_norm(tied(x), math.inf),
    "norm": lambda x: x.norm(math.inf),
    "linalg_norm": lambda x: linalg.norm(tied(x), math.inf),
    "normalize": lambda x: F.normalize(x, math.inf),
    "dist": lambda x: torch.dist(x, -x, math.inf),
    "pairwise_distance": lambda x: F.pairwise_distance(x, -x, math.inf),
    "pdist": F.pdist,
    "triplet_margin_loss": lambda x: F.triplet_margin_loss(x, -x, x / 2, p=math.inf),
    "cdist": lambda x: torch.cdist(x, x + 1),
    "bernoulli": lambda x: F.dropout(x.new_ones(2**16).bfloat16(), 0.001).min(),
    "bernoulli_by_element": lambda x: is_about(0.999, x.new_full((2**19,), 0.001).bfloat16().bernoulli()),
    "native_dropout": lambda x: torch.native_dropout(x.new_ones(100), 0.2, True)[0].max(),
    "layer_norm": lambda x: F.layer_norm(whole(x) + 4096.0, [4]),
    "group_norm": lambda x: F.group_norm(whole(x) + 4096.0, 1),
    "logit_backward": lambda x: x.sigmoid().logit(),
    "logit": lambda x: x.detach().logit(0.1),
    "exp2": torch.exp2,
    "logaddexp": lambda x: torch.logaddexp(x, -x),
    "fmax": lambda x: x.fmax(-x),
    "fmin": lambda x: x.fmin(-x),
    "isposinf": torch.isposinf,
    "isneginf": lambda x: (x > 0).isneginf(),
    "nan_to_num": lambda x: lowest(x).bfloat16().nan_to_num(),
    "clamp": lambda x: lowest(x).clamp(max=0),
    "clamp_min": lambda x: (-lowest(x)).clamp_min(0),
    "clamp_max": lambda x: lowest(x).clamp_max(0),
    "isin": lambda x: torch.isin(whole(x), whole(x)[0]),
    "bucketize": lambda x: torch.bucketize(x, torch.arange(3.0).to(x.device)),
    "embedding": lambda x: F.embedding(whole(x).abs() % 4, x * 1, max_norm=0.5),
    "embedding_bag": lambda x: F.embedding_bag(whole(x).abs() % 4, x),
    "elu_backward": F.elu,
    "hardtanh_backward": lambda x: F.relu6(tied(x) - 1),
    "logsigmoid": lambda x: F.logsigmoid(lowest(x)),
    "glu": F.glu,
    "channel_shuffle": lambda x: F.channel_shuffle(x[None], 2),
    "huber_loss": lambda x: F.huber_loss(x, -x),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1] * 1),
    "in_a_batch": lambda x: F.cross_entropy(x[0], x.argmax() * 0, label_smoothing=0.1),
    "vdot": lambda x: torch.vdot(x[0], x[1]),
    "with_own_index": lambda x: x.index_select(0, x[0].sort()[1]),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "as_strided": lambda x: x[1:].as_strided((3, 2), (1, 1)),
    "within_bounds": lambda x: x[-9:],
    "with_dims_apart": lambda x: x.view(2, 2, 2, 2).diagonal(),
    "fill_diagonal": after_a_change(lambda x: x[:3].t().fill_diagonal_(0)),
    "einsum": lambda x: torch.einsum("ij,ij->j", x, x[:1]),
    "addmm": lambda x: torch.addmm(x, x, x, beta=0.5, alpha=2),
    "addmv": lambda x: torch.addmv(x[0], x, x[1], beta=0.5),
    "cross": lambda x: linalg.cross(x[:2, :3], x[2:, :3]),
    "older_cross": lambda x: x[:2, :3].cross(x[2:, :3], dim=1),
    "by_singular_values": lambda x: linalg.svdvals(cube(x)),
    "matrix_norm": lambda x: linalg.matrix_norm(cube(x), "nuc"),
    "log_determinant": lambda x: x.slogdet()[1],
    "on_host": lambda x: linalg.inv_ex(x).info,
    "with_long_indices": lambda x: F.adaptive_max_pool2d(image(x), 2, return_indices=True)[1].float(),
    "max_pool": lambda x: F.max_pool2d(image(x), 2, 1, dilation=2),
    "avg_pool": lambda x: F.avg_pool2d(image(x), 3, 2, ceil_mode=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(image(x), 3),
    "interpolate": lambda x: F.interpolate(image(x.detach()), scale_factor=1.7, mode="bilinear"),
    "of_reals": lambda x: whole(x).erfc(),
    "in_one_type": lambda x: whole(x) % 2.5,
    "where": lambda x: torch.where(x > 0, whole(x), x),
    "where_method": lambda x: whole(x).where(x > 0, x),
    "divide": lambda x: whole(x).abs().byte() / 256,
    "to_type": lambda x: whole(x).type(x.type()),
    "shift_right": lambda x: whole(x) >> 1,
    "made_on_host": lambda x: torch.arange(0, 1000, 0.1, device=x.device)[-9:] - 999,
    "also_of_a_scalar": lambda x: (x.sum().sum(0), x.sum().softmax(0), x.sum().max(0)[0]),
    "amax": torch.amax,
    "amin": torch.amin,
    "aminmax": lambda x: tuple(x.detach().aminmax(dim=0)),
    "count_nonzero": lambda x: (x > 0).count_nonzero(),
    "nansum": torch.nansum,
    "in_long": lambda x: ((x > 0).byte() * 200).cumsum(0),
    "cummax": lambda x: tuple(tied(x).cummax(0)),
    "pack_padded": packed,
    "pad_packed": packed,
    "recurrent": packed,
    "unfold": lambda x: x.unfold(1, 2, 1),
    "patches": lambda x: F.unfold(image(x), 2),
    "grid_sample": lambda x: F.grid_sample(image(x), x.view(1, 2, 4, 2), align_corners=False),
}


def outcome(witness, device):
    torch.manual_seed(0)
    x = torch.randn(4, 4).to(device).requires_grad_()
    results = pytree.tree_leaves(witness(x))
    if wanted := [t.square().sum() + t.sum() for t in results if t.requires_grad]:
        sum(wanted).backward()
    return [t.detach().cpu() for t in (*results, x.grad) if t is not None]


def verdict(witness, device):
    import torch_xla.debug.metrics as met

    wanted = outcome(witness, "cpu")
    met.clear_counters()
    try:
        torch.testing.assert_close(outcome(witness, device), wanted, rtol=1e-5, atol=1e-5)
    except Exception:
        return WRONG
    return FALLS_BACK if any(name.startswith("aten::") for name in met.counter_names()) else RIGHT


def judge(names, replaced, pipe):
    from fastai_xla.backend.link import LocalLink
    from fastai_xla.backend.spawn import start_here
    from fastai_xla.ops.replacing import on_device

    replica = start_here(LocalLink(), spmd=False)
    with on_device(replica) if replaced else nullcontext():
        for name in names:
            pipe.send(verdict(WITNESSES[name], replica.device))


def verdicts(replaced):
    found = []
    while len(found) < len(WITNESSES):
        receiving, sending = multiprocessing.Pipe(duplex=False)
        names = list(WITNESSES)[len(found) :]
        (child := multiprocessing.get_context("fork").Process(target=judge, args=(names, replaced, sending))).start()
        sending.close()
        try:
            for _ in names:
                found.append(receiving.recv())
        except EOFError:
            found.append(WRONG)
        child.join()
        assert child.exitcode <= 0, "The fault is in this script, or the witness fails on the CPU."
    return found


if __name__ == "__main__":
    import fastai_xla.backend.spawn
    import fastai_xla.ops.replacing  # noqa: F401  (once, for all the forks)

    warnings.simplefilter("ignore")
    print(json.dumps(dict(zip(WITNESSES, zip(verdicts(False), verdicts(True), strict=True), strict=True))))
