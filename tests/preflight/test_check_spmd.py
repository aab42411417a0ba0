"""`xla_check` under SPMD: whole and split weights, and a model on the `meta` device."""

from hf_jobs import *
from test_check import COPIES, ESTIMATES, KeepsLast, Peek, peak_memory

from fastai_xla.check import measure
from fastai_xla.options import Options
from fastai_xla.preflight.compiler import GiB, target

V5E_8 = target("v5e-8")


@pytest.fixture(scope="module")
def tracer():
    with KeepsLast(8) as shared:
        yield shared


def check(tracer, learn, shard=True):
    tracer.load(learn, (), Options(8, spmd=True, shard=shard))
    return measure(tracer, V5E_8, 4)


def square(width, *middle, device="meta"):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(32, width), *middle, nn.Linear(width, width), nn.Linear(width, 2))
    items = [(torch.randn(32), i % 2) for i in range(8)]
    return Learner(DataLoaders.from_dsets(items, items, bs=4, num_workers=0), model, CrossEntropyLossFlat())


def test_whole_weights_are_on_every_chip_and_the_batch_is_split(tracer):
    result, weights = check(tracer, square(1024, device="cpu"), shard=False), 4 * 1024**2
    assert re.search(r'tensor<32x32xf32> \{mhlo.sharding = "\{devices=\[8,1\]', tracer.text())
    assert 3 * weights < result.memory < (4.5 + COPIES) * weights  # Adam's two averages, and the gradient
    assert result.flops == pytest.approx(3 * 2 * 4 * 1024**2, rel=0.1) and result.replayed


def test_a_model_that_no_chip_and_not_this_machine_could_hold_is_split(tracer):
    learn, weights = square(2**16), 16 * GiB
    result = check(tracer, learn)
    assert peak_memory(tracer) < 3 * GiB and all(p.is_meta and p.requires_grad for p in learn.model.parameters())
    assert (
        len(re.findall(r'tensor<65536x65536xf32> \{jax.buffer_donor = true, mhlo.sharding = "\{devices', tracer.text()))
        == 3
    )
    assert tracer.last.programs["validation"][0].beside == pytest.approx(2 * weights / 8, rel=0.01)
    assert result.memory > 3 * weights / 8 and result.replayed and result.is_estimate == ESTIMATES
    assert check(tracer, learn, shard=False).memory > 4 * weights


def test_placeholders_give_the_figure_that_real_weights_give(tracer):
    if not ESTIMATES:
        pytest.skip("a comparison of XLA:CPU's figures")
    learn = square(2048)
    real = check(tracer, learn).memory
    learn.model.unused = nn.Parameter(torch.empty(2**28, device="meta"), requires_grad=False)  # now it is too heavy
    assert check(tracer, learn).memory - GiB // 8 == pytest.approx(real, rel=0.01)


def test_reads_and_fallbacks_never_run_a_graph_of_placeholders(tracer):
    class Show(Callback):
        def after_batch(self):
            math.log(self.loss.item() + self.model[2].weight.norm().item())

    result = check(tracer, square(2**14, Peek()).add_cb(Show()))
    assert (len(result.fallbacks), len(result.reads), result.replayed) == (1, 2, False)


def tuning():
    def model():
        with torch.device("meta"):
            lm = llama(vocab_size=2**15, hidden_size=4096, intermediate_size=8192, num_attention_heads=32).bfloat16()
            lm.gradient_checkpointing_enable()
            return get_peft_model(lm, LoraConfig(r=8))

    return job("causal", 8, dict(longest=60), model, metrics=accuracy)


@pytest.mark.full
def test_a_checkpointed_language_model_gives_the_same_figure_a_second_time(tracer):
    assert check(tracer, tuning()).memory == measure(tracer, V5E_8, 4).memory


@full
def test_the_call_takes_a_language_model_from_the_meta_device():
    learn = tuning()
    result, weights = learn.xla_check(shard=True), sum(p.nbytes for p in learn.model.parameters())
    assert result.fits and result.replayed and not (result.reads or result.fallbacks) and result.memory > weights / 8
    assert "because the call has `shard=True`" in result.engine
    assert ("an estimate: not compiled for it" in repr(result)) == ESTIMATES == ("libtpu==" in repr(result))


@full
def test_the_check_takes_the_engine_that_the_run_would():
    assert job("classes", 8).xla_check().engine.startswith("One SPMD program")
    assert learner(8).xla_check().engine.startswith("A process for each core")
