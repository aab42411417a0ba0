"""Every module in PyTorch's own `module_db`, and the layers that it lacks, trained beside plain fastai."""

from samples import *

PARTS = 12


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
