"""Every module in PyTorch's own `module_db`, and the layers that it lacks, trained beside plain fastai.

All the samples of a module are one model, and so one graph. Its predictions are their outputs, and its weights gather
the gradients of their parameters and of their inputs.
"""

from unittest import mock

from helpers import *
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

PARTS = 12
MOST_SAMPLES = int(os.environ.get("MOST_SAMPLES", 16))  # of one module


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

    def forward(self, x):
        outputs = torch.cat([sample() for sample in self.samples])
        return outputs.nan_to_num(0, 0, 0) + self.bias * x

    def loss(self, pred, y):
        return (pred * self.mix * y).sum(1).mean()


def difference(samples, cores):
    "What differs from plain fastai after four steps, the last of which may be replayed, if anything does."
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
        got = learn.xla_run(run, num_cores=cores), learn.model.state_dict()
        assert_close(got[::-1], wanted[::-1], rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, XLAWorkerError) as error:
        return str(error)[:600]


def assert_all_match(modules, cores):
    found = {name: difference(samples, cores) for name, samples in modules}
    assert found and not any(found.values()), "\n".join(f"== {name}: {text}" for name, text in found.items() if text)


def from_module_db(part):
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze PyTorch's flags for other tests
        from torch.testing._internal.common_modules import module_db

    for info in module_db[part::PARTS]:
        set_seed(0)
        found = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        samples = []
        for given in random.sample(found, min(len(found), MOST_SAMPLES)):
            layer = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
            layer.float()  # some samples make their buffers float64
            args = given.forward_input.args
            if "LPPool" in info.name:  # a fractional power of a negative number is NaN
                args = [arg.abs() for arg in args]
            samples.append(Sample(layer, *args, **given.forward_input.kwargs))
        yield info.name, samples


@full
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_module_db(cores, part):
    assert_all_match(from_module_db(part), cores)


def other_layers():
    def x(*shape):
        return torch.randn(shape, requires_grad=True)

    def unpool(dims):
        pooled = getattr(F, f"max_pool{dims}d")(x(2, 2, *[4] * dims), 2, return_indices=True)
        return Sample(getattr(nn, f"MaxUnpool{dims}d")(2), *pooled)

    set_seed(0)
    samples = [
        *map(unpool, (1, 2, 3)),
        Sample(nn.AdaptiveLogSoftmaxWithLoss(8, 9, [3, 6], div_value=2), x(5, 8), tensor([0, 8, 4, 2, 7])),
        Sample(nn.ChannelShuffle(2), x(2, 4, 3, 3)),
        Sample(nn.CosineSimilarity(), x(3, 4), x(3, 4)),
        Sample(nn.Fold(4, 2), x(2, 8, 9)),
        Sample(nn.Hardsigmoid(), 3 * x(3, 4)),
        Sample(nn.PairwiseDistance(), x(3, 4), x(3, 4)),
        *(Sample(Lambda(partial(F.pdist, p=p)), x(4, 3)) for p in (0, 1.5, math.inf)),
        Sample(nn.MaxPool3d(2, dilation=(1, 2, 1), return_indices=True), x(1, 2, 4, 5, 4)),
        Sample(nn.PixelShuffle(2), x(2, 4, 3, 3)),
        Sample(nn.PixelUnshuffle(2), x(2, 1, 4, 4)),
        Sample(nn.RReLU(0.2, 0.2), x(3, 4)),
        Sample(nn.TripletMarginLoss(swap=True), x(3, 4), x(3, 4), x(3, 4)),
        Sample(nn.TripletMarginWithDistanceLoss(), x(3, 4), x(3, 4), x(3, 4)),
        Sample(nn.Unfold(2, padding=1), x(2, 2, 3, 3)),
        Sample(nn.UpsamplingBilinear2d(scale_factor=1.5), x(2, 2, 3, 3)),
        Sample(nn.UpsamplingNearest2d(scale_factor=1.5), x(2, 2, 3, 3)),
    ]
    return [(repr(sample.layer), [sample]) for sample in samples]


@full
@pytest.mark.filterwarnings("ignore")
def test_the_layers_that_module_db_lacks(cores):
    assert_all_match(other_layers(), cores)
