"""Each cause of slowness, planted, is named once in a warning and in the report."""

import gzip

from helpers import *
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fastai_xla.report import summarize
from fastai_xla.util.stats import LARGE_GRAPH, Footprint, Stats

pytestmark = on(1)
LONG = dict(train=16 * BS)


def fit(learn, cores, epochs=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.xla_fit(epochs, num_cores=cores)
    return learn.xla_report(), [str(w.message) for w in caught if w.filename == "fastai_xla"]


def with_layer(cores, fn, **dls):
    return learner(cores, lambda: mlp(Lambda(fn)), LONG | dls)


@on(1, 2)
def test_a_healthy_run(cores):
    learn = learner(cores, lambda: mlp(nn.Softsign()), dict(train=50 * BS))
    with pytest.raises(RuntimeError, match="has not finished a run"):
        learn.xla_report()
    began = time.perf_counter()
    report, warned = fit(learn, cores, 2)
    assert not (warned or report.fallbacks or report.reads or report.traced_because)
    assert sum(report.seconds.values()) <= time.perf_counter() - began
    assert all(report.seconds[part] > 0 for part in ("start-up", "compiling", "waiting for data", "tracing", "device"))
    assert (
        report.items_per_second_free_data > report.items_per_second > 0 and report.replayed == report.steps - 3 == 103
    )
    assert [c.cause for c in report.compiles if c.phase == "training"] == [
        f"first batch, float32[{BS // cores}, 64], int64[{BS // cores}]"
    ]
    assert "items a second" in repr(report) and "<table" in report._repr_html_()


def test_recompiles(cores):
    def widths(batch):
        return batch[0][:, : random.randrange(1, 64)], batch[1]

    learn = learner(
        cores,
        lambda: nn.Sequential(Lambda(lambda x: x.mean(1, True)), nn.Linear(1, 10)),
        LONG | dict(after_batch=widths),
    )
    report, (warning,) = fit(learn, cores)
    assert re.search(r"keeps recompiling: the batch changed from float32\[32, \d+\].* to float32\[32, \d+\]", warning)
    assert report.advice[0] == warning and len(report.compiles) >= 10


@on(1, 2)
def test_a_fallback(cores):
    def slow(x):
        return x + torch.special.bessel_j0(x.detach())

    report, (warning,) = fit(with_layer(cores, slow), cores)
    line = f"{__file__}:{slow.__code__.co_firstlineno + 1}"
    assert "bessel_j0" in warning and line in warning and "CPU" in warning
    assert report.fallbacks == [
        f"`aten::special_bessel_j0` at {line}: `return x + torch.special.bessel_j0(x.detach())`"
    ]


@on(1, 2)
def test_a_read_and_escaping(cores):
    def slow(x):
        return x * (x.max().item() > len("<script>") - 99)

    report, (warning,) = fit(with_layer(cores, slow), cores)
    assert f"`item` at {__file__}:{slow.__code__.co_firstlineno + 1}" in warning
    assert '"<script>"' in report.reads[0] and report.replayed >= 15
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()


def test_a_read_in_a_callback(cores):
    class Peek(Callback):
        def after_batch(self):
            float(self.loss)

    report, (warning,) = fit(learner(cores, dls=LONG, cbs=Peek()), cores)
    assert "float(self.loss)" in report.reads[0] and "read a value" in warning


@full
def test_an_unrolled_loop(cores):
    def unrolled(x):
        with torch.no_grad():
            zero = x.detach() * 0
            for _ in range(LARGE_GRAPH if len(x) == BS else 0):
                zero = zero.neg()
        return x + zero

    report, (warning,) = fit(with_layer(cores, unrolled, train=BS, valid=5), cores)
    assert re.search(r"graph of [\d,]{6,} operations.*loop", warning) and warning in report.advice


@on(1, 2)
@full
def test_waiting_for_data(cores):
    assert not fit(learner(cores, dls=LONG), cores)[1]
    report, (warning,) = fit(learner(cores, dls=LONG | dict(after_batch=lambda b: time.sleep(0.45) or b)), cores)
    for text in (warning, report.advice[0]):  # each may have another core's percentage
        assert re.match(r"The cores wait for data \d+% of the time. Raise `num_workers`", text)
    assert report.seconds["waiting for data"] > 5 and report.items_per_second_free_data > 2 * report.items_per_second
    (shown,) = re.findall(r"waiting for data: .* \((\d+%)\)", repr(report))
    assert f"data {shown} of" in report.advice[0]


def many_graphs(t, size):
    for length in range(size, size + 12):
        t.new_ones(length).cumsum(0).sum().item()
    return torch.special.bessel_j1(t.detach()).cpu()


@on(1, 2)
def test_compiles_and_fallbacks_outside_the_steps(cores):
    class Sampler(Callback):
        def after_epoch(self):
            many_graphs(self.model[0].bias, 100)

    def counted(learn):
        before = counts().compiles
        learn.fit(1)
        learn.model[0].bias.detach().unique().cpu()
        many_graphs(learn.model[0].bias, 200)
        learn._xla_step.replica.exchange("the count", None)
        return counts().compiles - before

    learn = learner(cores, cbs=Sampler)
    compiles, report = learn.xla_run(counted, num_cores=cores), learn.xla_report()
    assert len(report.compiles) == compiles >= 24
    assert re.search(r"1\d in `Sampler.after_epoch`", repr(report)) and "keeps compiling" in report.advice[0]
    assert sorted(re.sub("`aten::.*(unique|bessel).*?`", r"\1", text, count=1) for text in report.fallbacks) == [
        "bessel in `Sampler.after_epoch`",
        "unique in the call, outside its passes and callbacks",
    ]


class Mixed(Module):
    "Convolutions, attention and products, some of them frozen."

    def __init__(self, reentrant):
        self.frozen, self.conv = nn.Conv2d(1, 4, 3).requires_grad_(False), nn.Conv2d(4, 8, 3, stride=2, groups=2)
        self.attention, self.head = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), nn.Linear(8, 10)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.conv(self.frozen(x.view(-1, 1, 8, 8))).flatten(2).mT
        x = self.attention(x) if self.reentrant is None else checkpoint(self.attention, x, use_reentrant=self.reentrant)
        return self.head((x @ x.mT @ x).mean(1))


@on(1, "2 spmd", full=[2])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_arithmetic_is_what_pytorch_counts(cores, reentrant):
    plain = learner(model=partial(Mixed, None))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it cannot count the CPU's kernel
        plain.model(plain.dls.train.one_batch()[0]).sum().backward()
    report, _ = fit(learner(cores, partial(Mixed, reentrant), dict(valid=1)), cores, 2)
    assert report.flops_per_step == counter.get_total_flops() and report.share_of_peak is None
    assert report.flops_per_second > 0 and "FLOP a step" in repr(report)


def on_a_tpu(share, memory, nbytes=2**30, in_float32=False, sharded=False):
    "The report of eight cores that each give these figures."
    stats = Stats(weights=Footprint(nbytes, in_float32, sharded), memory=memory and (memory * 2**30, 16 * 2**30))
    stats.steps["training"], stats.flops["training"], stats.seconds["device"] = 100, share * 197e12 * 10, 10
    return summarize("TPU v5e-8", 8, [[stats]] * 8, wall=10)


def test_the_advice_for_a_chip():
    idle = on_a_tpu(0.05, memory=3)
    assert "5.0% of the published peak" in repr(idle) and "3.00 GiB of a core's 16.00 GiB" in repr(idle)
    assert idle.flops_per_step == pytest.approx(0.05 * 8 * 197e11) and "twice the `bs`" in only(idle.advice)
    assert not on_a_tpu(0.05, memory=12).advice and not on_a_tpu(0.4, memory=3).advice
    assert "to_bf16()" in only(on_a_tpu(0.4, memory=12, in_float32=True).advice)
    assert "Leave out `shard=True`" in only(on_a_tpu(0.4, None, sharded=True).advice)
    assert not on_a_tpu(0.4, None, nbytes=30 * 2**30, sharded=True).advice


@on(1, 2)
def test_a_profile_marks_fastais_events(cores):
    report, _ = fit(learner(cores, dls=LONG, cbs=XLAProfile("steps", steps=3)), cores, 2)
    (timeline,), (tensorboards,) = (list(Path("steps").rglob(name)) for name in ("*.trace.json.gz", "*.xplane.pb"))
    names = Counter(event.get("name") for event in json.loads(gzip.decompress(timeline.read_bytes()))["traceEvents"])
    assert [f"step {number}" in names for number in range(4, 9)] == [False, True, True, True, False]
    assert all(names[name] == 3 for name in ("before_batch", "forward", "after_loss", "backward", "after_batch"))
    assert tensorboards.stat().st_size and report.replayed >= report.steps - 3 and "steps`" in only(report.notes)
