"""`xla_check`: the library's own steps, traced on XLA:CPU and compiled by libtpu or by XLA:CPU. Nothing runs."""

import os
import pickle
import re
import signal
import subprocess
import sys
from fractions import Fraction

import psutil
import pytest
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *
from hypothesis import given
from hypothesis import strategies as st

from fastai_xla.all import *
from fastai_xla.check import SIZES, XLACheck, largest_fit, measure
from fastai_xla.data import sources
from fastai_xla.options import Options
from fastai_xla.preflight.client import TracingProcess
from fastai_xla.preflight.compiler import GiB, MiB, has_libtpu, target
from fastai_xla.util import seeds

ESTIMATES = not has_libtpu()
COPIES = 2 * ESTIMATES  # of a weight, which XLA:CPU makes as it updates it, in a hand-written loop too


class KeepsLast(TracingProcess):
    "Keeps its last trace, for a test to look at the programs."

    def trace(self, scale, estimates=ESTIMATES):
        self.last = super().trace(scale, estimates)
        return self.last

    def text(self, phase="training"):
        return self.last.programs[phase][-1].text


@pytest.fixture(scope="module")
def tracer():
    with KeepsLast() as shared:
        yield shared


def trace(tracer, learn, cbs=(), cores=8, sync_bn=False, replay=True, estimates=ESTIMATES):
    tracer.load(learn, tuple(cbs), Options(cores, sync_bn=sync_bn, replay=replay, spmd=False))
    tracer.bs = sources.batch_size(learn.dls.train)
    return tracer.trace(Fraction(1), estimates)


def compiled(tracer, tpu="v5e-8"):
    "What the TPU's compiler makes of the last trace, or without libtpu XLA:CPU."
    return measure(SimpleNamespace(trace=lambda *asked: tracer.last), target(tpu), tracer.bs)


def wide():
    return nn.Sequential(nn.Linear(32, 4096), nn.Linear(4096, 2))


def learner(model, shape=(32,), bs=8, valid=True, **kwargs):
    items = [(torch.randn(shape), i % 2) for i in range(2 * bs)]
    dls = DataLoaders.from_dsets(items, items if valid else [], bs=bs, num_workers=0)
    return Learner(dls, model, loss_func=CrossEntropyLossFlat(), **kwargs)


def mlp(*middle, width=16):
    return nn.Sequential(nn.Linear(32, width), *middle, nn.Linear(width, 2))


def all_reduces(text):
    return text.count('"stablehlo.all_reduce"')


def donated(text):
    return sorted(re.findall(r"tensor<([\dx]+)xf32> \{jax.buffer_donor", text))


def assert_healthy(tracer, tpu="v5e-8"):
    assert (tracer.last.fallbacks, tracer.last.reads) == ([], [])
    result = compiled(tracer, tpu)
    assert result.fits and 0 < result.memory < GiB and result.flops > 0 and result.compile_seconds > 0
    assert result.replayed == is_replayed(tracer)


def is_replayed(tracer):
    return tracer.last.programs["training"][-1].recorded


# The steps that the library ships


def vision():
    model = nn.Sequential(ConvLayer(3, 4, stride=2), AdaptiveConcatPool2d(), Flatten(), nn.Dropout(), nn.Linear(8, 2))
    return learner(model, (3, 8, 8), metrics=accuracy)


def test_a_replayed_vision_step_compiles(tracer):
    trace(tracer, vision())
    assert is_replayed(tracer) and "stablehlo.convolution" in tracer.text()
    assert all_reduces(tracer.text()) == 2  # the loss and the gradients
    assert all_reduces(tracer.text("validation")) == 0
    assert_healthy(tracer)


def test_a_traced_bf16_step_with_sync_bn_compiles(tracer):
    trace(tracer, vision().to_bf16(), sync_bn=True, replay=False)
    assert not is_replayed(tracer) and re.search(r"stablehlo\.convolution.*xbf16>", tracer.text())
    assert all_reduces(tracer.text()) == 2 + 4  # the mean and the variance, forward and backward
    assert_healthy(tracer)


def test_a_loss_of_the_global_batch_compiles(tracer):
    learn = learner(mlp())
    learn.loss_func = lambda p, y: (p[:, 0] - y).square().mean().sqrt()
    trace(tracer, learn)
    assert is_replayed(tracer) and all_reduces(tracer.text()) == 2 + 2  # the predictions, and the targets' words
    assert set(re.findall(r"stablehlo.return %\w+ : tensor<(\w+)>", tracer.text())) == {"f32", "i32"}
    assert "tensor<64x2xf32>" in tracer.text()
    assert_healthy(tracer)


def test_a_tabular_step_compiles(tracer):
    df = pd.DataFrame({"kind": list("abcd") * 16, "size": np.arange(64.0), "y": ["no", "yes"] * 32})
    dls = TabularDataLoaders.from_df(
        df, procs=[Categorify, Normalize], cat_names=["kind"], cont_names=["size"], y_names="y", bs=8
    )
    trace(tracer, tabular_learner(dls, layers=[8], metrics=RocAucBinary()))
    assert is_replayed(tracer)
    assert_healthy(tracer)


def texts(lengths):
    rows = [(TensorText(torch.randint(2, 20, (n,))), TensorCategory(i % 2)) for i, n in enumerate(lengths)]
    return Datasets(rows, [[ItemGetter(0)], [ItemGetter(1)]], splits=[range(len(rows)), range(4)])


def test_the_text_classifier_compiles_at_its_longest_padded_batch(tracer):
    pad = partial(pad_input_chunk, seq_len=2)
    dls = texts([2] * 99 + [5]).dataloaders(bs=4, dl_type=SortedDL, before_batch=pad, num_workers=0)
    config = {**awd_lstm_clas_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1}
    model = get_text_classifier(AWD_LSTM, 20, 2, seq_len=2, config=config, lin_ftrs=[8])
    trace(tracer, TextLearner(dls, model, loss_func=CrossEntropyLossFlat()))
    assert re.search(r"%arg\d+: tensor<4x8xi64>", tracer.text())  # three chunks of two, padded to four
    assert_healthy(tracer)


def test_a_language_model_compiles(tracer):
    dl = LMDataLoader(L(torch.randint(2, 20, (40,)) for _ in range(4)), bs=4, seq_len=3, num_workers=0)
    model = get_language_model(AWD_LSTM, 20, config={**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1})
    trace(tracer, LMLearner(DataLoaders(dl, dl.new()), model, loss_func=CrossEntropyLossFlat()))
    assert_healthy(tracer)


@pytest.mark.parametrize("tpu", ["v6e-8", "v4-8"])
def test_the_all_reduce_compiles_for_the_other_slices(tracer, tpu):
    trace(tracer, learner(mlp(), valid=False), cores=target(tpu).cores)
    assert f"dense<{1 / target(tpu).cores:e}>" in tracer.text()  # the gradients are averaged over its cores
    assert_healthy(tracer, tpu)


# What is counted


def test_memory_and_operations_match_a_count_by_hand(tracer):
    width, bs = 2048, 64
    trace(tracer, learner(mlp(nn.Linear(width, width), width=width), bs=bs), cores=1)
    weights = 4 * width**2
    assert all_reduces(tracer.text()) == 0
    assert tracer.last.programs["validation"][0].beside == pytest.approx(2 * weights, rel=0.05)
    result = compiled(tracer, "v6e-1")
    assert 3 * weights < result.memory < (4.5 + COPIES) * weights  # Adam's two averages, and the gradient
    assert result.flops == pytest.approx(3 * 2 * bs * width**2, rel=0.1)
    assert result.capacity == target("v6e-1").capacity


@pytest.mark.parametrize("replay", [True, False])
def test_only_the_trained_layers_are_updated(tracer, replay):
    learn = learner(wide(), splitter=lambda model: [params(model[0]), params(model[1:])])
    learn.freeze()
    trace(tracer, learn, replay=replay)
    assert donated(tracer.text()) == ["2"] * (1 if replay else 3) + ["2x4096"] * 3  # the small state is a bundle


def test_a_pytorch_optimizer_is_checked_with_its_state(tracer):
    found = trace(tracer, learner(wide(), opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)))
    assert donated(tracer.text()).count("4096x32") == 3 and found.programs["training"][0].recorded


@pytest.mark.parametrize("n_acc, graphs", [(64, 1), (128, 2), (6400, 2)])
def test_gradient_accumulation_gives_both_graphs(tracer, n_acc, graphs):
    *adding, updating = trace(tracer, learner(mlp()), [GradientAccumulation(n_acc)]).programs["training"]
    assert len(adding) == graphs - 1
    assert ["stablehlo.sqrt" in program.text for program in (*adding, updating)] == [False] * len(adding) + [True]
    state = 2 * sum(p.nbytes for p in mlp().parameters())
    assert all(program.beside >= state for program in adding)


def test_a_learner_with_no_validation_set(tracer):
    assert list(trace(tracer, learner(mlp(), valid=False)).programs) == ["training"]


# Too large, and steps that need values


class Attend(nn.Module):
    "Makes a square of `side` for each item, from next to no weights."

    def __init__(self, side):
        super().__init__()
        self.side = side

    def forward(self, x):
        rows = x[:, None].repeat(1, self.side, 1)
        return ((rows @ rows.transpose(1, 2)).softmax(1) @ rows).mean(1)


class Peek(nn.Module):
    def forward(self, x):
        scale = 2 if x.sum().item() > 0 else 3
        return x * scale + torch.unique(x.detach()).sum()


def peak_memory(tracer):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{tracer._process.pid}/status").read_text())[1])


def test_a_step_too_large_for_the_chip_and_for_this_machine_is_a_result(tracer):
    found = trace(tracer, learner(mlp(Attend(2048), Peek()), bs=8192, valid=False))  # 128 GiB a square
    assert found.reads and found.fallbacks and peak_memory(tracer) < 4 * GiB
    result = compiled(tracer)
    assert not result.fits and result.memory > result.capacity
    assert re.search("(no|probably not), at `bs=8192`", repr(result)) and result.reads and result.fallbacks


def test_reads_and_fallbacks_are_named_with_their_lines(tracer):
    class Show(Callback):
        def after_batch(self):
            math.log(self.loss.item())

    found = trace(tracer, learner(mlp(Peek()), valid=False, cbs=Show()))
    assert (len(found.fallbacks), len(found.reads)) == (1, 2) and not is_replayed(tracer)
    result = compiled(tracer)
    assert result.fits and not result.replayed
    (fallback,), (in_model, in_callback) = result.fallbacks, result.reads
    assert "unique" in fallback and "test_check.py" in fallback and "torch.unique(x.detach())" in fallback
    assert "x.sum().item()" in in_model and "self.loss.item()" in in_callback
    assert "item() &gt; 0" in result._repr_html_()


@given(st.integers(0, 3 * 10**6), st.integers(1, 10**5), st.integers(1, 5000), st.booleans())
def test_the_search_finds_the_largest_size_in_few_compiles(fixed, each, bs, flattens):
    capacity, tried = 2 * 10**6, []

    def memory_at(size):
        tried.append(size)
        needed = fixed + each * size
        return max(capacity, needed // 2) if flattens and needed > capacity else needed

    found = largest_fit(memory_at, capacity, bs, memory_at(bs))
    assert len(set(tried)) == len(tried) <= (24 if flattens else 10)
    assert found == max((size for size in (*SIZES, bs) if memory_at(size) <= capacity), default=0)


def test_another_batch_size_reaches_both_steps(tracer):
    queued = trace(tracer, learner(mlp())).queued
    assert tracer.trace(Fraction(5, 2)).queued == {phase: size * 5 // 2 for phase, size in queued.items()}
    assert all("tensor<20x32xf32>" in tracer.text(phase) for phase in ("training", "validation"))


# The call itself


@pytest.mark.full
def test_the_call_finds_a_batch_size_and_changes_nothing(tmp_path, monkeypatch):
    class SavesAtOnce(Callback):
        def before_fit(self):
            self.learn.save("early")
            self.learn.export()

    def state():
        shuffles = [sources.shuffle_state(dl) for dl in learn.dls.loaders]
        weights = pickle.dumps({name: t.tolist() for name, t in learn.model.state_dict().items()})
        return weights, shuffles, seeds.get_state(), [dict(vars(cb)) for cb in (*learn.cbs, extra)], dict(os.environ)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")  # as Kaggle and Colab set it
    cbs, extra = [CSVLogger(), SaveModelCallback(every_epoch=True)], SavesAtOnce()
    learn = learner(mlp(Attend(2**14)), bs=4, valid=False, cbs=cbs, path=tmp_path, opt_func=SGD)
    before, children = state(), psutil.Process().children()
    result = learn.xla_check("v5e-1", find_bs=True, cbs=extra)
    assert (result.tpu, result.bs, result.fits) == ("v5e-1", 4, True)
    assert 4 < result.largest_bs <= 15  # each item's square takes 1 GiB
    assert state() == before and learn.opt is None and all(p.grad is None for p in learn.model.parameters())
    assert not list(tmp_path.iterdir()) and psutil.Process().children() == children


@pytest.mark.full
def test_warm_workers_are_left_alone(tracer):
    learn = learner(mlp())
    try:
        worker = learn.xla_run(lambda learn: os.getpid())
        assert list(trace(tracer, learn).programs) == ["training", "validation"]
        assert learn.xla_run(lambda learn: os.getpid()) == worker
    finally:
        xla_release()


def test_a_cancelled_fit_is_not_called_a_fit(tracer):
    class Cancel(Callback):
        def before_train(self):
            raise CancelFitException

    with pytest.raises(RuntimeError, match="no training step"):
        tracer.load(learner(mlp(), cbs=Cancel()), (), Options(8))
        measure(tracer, target("v5e-8"), 8)


def test_an_error_in_the_step_is_raised_and_the_tracer_goes_on(tracer):
    def refuse(x):
        raise KeyError("no such layer")

    with pytest.raises(XLAWorkerError, match="(?s)Tracing the learner's steps failed with KeyError.*in refuse"):
        trace(tracer, learner(mlp(Lambda(refuse))))
    assert trace(tracer, learner(mlp())).programs["training"]


def test_a_tracer_that_is_killed_is_reported():
    with TracingProcess() as tracer, pytest.raises(XLAWorkerError, match="SIGKILL.*memory"):
        tracer._process.send_signal(signal.SIGKILL)
        trace(tracer, learner(mlp()))


def test_bad_arguments_are_refused_before_any_process_starts(monkeypatch):
    learn = learner(mlp())
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.fail("a process was started"))
    with pytest.raises(ValueError, match="v5e-1, v5e-8, v6e-1, v6e-8, v4-8"):
        learn.xla_check("v9")
    with pytest.raises(TypeError, match="`cbs` holds a str"):
        learn.xla_check(cbs="MixUp")
    learn.dls.train = DataLoader(list(learn.dls.train))
    with pytest.raises(TypeError, match="no batch size to multiply"):
        learn.xla_check(shard=True)


@pytest.mark.full
def test_the_check_does_not_import_torch_xla_here():
    program = "import sys, fastai_xla.check; sys.exit('torch_xla' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_result_shows_as_text_and_as_escaped_html():
    result = XLACheck("v5e-8", 64, False, 20 * GiB, 16 * GiB - 256 * MiB, None, 3, False, ["<script>"], [], 48)
    assert "at least 20.00 GiB of 15.75 GiB on each chip (127%)" in repr(result)
    assert re.search(r"Largest bs +48\n", repr(result)) and "Operations" not in repr(result)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
