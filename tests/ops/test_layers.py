"""Layers that XLA computes otherwise, cannot run, or that change their own weights, against plain fastai."""

from helpers import *
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from fastai_xla.ops import resizing

STEPS = 6


class Branches(Module):
    "Many layers side by side, each with a head of its own, so that one compile serves all."

    def __init__(self, layers, x):
        self.layers = nn.ModuleDict(layers)
        with torch.no_grad():
            widths = {name: layer(x)[0].numel() for name, layer in self.layers.items()}
        self.heads = nn.ModuleDict({name: nn.Linear(width, 3) for name, width in widths.items()})

    def forward(self, x):
        return sum(self.heads[name](layer(x).flatten(1)) for name, layer in self.layers.items()) / len(self.heads)


def branches(layers, inputs, **kwargs):
    "What makes a learner for `both`. `layers()` gives them by name, and `inputs(n)` gives `n` items."

    def make(cores):
        set_seed(0)
        x = inputs(STEPS * BS + 37)
        dls = dict(data=(x, torch.randint(3, (len(x),))), train=STEPS * BS, valid=37, shuffle=False)
        return learner(cores, lambda: Branches(layers(), x[:2]), dls, **{"opt_func": SGD, "lr": 0.3} | kwargs)

    return make


def rows(*shape):
    return lambda n: torch.randn(n, *shape)


def assert_on_device(learn):
    report = learn.xla_report()
    assert report.replayed and not report.fallbacks and not report.reads, report


# Resizing

MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def resizes(dims):
    amounts = [dict(size=size) for size in (1, 3, (14, 4, 9)[:dims])]
    for factor, again in itertools.product([2, 1.5, 0.7, 0.3, (2.3, 0.5, 1)[:dims]], [None, True]):
        amounts.append(dict(scale_factor=factor, recompute_scale_factor=again))
    modes = [dict(mode=mode) for mode in ("nearest", "nearest-exact", "area")]
    for mode, corners, smooth in itertools.product(MODES[dims], [False, True], [False, True][: 1 + (dims == 2)]):
        modes.append(dict(mode=mode, align_corners=corners, antialias=smooth))
    return [amount | mode for amount in amounts for mode in modes]


@pytest.mark.parametrize("shape", [(7,), (301,), (7, 8), (41, 100), (7, 5, 6)])
def test_the_taps_of_every_resize(shape):
    x = torch.rand(2, 3, *shape)
    for options in resizes(len(shape)):
        got, want = resizing.interpolate(x, **options), F.interpolate(x, **options)
        assert_close(got, want, rtol=0, atol=1e-5, msg=lambda text, options=options: f"{options}: {text}")


def test_resizing(cores):
    def layers():
        chosen = resizes(2)[3::13] + [dict(scale_factor=2), dict(scale_factor=1.5, mode="bilinear")]
        found = [Lambda(partial(F.interpolate, **options)) for options in chosen]
        found += [nn.AdaptiveAvgPool2d((3, None)), nn.Sequential(nn.Flatten(2), nn.Upsample(9, mode="linear"))]
        return {str(i): nn.Sequential(nn.Conv2d(1, 2, 1), layer) for i, layer in enumerate(found)}

    assert_on_device(both(cores, "fit", 1, make=branches(layers, rows(1, 7, 8))))


# Embeddings


class Bags(nn.EmbeddingBag):
    "Cuts each row of four into bags of three, none and one."

    def forward(self, ids):
        offsets = (4 * torch.arange(len(ids))[:, None] + tensor([0, 3, 3])).flatten()
        offsets = F.pad(offsets, (0, int(self.include_last_offset)), value=ids.numel()).to(ids.device)
        weights = ids.flatten() / 50 if self.mode == "sum" else None
        return super().forward(ids.flatten(), offsets, weights).view(len(ids), -1)


def ids(n):
    "Most are common, and the rest so rare that some occur in validation alone."
    return torch.where(torch.rand(n, 4) < 0.7, torch.randint(6, (n, 4)), torch.randint(200, (n, 4)))


def test_embeddings(cores):
    def layers():
        return {
            "sparse": nn.Embedding(200, 3, sparse=True, padding_idx=1),
            "sparse_bag": nn.EmbeddingBag(200, 3, sparse=True),
            "max": nn.EmbeddingBag(200, 3, mode="max", padding_idx=0),
            "sums": Bags(200, 3, mode="sum", include_last_offset=True),
            "means": Bags(200, 3, padding_idx=-198),
            "maxima": Bags(200, 3, mode="max"),
        }

    make = branches(layers, ids)
    plain, learn = make(1), make(cores)
    learn.fit(1)  # this leaves sparse gradients behind
    plain.model.load_state_dict(learn.model.state_dict())
    plain.fit(1)
    learn.xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)
    assert_on_device(learn)


@on(2, full=["2 processes"])
def test_embeddings_that_depend_on_the_whole_batch(cores):
    def layers():
        return {
            "short": nn.Embedding(200, 3, max_norm=1.0),
            "short_bag": nn.EmbeddingBag(200, 3, max_norm=0.5, norm_type=1, padding_idx=2),
            "frozen": nn.Embedding.from_pretrained(torch.randn(200, 3), max_norm=1.0, norm_type=math.inf),
            "by_frequency": nn.Embedding(200, 3, scale_grad_by_freq=True, padding_idx=0),
        }

    assert not both(cores, "fit", 2, make=branches(layers, ids), atol=1e-5).xla_report().fallbacks


def test_bags_scaled_by_frequency_are_refused(cores):
    learn = branches(lambda: {"bag": nn.EmbeddingBag(200, 3, scale_grad_by_freq=True)}, ids)(cores)
    with pytest.raises(XLAWorkerError, match="`EmbeddingBag` cannot have `scale_grad_by_freq=True`.*Leave it out"):
        learn.xla_fit(1, num_cores=cores)


@pytest.mark.parametrize("size", [4, 2**17], ids=["fetched", "reduced on the device"])
def test_a_weight_that_drifts_is_named(cores, size):
    class Drifting(Module):
        def __init__(self):
            self.steady, self.marks = (nn.Parameter(torch.full((size,), 0.5), requires_grad=False) for _ in range(2))

        def forward(self, x):
            self.marks += 1e-7 * (torch.arange(size) == rank()).to(x.device)  # the same sum on every core
            return x

    learn = learner(cores, lambda: mlp(Drifting()), dict(train=BS))
    with pytest.raises(XLAWorkerError, match=r"The weight `1.marks` is no longer the same on every core"):
        learn.xla_fit(1, num_cores=cores)


def test_an_index_from_sort_or_max(cores):
    class Chosen(nn.Embedding):
        def forward(self, x):
            order = (x[0] * 0 + torch.arange(4, device=x.device)).sort(descending=True).indices
            return super().forward(x.max(1).indices).index_select(1, order).index_add(1, order, x)

    assert_on_device(both(cores, "fit", 1, make=branches(lambda: {"chosen": Chosen(4, 4)}, rows(4))))


def test_slices_that_start_before_the_beginning(cores):
    class Last(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            out[..., -9:1] = 2 * out[:, None, -7:, :1][:, 0]
            return torch.cat([out[:, -3:, -5:], out[..., :-9]], 2)

    assert_on_device(both(cores, "fit", 1, make=branches(lambda: {"last": Last(4, 4)}, rows(2, 4))))


def test_assignment_through_a_mask(cores):
    class Masking(nn.Linear):
        def forward(self, x):
            out, counts, flags = super().forward(x), torch.ones_like(x, dtype=torch.int64), x > 1
            out[x > 0.8] = -1
            out[x[:, :, 0] < -0.5] = self.bias
            out[x[:, 0, 1] > 1, 1:] = self.bias[0]
            out[..., torch.arange(4, device=x.device) == 3] = 2
            out[..., 1:3][x[..., :2] < -1] = 0.5
            counts[x < 0], flags[x < -1] = 2.7, 1
            scale = self.bias.sum()
            scale[scale > -99] = 2
            return out * counts * (scale + flags)

    assert_on_device(both(cores, "fit", 1, make=branches(lambda: {"masking": Masking(4, 4)}, rows(2, 4))))


def test_reshaping_a_view_copies_it_where_pytorch_does(cores):
    class Changing(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            copies = [out[:, :, 1:].contiguous(), out.transpose(1, 2).reshape(len(x), -1), out[..., :2].flatten(1)]
            copies += [out.chunk(2, 2)[0].contiguous(), x[:, :1].expand_as(x).contiguous()]
            views = [out.view(-1, 4).contiguous(), out[:, 1:].reshape(len(x), 2, 2), out[..., 0].flatten()]
            for i, t in enumerate((*copies, *views)):
                t += i + 1
            return out + x + sum(t.flatten(1)[:, :1, None] for t in copies)

    assert_on_device(both(cores, "fit", 1, make=branches(lambda: {"changing": Changing(4, 4)}, rows(2, 4))))


def test_activations_and_norms(cores):
    class Where(nn.MaxPool1d):
        def forward(self, x):
            values, indices = super().forward(x)
            return values * indices.float()

    def layers():
        norm, pool = nn.InstanceNorm1d(2, track_running_stats=True), Where(2, return_indices=True)
        found = [
            nn.ELU(2.0),
            nn.ELU(inplace=True),
            nn.CELU(2.0),
            nn.CELU(2.0, True),
            nn.SELU(),
            nn.SELU(True),
            norm,
            pool,
        ]
        return {str(i): nn.Sequential(nn.Linear(4, 4), layer) for i, layer in enumerate(found)}

    assert_on_device(both(cores, "fit", 1, make=branches(layers, rows(2, 4)), atol=1e-5))


def test_pooling(cores):
    def layers():
        found = [
            nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, dilation=(1, 2), ceil_mode=True)),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False, divisor_override=2),
        ]
        return {str(i): nn.Sequential(nn.Conv2d(1, 2, 1), layer) for i, layer in enumerate(found)}

    assert_on_device(both(cores, "fit", 1, make=branches(layers, rows(1, 5, 6)), atol=1e-5))


def test_norms_of_any_order(cores):
    def layers():
        found = [
            lambda x: x.norm(math.inf, 2) + torch.norm(x, -math.inf, dim=2) + x.relu().norm(0, 2) + x.norm(dim=2),
            lambda x: F.normalize(x, math.inf, 2),
            lambda x: F.pairwise_distance(x, x.flip(2).tanh(), math.inf),
            lambda x: F.triplet_margin_loss(x, x.tanh(), x.cos(), p=math.inf, reduction="none"),
            lambda x: torch.stack([row.amax() + row.dist(row.cos(), math.inf) + F.pdist(row, math.inf) for row in x]),
        ]
        return {str(i): nn.Sequential(nn.Linear(4, 4), Lambda(function)) for i, function in enumerate(found)}

    assert_on_device(both(cores, "fit", 1, make=branches(layers, rows(2, 4)), atol=1e-5))


# Parametrizations


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def test_parametrizations(cores):
    def layers():
        twice = parametrizations.weight_norm(parametrizations.weight_norm(nn.Linear(4, 3), dim=None), "bias")
        return {
            "weight_norm": parametrizations.weight_norm(nn.Linear(4, 3), dim=1),
            "twice": twice,
            "spectral_norm": parametrizations.spectral_norm(nn.Linear(4, 3)),
            "own": parametrize.register_parametrization(nn.Linear(4, 4), "weight", Symmetric()),
        }

    learn = both(cores, "fit", 2, make=branches(layers, rows(4)))
    assert parametrize.is_parametrized(learn.model.layers["own"], "weight") and not learn.xla_report().fallbacks


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weights_that_a_hook_computes(cores):
    def layers():
        from torch.nn.utils import prune

        return {
            "weight_norm": ConvLayer(2, 3, ndim=1, norm_type=NormType.Weight),
            "spectral_norm": ConvLayer(2, 3, ndim=1, norm_type=NormType.Spectral),
            "pruned": prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
        }

    make = branches(layers, rows(2, 4))
    learn = both(cores, "fit", 2, make=make)
    assert all(layer.weight.is_cpu for layer in learn.model.modules() if hasattr(layer, "weight"))


@full
def test_orthogonal_weights(cores):
    def layers():
        maps = ("matrix_exp", "cayley", "householder")
        return {name: parametrizations.orthogonal(nn.Linear(4, 3), orthogonal_map=name) for name in maps}

    both(cores, "fit", 1, make=branches(layers, rows(4)))


# Packed sequences


class Packed(Module):
    "Takes each row's length from its first value."

    def __init__(self, rnn, lengths=lambda found: found.cpu(), change=noop, **options):
        self.rnn, self.lengths, self.change, self.options = rnn, lengths, change, options

    def forward(self, x):
        packed = pack_padded_sequence(x, self.lengths(x[:, 0, 0].long()), batch_first=True, **self.options)
        output, state = self.rnn(packed._replace(data=self.change(packed.data)))
        padded, lengths = pad_packed_sequence(output, batch_first=True, padding_value=0.5, total_length=4)
        states = [s.transpose(0, 1).flatten(1) for s in (state if isinstance(state, tuple) else [state])]
        return torch.cat([padded.flatten(1) / lengths[:, None].to(x.device), *states], 1)


def sequences(n):
    "The first batches are alike, so that a step which took their lengths for granted would be replayed."
    x = torch.randn(n, 3, 2)
    x[:, 0, 0] = torch.where(torch.arange(n) < 3 * BS, 3, torch.randint(1, 4, (n,)))
    return x


def test_packed_sequences(cores):
    def layers():
        return {
            "lstm": Packed(nn.LSTM(2, 3, 2, bidirectional=True, proj_size=2), enforce_sorted=False),
            "gru": Packed(nn.modules.GRU(2, 3, bias=False), enforce_sorted=False),
            "sorted": Packed(nn.RNN(2, 3, nonlinearity="relu"), lambda found: [2] * len(found)),
        }

    learn = both(cores, "fit", 1, make=branches(layers, sequences))
    assert sum(c.phase == "training" for c in learn.xla_report().compiles) <= 2 and not learn.xla_report().fallbacks


@pytest.mark.parametrize("options", [dict(lengths=noop), *in_full(dict(change=torch.tanh), dict(change=Tensor.neg_))])
def test_lengths_on_the_device_and_changes_to_the_packed_data(cores, options):
    both(
        cores,
        "fit",
        1,
        make=branches(lambda: {"rnn": Packed(nn.RNN(2, 3), **options, enforce_sorted=False)}, sequences),
    )


# Gradient checkpointing


class Checkpointed(nn.Sequential):
    reentrant = None  # for no checkpoint

    def forward(self, x):
        first, *rest = self
        x = first(x)
        for block in rest:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def checkpointed(reentrant, first, *blocks):
    model = Checkpointed(first, *blocks)
    model.reentrant = reentrant
    return model


def block(*extra):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *extra)


class InSegments(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(list(self), 3, x, use_reentrant=False)


def test_checkpoints(cores):
    def layers():
        def resizes():
            return block(nn.Unflatten(1, (1, 2, 2)), nn.Upsample(scale_factor=1.7, mode="bilinear"), nn.Tanh())

        return {
            "reentrant": checkpointed(True, block(), block(nn.BatchNorm1d(4)), resizes()),
            "not_reentrant": checkpointed(False, block(), block(nn.BatchNorm1d(4)), resizes()),
            "frozen_input": checkpointed(False, block().requires_grad_(False), block()),
            "nested": checkpointed(False, block(), checkpointed(False, block(), block())),
            "segments": InSegments(block(), block(), block()),
        }

    both(cores, "fit", 1, make=branches(layers, rows(4)), options=dict(sync_bn=True))


@on(1)
def test_batchnorm_at_the_end_of_a_checkpoint(cores):
    "PyTorch stops the recomputation in the middle of that layer's call."
    layers = lambda: {"last": checkpointed(False, block(), block(nn.BatchNorm1d(4)))}  # noqa: E731
    both(cores, "fit", 1, make=branches(layers, rows(4)))


@pytest.mark.parametrize("cbs", [[], *in_full([MixedPrecision])], ids=["float32", "bfloat16"])
def test_a_checkpoint_recomputes_with_the_same_dropout(cores, cbs):
    def trained(*reentrant):
        def layers():
            blocks = [[block(nn.Dropout(), nn.Linear(4, 4)) for _ in range(3)] for _ in reentrant]
            return {str(i): checkpointed(form, *blocks[i]) for i, form in enumerate(reentrant)}

        learn = branches(layers, rows(4), cbs=cbs)(cores)
        learn.xla_fit(1, num_cores=cores)
        return learn

    learn = trained(True, False)
    assert_same_training(learn, trained(None, None), atol=5e-3 if cbs else 1e-6)


class Program(Callback):
    "The graph of the last gradient that the first backward pass gives."

    def before_backward(self):
        import torch_xla.core.xla_model as xm

        def note(grad):
            self.text = xm.get_stablehlo([grad])

        self.hooks = [p.register_hook(note) for p in self.model.parameters() if p.requires_grad]

    def before_step(self):
        while self.hooks:
            self.hooks.pop().remove()
        raise CancelFitException


def program(learn, cores):
    learn.xla_fit(1, cbs=(seen := Program()), num_cores=cores)
    return seen.text


@on(1)
@pytest.mark.parametrize("reentrant, barriers, tanhs", [(None, 0, 3), (True, 4, 5), (False, 4, 5)])
def test_a_checkpoint_recomputes_on_the_device(cores, reentrant, barriers, tanhs):
    text = program(branches(lambda: {"a": checkpointed(reentrant, block(), block(), block())}, rows(4))(cores), cores)
    found = re.findall(r"stablehlo.optimization_barrier (.*?) :", text)
    assert len(found) == barriers and text.count("stablehlo.tanh") == tanhs
    # Two are for the gradients that leave the regions. The second recomputation waits for one.
    assert sorted(operands.count("%") for operands in found) == [1, 1, 1, 2][:barriers]


def timm_learner(cores):
    import timm

    def layers():
        sizes = dict(img_size=4, patch_size=2, in_chans=1, embed_dim=8, depth=2, num_heads=2, num_classes=3)
        model = timm.models.VisionTransformer(**sizes)
        model.set_grad_checkpointing()
        return {"vit": model}

    return branches(layers, rows(1, 4, 4))(cores)


def lora_learner(cores, reentrant=False):
    from test_text import LoraBert, bert_learner

    learn = bert_learner(cores, [5] * 64, LoraBert)
    learn.model.bert.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    return learn


@pytest.mark.parametrize("make", [lora_learner, *in_full(partial(lora_learner, reentrant=True), timm_learner)])
def test_a_librarys_checkpointing(cores, make):
    learn = both(cores, "fit", 1, 0.3, make=make)
    assert learn.xla_report().replayed and not learn.xla_report().traced_because
    assert "optimization_barrier" in program(learn, cores)


@full
def test_layers_in_this_process():
    run_script("""
        import torch.utils.checkpoint as stock

        before = dict(vars(stock)), dict(vars(stock.CheckpointFunction))
        from test_layers import *

        assert before == (vars(stock), vars(stock.CheckpointFunction))

        def layers():
            tail = checkpointed(True, nn.Embedding(200, 4, max_norm=1.0), checkpointed(False, block(), block()))
            resized = nn.Sequential(nn.EmbeddingBag(200, 4), nn.Unflatten(1, (1, 4)), nn.Upsample(scale_factor=1.7))
            return {"tail": tail, "resized": resized}

        make = branches(layers, ids)
        learn, plain = make(1).to_xla(2), make(1)
        learn.fit(1)
        plain.fit(1)
        assert_same_training(learn.from_xla(), plain)
    """)


@on(1)
@pytest.mark.parametrize("holder", ["The model", "A batch"])
def test_a_sparse_tensor_is_refused(cores, holder):
    learn = learner()
    if holder == "The model":
        learn.model.register_buffer("edges", torch.eye(3).to_sparse())
    else:
        learn.dls.train.after_batch = lambda batch: (batch[0].to_sparse(), batch[1])
    with pytest.raises(XLAWorkerError, match=f"{holder} has a sparse tensor of .*to_dense"):
        learn.xla_fit(1, num_cores=cores)


def test_a_buffer_that_follows_each_cores_batches_is_reported(cores):
    class Centre(Module):
        def __init__(self):
            self.register_buffer("mean", torch.zeros(16))
            self.register_buffer("steps", torch.zeros(1))

        def forward(self, x):
            if self.training:
                self.mean.lerp_(x.detach().mean(0), 0.1)
                self.steps += 1
            return x - self.mean

    (learn := learner(cores, lambda: mlp(Centre(), nn.BatchNorm1d(16)))).xla_fit(1, num_cores=cores)
    notes = [note for note in learn.xla_report().notes if "buffer" in note]
    assert len(notes) == 1 and notes[0].startswith("The buffer `1.mean` follows each core's share"), notes
