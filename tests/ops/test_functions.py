"""PyTorch's functions that XLA computes otherwise or cannot run, and all those of its `op_db`, against plain fastai."""

from samples import *
from torch import linalg


class Call(Module):
    def __init__(self, function):
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def call(function, *args, **kwargs):
    return Sample(Call(function), *args, **kwargs)


def x(*shape):
    return torch.randn(shape, requires_grad=True)


def ties(*shape):
    return torch.randint(-1, 2, shape).float().requires_grad_()


def mask(*shape):
    return torch.rand(shape) < 0.5


def doubled_diagonal(t):
    t.diagonal(1).mul_(2)
    return t


def lowest(t):
    "Its first row is all minus infinity."
    return t.masked_fill(torch.arange(len(t), device=t.device)[:, None] == 0, -math.inf)


def elementwise():
    return [
        call(torch.logit, x(3, 4), eps=0.1),
        call(lambda t: t.sigmoid().clone().logit_(), x(3, 4)),
        call(lambda t: F.logsigmoid(lowest(t)).isnan(), x(2, 3)),
        call(lambda t: torch.logaddexp(lowest(t), lowest(t * 2)).exp(), x(3, 4)),
        call(lambda t: lowest(t).bfloat16().nan_to_num().isinf(), x(2, 3)),
        call(lambda a, b: (torch.fmax(a, b), a.fmin(b), a.exp2(), a.clamp_min(b), a.clamp_max(b)), ties(3, 4), ties(4)),
        call(lambda t: (lowest(t).clamp(max=0).isinf(), (-lowest(t)).clamp_min_(0).isinf(), t.clip(0)), ties(3, 4)),
        call(lambda m: (m.isneginf(), m.isposinf(), m.asin(), m.long().erfc()), mask(9)),
        call(
            lambda t: (torch.isin(t, t[:2]), torch.bucketize(t, t[:2].sort()[0], right=True)), torch.arange(6).roll(4)
        ),
        call(lambda t: (F.relu6(t * 6), F.hardtanh(t), F.relu6(t * 1, inplace=True), F.hardtanh_(t * 1)), ties(4, 5)),
        call(lambda t: (F.glu(t, 1), F.channel_shuffle(t, 2)), x(2, 4, 3)),
        call(F.huber_loss, x(9), x(9), delta=0.5),
        call(lambda t, m, source: t.masked_scatter(m, source), x(3, 4), mask(3, 1), x(4, 4)),
        call(lambda t, m, source: t.masked_scatter(m[..., None].expand_as(t), source), x(2, 3, 4), mask(2, 3), x(25)),
        call(lambda t, m: t.masked_scatter(m, t * 2), x(3, 4), mask(4)),
    ]


def reductions():
    return [
        call(lambda m: (m.count_nonzero(), torch.count_nonzero(m, (0, -1)), m.count_nonzero(axis=1)), mask(3, 4, 5)),
        call(lambda m: (m.byte() * 200).cumsum(0), mask(9)),
        call(lambda t: (lowest(t).amax(1).isinf(), (-lowest(t)).amin(axis=1).neg().exp(), t.amax()), ties(3, 4)),
        call(lambda t: (*t.cummax(1), *t.detach().aminmax(dim=0)), ties(3, 6)),
        call(
            lambda t, m: (t.masked_fill(m, math.nan).nansum(1), t.masked_fill(m, math.nan).nanmean()), x(3, 4), mask(4)
        ),
        call(lambda t: (t.sum(0), t.mean(dim=-1), t.squeeze(0), *t.max(0), t.max(t * 2), t.softmax(0)), x()),
        call(lambda t: (t.norm(math.inf), linalg.vector_norm(t, math.inf), linalg.norm(t, math.inf)), ties(9)),
        call(lambda t, m: F.max_pool1d(t.masked_fill(m, math.nan), 2).isnan(), x(2, 8), mask(8)),
        *(call(torch.cdist, x(2, 3, 4), x(5, 4), p=p) for p in (1, 2)),
        call(lambda t: (torch.cdist(t, t), F.pdist(t)), x(3, 4)),
        call(torch.cdist, x(2, 3, 4), x(26, 4)),
    ]


def matrices():
    return [
        *(call(torch.diagonal, x(4, 4, 4), offset) for offset in (0, -1)),
        call(doubled_diagonal, x(3, 4, 5)),
        call(lambda t, m: (t.clone().fill_diagonal_(2), m.byte().t().fill_diagonal_(0)), x(3, 4), mask(3, 5)),
        call(lambda t: (t.diag(), t[0].diag(1), t.std(0), F.kl_div(t, t.softmax(1), reduction="sum")), x(3, 3)),
        call(torch.diag_embed, x(3, 3), dim1=0, dim2=1),
        call(torch.diagonal_scatter, x(3, 3, 3), x(3, 3)),
        call(lambda t: (torch.einsum("iij->j", t), torch.einsum("iij, kji", t, t)), x(3, 3, 3)),
        call(torch.addmm, x(3), x(2, 4), x(4, 3), beta=0.5, alpha=2),
        call(lambda t, a: t.addmm_(1, -2, a, a.t()), x(3, 3), x(3, 4)),
        call(lambda a, b: (linalg.cross(a, b), a.cross(b, dim=0)), x(3, 3), x(3, 3)),
    ]


def windows():
    corners = tensor([[[[-1.0, 0.3], [0.2, 1.0]]]]).requires_grad_()
    return [
        *(call(torch.Tensor.unfold, x(2, 7, 3), 1, 3, step) for step in (1, 2, 3)),
        call(torch.Tensor.unfold, x(2, 15), -1, 11, 2),
        call(F.grid_sample, x(1, 2, 2, 3, 2), x(1, 2, 1, 2, 3), padding_mode="reflection", align_corners=True),
        call(
            lambda t, theta: F.grid_sample(t, F.affine_grid(theta, t.shape, False), "nearest", align_corners=False),
            x(1, 2, 3, 4),
            x(1, 2, 3),
        ),
        call(F.max_pool2d, ties(1, 2, 6, 5), 3, 2, 1, (2, 1), ceil_mode=True, return_indices=True),
        call(lambda t: (F.interpolate(t, size=2).add_(1), F.interpolate(t, size=4).add_(1), t), x(1, 2, 2, 2)),
        call(F.unfold, x(2, 3, 5, 6), (2, 3), dilation=2, padding=(1, 0), stride=2),
        call(F.grid_sample, x(2, 2, 4, 5), x(2, 3, 3, 2), align_corners=False),
        call(F.grid_sample, x(1, 2, 4, 4), corners, padding_mode="border", align_corners=True),
        *(call(F.avg_pool2d, x(1, 2, 5, 6), 3, 2, padding, ceil_mode=True) for padding in (0, 1)),
    ]


def subscripts():
    def assigned(t, i, value):
        t[i, 1:, [1, 0]] = value
        return t

    def listed_twice(t):
        "As the `state_dict` of a model with tied weights has one."
        t = t.detach().abs()
        torch._foreach_lerp_([t, t], [t * 0, t * 2], [0.5, 0.25])
        torch._foreach_mul_([t[:2], t[1:]], 3)
        torch._foreach_addcmul_([t, t], [t * 2, t * 3], [t + 1, t + 2], tensor([0.5, 0.25]))
        torch._foreach_sqrt_([t, t[0]])
        return t

    i = tensor([0, -1])
    return [
        call(listed_twice, x(3, 2)),
        call(
            lambda t, i: (t[i, 1:, i], t[:, 1:][i, :, [1, 0]], t[True, 1:, i], t[i.int(), None, ..., i]), x(3, 4, 5), i
        ),
        call(assigned, x(3, 4, 5), i, x(2, 3)),
        call(lambda t: (t.as_strided((2, 3), (1, 4), 2), t[1:].as_strided((3, 2), (1, 1))), x(3, 4)),
        call(lambda t: t.as_strided((2, 3, 4), (8, 2, 1), 2), x(5, 4)),
        call(lambda t: t.detach()[1:].as_strided((3, 2), (2, 1)), x(3, 4)),
        call(lambda t: t[1:].unsafe_chunk(2, 1), x(3, 4)),
        call(lambda t: (t.detach().clone().copy_(2.0), t.detach().clone().copy_(torch.arange(4.0))), x(3, 4)),
    ]


def two_types():
    n = torch.arange(-6, 6)
    return [
        call(lambda n: (n % 2.5, n.clamp(min=0.5), n.clamp_max(1.5), n >> 1, n.abs().byte() / 256), n),
        call(lambda n: ((n > 0) << n.abs(), n.abs().byte() | (n.abs() * 64), 2 / (n > -9)), n),
        call(lambda n, t: (torch.where(n > 0, n, t), t.where(n > 0, n), n % (t.abs() + 1)), n, x(12)),
        call(lambda n, t: (n.clamp(t), t.bfloat16().clamp_min(t[0].abs() / 3), t.clamp(n[0], n)), n, ties(12)),
        call(lambda n, t: ((n > 0).type(t.type()) * t, (t * 3).type(n.type()), n.type(torch.half)), n, x(12)),
        call(lambda t: torch.arange(0, 1000, 0.1, device=t.device)[-9:] - 999, x(1)),
        call(lambda t: torch.linspace(0, 7, 50, dtype=torch.long, device=t.device), x(1)),
    ]


def second_order():
    def slope(function):
        def of(t, *others):
            with torch.enable_grad():
                t = t if t.requires_grad else t.clone().requires_grad_()
                return torch.autograd.grad((function(t, *others).square().sum() + t.sin().sum()), t, create_graph=True)

        return of

    return [
        call(slope(partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)), x(2, 2, 5, 5)),
        call(slope(partial(F.max_pool3d, kernel_size=2)), x(1, 2, 2, 4, 4)),
        call(slope(lambda t, w: torch.einsum("ij,jk->ik", [t, w])), x(3, 4), x(4, 2)),
        call(slope(lambda t: torch.einsum("ij,ij->i", t, t * 2)), x(3, 4)),
        call(partial(torch.einsum, "ij,ij->j"), x(3, 4), x(1, 4)),
    ]


@on(1, full=[2])
@pytest.mark.filterwarnings("ignore:This overload of addmm_")
@pytest.mark.parametrize("samples", [elementwise, reductions, matrices, windows, subscripts, two_types, second_order])
def test_functions_that_stay_in_the_graph(cores, samples, capsys):
    def check(report):
        assert report.replayed and not (report.fallbacks or report.reads or report.traced_because), report

    set_seed(0)
    assert_all_match([(samples.__name__, samples())], cores, check)
    assert "silently incorrect" not in capsys.readouterr().err


@on(1, full=["2 spmd"])
def test_norms_of_a_column_of_years(cores):
    "The mean is 500 times the spread. In float32 the CPU itself loses digits, so it computes in float64."
    set_seed(0)
    years, mix = 2000 + torch.randint(-6, 7, (4, 4, 2)), torch.randn(4, 4, 2)

    def results(learn, dtype=torch.float32):
        found, to = [], dict(device=one_param(learn.model).device, dtype=dtype)
        kept = nn.InstanceNorm1d(4, track_running_stats=True)
        for norm in nn.BatchNorm1d(4), nn.LayerNorm([4, 2]), nn.GroupNorm(2, 4), kept:
            result = norm.to(**to)(t := years.to(**to).requires_grad_())
            found += [result, *torch.autograd.grad(result, t, mix.to(**to)), *norm.buffers()]
        return [t.detach().cpu().float() for t in found]

    assert_close(
        learner(cores).xla_run(results, num_cores=cores), results(learner(), torch.float64), rtol=1e-5, atol=1e-4
    )


def test_batchnorm_of_no_items(cores):
    assert not difference([Sample(nn.BatchNorm1d(2), x(0, 2)), call(torch.sin, x(2))], cores, sync_bn=True)


@on(1)
def test_the_comparison_tells_nan_from_zero(cores):
    assert "nan_or_infinite" in difference([call(lambda t: t * (math.nan if t.is_xla else 0), torch.ones(2))], cores)


@on(2, full=[1, "2 processes"])
@pytest.mark.filterwarnings("ignore:XLA cannot run", "ignore:A window was not provided")
def test_functions_that_are_left_to_the_cpu(cores):
    def check(report):
        for name in ("linalg_svdvals", "linalg_matrix_norm", "norm", "linalg_pinv", "slogdet", "linalg_eigvals"):
            assert f"`aten::{name}` at {__file__}" in " ".join(report.fallbacks), report

    set_seed(0)
    samples = [
        call(lambda t: (linalg.svdvals(t), linalg.matrix_norm(t, 2), t.norm("nuc", (1, 2))), x(3, 3, 3)),
        call(lambda t: (linalg.pinv(t + 4 * torch.eye(3, device=t.device)), t.slogdet()[1]), x(2, 3, 3)),
        call(lambda t: torch.view_as_real(t[1:].stft(8, center=False, return_complex=True)), torch.randn(3, 20)),
        call(lambda t, n: (t.copysign(-1), n.copysign(0.5), t.bfloat16().copysign(-2.0)), x(3), tensor([-1, 2])),
        call(lambda t: linalg.eigvals(t).cpu().abs().to(t.device), tensor([[0.0, 1.0], [-1.0, 0.0]])),
    ]
    assert_all_match([("on the CPU", samples)], cores, check)


@on(1)
def test_an_xresnet_is_replayed(cores):
    def make(cores):
        images, labels = digits()
        model = partial(nn.Sequential, nn.Conv2d(1, 2, 1), ResBlock(1, 2, 4, stride=2), nn.Flatten(), nn.Linear(64, 10))
        return learner(cores, partial(deepcopy, model()), dict(data=(images.view(-1, 1, 8, 8), labels)), opt_func=SGD)

    report = both(cores, "fit", 2, make=lambda cores: set_seed(0) or make(cores)).xla_report()
    assert report.replayed >= report.steps - 4 and not report.fallbacks, report


DRAWS = {  # from a tensor of ones, with the share of zeros
    "dropout": (lambda t: F.dropout(t.bfloat16(), 0.1), 0.1),
    "in place": (lambda t: F.dropout(t.bfloat16(), 0.005, inplace=True), 0.005),
    "channels": (lambda t: F.dropout1d(t.bfloat16()[:, None], 0.1), 0.1),
    "half": (lambda t: t.bfloat16().bernoulli_(0.9), 0.1),
    "integers": (lambda t: t.long().bernoulli_(0.7), 0.3),
    "mask": (lambda t: torch.bernoulli(t.bool(), 0.7), 0.3),
    "native": (lambda t: torch.native_dropout(t, 0.3, True)[0], 0.3),
}


@on(1, "2 spmd")
def test_draws_have_their_rates(cores):
    class Drawing(Callback):
        run_valid, shares = False, None

        def after_pred(self):
            ones = self.x.new_ones(2**20)
            self.shares = torch.stack([(draw(ones) == 0).float().mean() for draw, _ in DRAWS.values()])

    (learn := learner(cbs=Drawing)).xla_fit(1, num_cores=cores)
    assert learn.xla_report().replayed
    assert_close(learn.drawing.shares, tensor([share for _, share in DRAWS.values()]), rtol=0, atol=0.002)


@on(1, "2 spmd")
def test_tosses_from_a_generator_are_pytorchs(cores):
    class Masks(Callback):
        run_valid = False

        def before_fit(self):
            self.generator = torch.Generator().manual_seed(0)

        def after_pred(self):
            kept = torch.empty_like(self.pred).bernoulli_(0.8, generator=self.generator)
            self.learn.pred = self.pred * kept * torch.bernoulli(kept, 0.9, generator=self.generator)

    both(cores, "fit", 2, make=partial(learner, cbs=Masks))


PARTS = 12
LEFT_OUT = re.compile(
    # Their results are random, undefined, or not single-precision numbers in an ordinary tensor.
    r"empty|rand|bernoulli|dropout|multinomial|^normal|uniform|cauchy|exponential$|geometric|log_normal|fractional|rrelu"
    r"|lowrank|attention|resize|as_strided|sparse|jiterator|^(masked|fft|signal|torch)\.|^_|^native_|^item|^hash"
    r"|^c?double|^cfloat|^chalf|complex|^polar|stft|^float_power|^linalg.eig(vals)?$|^byte|^allclose|^equal"
    r"|_backward$|^slice$|^sgn"  # Two cannot be pickled, and plain fastai cannot step with the third's gradient.
    # The manual's limits name these.
    r"|pad.re(flect|plicate)|pixel_shuffle|^tensor_split|^xlogy"
)


def is_ordinary(value):
    if not torch.is_tensor(value):
        return value not in (torch.float64, torch.complex64) if isinstance(value, torch.dtype) else True
    return 0 < value.numel() < 5000 and value.dtype != torch.float64 and not value.is_complex()


class Operation(Module):
    "One sample of an `OpInfo`, whose own functions cannot all be sent to a worker."

    def __init__(self, function, finish):
        self.function, self.finish = function, finish

    def forward(self, *args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = next((t.device for t in args if torch.is_tensor(t)), "cpu")
        return self.finish(self.function(*args, **kwargs))


def from_op_db(part):
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze PyTorch's flags for other tests
        from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db[part::PARTS]:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        if LEFT_OUT.search(name) or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        set_seed(0)
        found = [
            given
            for given in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
            if all(map(is_ordinary, leaves := pytree.tree_leaves((given.input, given.args, given.kwargs))))
            and torch.is_tensor(leaves[0] if leaves else None)
            and leaves[0].ndim
        ]
        samples = [
            Sample(Operation(info.op, given.output_process_fn_grad), given.input, *given.args, **given.kwargs)
            for given in random.sample(found, min(len(found), MOST_SAMPLES))
        ]
        if samples := [sample for sample in samples if sample.width]:
            yield name, samples


@full
@on(1)
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_op_db(cores, part):
    assert_all_match(from_op_db(part), cores)
