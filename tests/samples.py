"""Single calls of layers and functions, trained beside plain fastai.

Many samples are one model, and so one graph. Its predictions are their outputs, and its weights gather the gradients of
their parameters and of their inputs. NaNs and infinities would spoil the loss of all, so a buffer counts them.
"""

from unittest import mock

from helpers import *
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

MOST_SAMPLES = int(os.environ.get("MOST_SAMPLES", 16))  # of one module or function


class Input(Module):
    "A fixed tensor, with a weight that takes its gradient."

    def __init__(self, value):
        self.register_buffer("value", value.detach().clone())
        self.shift = nn.Parameter(torch.zeros_like(value)) if value.requires_grad else None

    def forward(self):
        return self.value.clone() if self.shift is None else self.value + (self.shift - self.shift.detach())


class PackedInput(Input):
    def __init__(self, packed):
        super().__init__(packed.data)
        self.batch_sizes = packed.batch_sizes.tolist()

    def forward(self):
        return PackedSequence(super().forward(), torch.tensor(self.batch_sizes))


def is_packed(value):
    return isinstance(value, PackedSequence)


class Sample(Module):
    "One call of `layer`, as one row of numbers."

    def __init__(self, layer, *args, **kwargs):
        leaves, spec = pytree.tree_flatten((args, kwargs), is_packed)
        self.layer, self.spec = layer, pytree.treespec_dumps(spec)
        self.leaves = [PackedInput(v) if is_packed(v) else Input(v) if torch.is_tensor(v) else v for v in leaves]
        self.inputs = nn.ModuleList(v for v in self.leaves if isinstance(v, Input))
        with torch.no_grad():
            self.width = len(self())  # this also gives a lazy layer its weights

    def forward(self):
        leaves = [v() if isinstance(v, Input) else v for v in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, pytree.treespec_loads(self.spec))
        outputs = [v.data if is_packed(v) else v for v in pytree.tree_leaves(self.layer(*args, **kwargs), is_packed)]
        return torch.cat([v.flatten().float() for v in outputs if v is not None])


class Samples(Module):
    def __init__(self, samples):
        self.samples, self.bias = nn.ModuleList(samples), nn.Parameter(torch.zeros(1))
        self.register_buffer("mix", torch.cat([torch.randn(s.width) / max(s.width, 1) ** 0.5 for s in samples]))
        self.register_buffer("nan_or_infinite", torch.zeros(3, len(self.mix)))

    def forward(self, x):
        outputs = torch.cat([sample() for sample in self.samples])
        if self.training:  # each core takes every step of training, but not of validation
            self.nan_or_infinite += torch.stack([outputs != outputs, outputs == math.inf, outputs == -math.inf])
        return outputs.nan_to_num(0, 0, 0) + self.bias * x

    def loss(self, pred, y):
        return (pred * self.mix * y).sum(1).mean()


def difference(samples, cores, check=noop, sync_bn=False):
    "What differs from plain fastai after four steps, or fails the `check` of their report, if anything does."
    model, x = Samples(samples), torch.rand(5 * BS, 1)

    def make(cores):
        own, dls = deepcopy(model), dict(data=(x, x), train=4 * BS, valid=BS // 2)
        return learner(cores, lambda: own, dls, own.loss, metrics=None, opt_func=SGD, lr=0.02)

    def run(learn):
        learn.fit(1)
        return learn.recorder.losses, learn.recorder.values

    plain, learn = make(1), make(cores)
    # On the CPU, a transformer's encoder takes a short cut in validation that gives zeros for its padding.
    with mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False):
        wanted = run(plain), plain.model.state_dict()
    try:
        # Every core has the whole of each sample, so `sync_bn` would count its values twice.
        got = learn.xla_run(run, num_cores=cores, sync_bn=sync_bn), learn.model.state_dict()
        assert_close(got[::-1], wanted[::-1], rtol=1e-4, atol=1e-4, equal_nan=True)
        check(learn.xla_report())
    except (AssertionError, XLAWorkerError) as error:
        return str(error)[:600]


def assert_all_match(modules, cores, check=noop):
    found = {name: difference(samples, cores, check) for name, samples in modules}
    assert found and not any(found.values()), "\n".join(f"== {name}: {text}" for name, text in found.items() if text)
