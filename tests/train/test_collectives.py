"""Kaggle's path: a process for each core, replay, and weights updated in place. All execute the same collectives."""

import signal

import process_layout
from helpers import *

from fastai_xla.workers import pool

PROCESSES = on("2 processes", full=["8 processes"])
EVERY_LAYOUT = on(2, "2 processes", full=[8])
LONG = dict(train=8 * BS, valid=70)
pytestmark = pytest.mark.filterwarnings("ignore:Every step waits", "ignore:XLA cannot run")


def fit_and_count(learn, cores, **options):
    "Fit for an epoch. Returns the sizes of the collectives that were executed, which must be the same on all cores."

    processes = pool.LAUNCHER == process_layout.LAUNCHER

    def fit(learn):
        before = len(process_layout.executed()) if processes else None
        learn.fit(1)
        Path(f"executed-{rank()}").write_text(json.dumps(before is not None and process_layout.executed()[before:]))

    learn.xla_run(fit, num_cores=cores, **options)
    first, *others = (json.loads(Path(f"executed-{core}").read_text()) for core in range(cores))
    assert all(theirs == first for theirs in others)
    return first


def check(cores, make, **options):
    "Compare with plain fastai, and in processes require one all-reduce of the gradients a step."
    plain = make(1)
    plain.fit(1)
    learn = make(cores)
    executed = fit_and_count(learn, cores, **options)
    assert_same_training(learn, plain)
    assert executed is False or executed.count(sum(p.numel() for p in learn.model.parameters())) == 8
    return learn.xla_report(), executed


def on_core(core):
    return "torch_xla" in sys.modules and rank() == core


@PROCESSES
def test_replay_with_checkpoints_accumulation_validation_and_an_interrupt(cores):
    def make(cores):
        cbs = [GradientAccumulation(2 * BS), SaveModelCallback(every_epoch=True, with_opt=True)]
        return learner(cores, dls=LONG | dict(shuffle=False), cbs=cbs, path=f"on-{cores}")

    def interrupt(cb, notebook=os.getpid()):  # noqa: B008
        if cb.epoch == 2 and cb.iter == 5 and rank() == 1:
            os.kill(notebook, signal.SIGINT)
            time.sleep(60)

    plain, learn = make(1), make(cores)
    plain.fit(2)
    with pytest.raises(KeyboardInterrupt):
        learn.xla_fit(3, cbs=Callback(after_batch=interrupt), num_cores=cores)
    assert_same_training(learn, plain)
    saved = [torch.load(f"on-{n}/models/model_1.pth", weights_only=False) for n in (cores, 1)]
    assert_close(*saved, **WEIGHTS)
    plain.fit(3)
    learn.xla_fit(3, num_cores=cores)
    assert_same_training(learn, plain)
    report = learn.xla_report()
    assert report.replayed >= report.steps - 5 and not report.traced_because


@PROCESSES
@pytest.mark.parametrize("valid", [70, 1])
def test_uneven_validation(cores, valid):
    report, executed = check(cores, partial(learner, dls=LONG | dict(valid=valid)))
    assert report.replayed >= 7 and executed.count(1) == 8  # the loss


@EVERY_LAYOUT
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_fallback_on_one_core_alone(cores, where):
    def layer(x):
        if not on_core(1):
            return x
        if where == "forward":
            return x + 0 * torch.special.bessel_j0(x.detach())
        return x + 0 * (x.abs() + 1).lgamma()

    report, _ = check(cores, lambda cores: learner(cores, lambda: mlp(Lambda(layer)), LONG))
    assert report.fallbacks


@EVERY_LAYOUT
def test_a_fallback_with_sync_bn(cores):
    def model():
        resize = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.Flatten())
        return mlp(nn.BatchNorm1d(16), Lambda(lambda x: x + (x.abs() + 1).lgamma()), resize, nn.BatchNorm1d(16))

    check(cores, partial(learner, model=model, dls=LONG, opt_func=SGD), sync_bn=True)


@EVERY_LAYOUT
@pytest.mark.parametrize("where", ["model", "after_loss", "after_backward", "after_batch"])
def test_reads_on_one_core_alone(cores, where):
    def layer(x):
        return x if not on_core(1) or x.sum().item() < math.inf else None

    def read(cb):
        return on_core(0) and cb.training and cb.loss.item() + cb.model[0].weight.sum().item()

    def make(cores):
        if where == "model":
            return learner(cores, lambda: mlp(Lambda(layer)), LONG)
        return learner(cores, dls=LONG, cbs=Callback(**{where: read}))

    assert check(cores, make)[0].reads


@EVERY_LAYOUT
def test_the_users_own_collective_and_a_master_that_reads_the_loss(cores):
    def loss(pred, target):
        count = pred.new_tensor(float(len(pred)))
        if pred.is_xla and pred.requires_grad:
            import torch_xla.core.xla_model as xm

            count = xm.all_reduce(xm.REDUCE_SUM, count)
        return F.cross_entropy(pred, target) * (count / BS if pred.requires_grad else 1)

    reader = Callback(after_loss=lambda cb: cb.loss.item())
    reader.run_valid = False
    report, executed = check(cores, partial(learner, dls=LONG, loss_func=loss), master_cbs=reader)
    assert executed is False or executed.count(1) == 2 * 8
    assert f"`xm.all_reduce` is called at {__file__}" in report.traced_because[0]


@EVERY_LAYOUT
def test_an_optimizer_that_reads_each_gradient_runs_the_step_once(cores):
    def normalized_step(p, lr, **kwargs):
        p.data.add_(p.grad, alpha=-lr / (1 + p.grad.norm().item()))

    check(cores, partial(learner, dls=LONG, opt_func=partial(Optimizer, cbs=normalized_step)))


@EVERY_LAYOUT
def test_one_core_leaves_its_tape_while_the_others_replay(cores):
    class Detour(Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.neg().neg() if self.calls == 5 and on_core(1) else x

    make = partial(learner, model=lambda: mlp(Detour(), nn.BatchNorm1d(16)), dls=LONG, opt_func=SGD)
    report, _ = check(cores, make, sync_bn=True)
    assert report.replayed >= 6


@on(2, full=[8, "2 processes"])
@pytest.mark.parametrize("reads", [False, True])
def test_a_global_cache_that_holds_the_tensors_of_one_thread(cores, reads, monkeypatch):
    "As transformers keeps DETR's positions. A module's globals belong to the process."
    monkeypatch.syspath_prepend(Path.cwd())
    script("import functools\nscale = functools.lru_cache(1)(lambda x: x.abs().mean(1, True) + 1)", "cached.py")

    class Scaled(Module):
        def forward(self, x):
            from cached import scale

            return x[x[:, 0] < math.inf] / scale(x) if reads else x / scale(x)

    check(cores, partial(learner, model=lambda: mlp(Scaled()), dls=LONG))
