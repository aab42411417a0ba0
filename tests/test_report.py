"""Each cause of slowness, planted, is named once in a warning and in the report."""

from helpers import *

from fastai_xla.util.stats import LARGE_GRAPH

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
def test_waiting_for_data(cores):
    assert not fit(learner(cores, dls=LONG), cores)[1]
    report, (warning,) = fit(learner(cores, dls=LONG | dict(after_batch=lambda b: time.sleep(0.45) or b)), cores)
    for text in (warning, report.advice[0]):  # each may have another core's percentage
        assert re.match(r"The cores wait for data \d+% of the time. Raise `num_workers`", text)
    assert report.seconds["waiting for data"] > 5 and report.items_per_second_free_data > 2 * report.items_per_second
