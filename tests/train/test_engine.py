"""With default options any learner trains as in plain fastai, and fastai's own keep a process for each core."""

import torchvision
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    TextDataLoaders,
    Tokenizer,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)
from helpers import *
from torch.utils.data import BatchSampler, SequentialSampler
from torch.utils.data import DataLoader as TorchLoader

from fastai_xla import calls
from fastai_xla.learner import _call_method
from fastai_xla.options import Options
from fastai_xla.tpu.hardware import CPU, Hardware
from fastai_xla.train.engine import choose

pytestmark = pytest.mark.filterwarnings("ignore:Every step waits")


def engine_of(learn, cbs=(), fn=_call_method, hw=CPU, cores=8):
    return choose(learn, fn, {"cbs": cbs}, Options(), hw, cores)


def table():
    return pd.DataFrame(dict(user=list("xy") * 20, item=list("pqrs") * 10, score=np.arange(40.0), text="a b c d e"))


def images(segments=False):
    for i in range(12):
        Image.new("RGB", (20, 20)).save(f"{i % 2}_{i}.png")
    options = dict(bs=2, item_tfms=Resize(32), batch_tfms=[*aug_transforms(), RandomErasing()])
    if segments:
        return SegmentationDataLoaders.from_label_func(".", get_image_files("."), noop, codes=list("ab"), **options)
    return ImageDataLoaders.from_name_func(".", get_image_files("."), lambda name: name[0], **options)


def texts(make, config, **options):
    tokenizer = Tokenizer.from_df("text", tok=BaseTokenizer(), n_workers=0)
    dls = TextDataLoaders.from_df(table(), text_col="text", bs=2, seq_len=4, tok_tfm=tokenizer, **options)
    return make(dls, AWD_LSTM, pretrained=False, config=config | dict(emb_sz=8, n_hid=8))


STOCK = {
    "readme": learner,
    "resnet": lambda: vision_learner(images(), torchvision.models.resnet18, pretrained=False, metrics=error_rate),
    "timm": lambda: vision_learner(images(), "test_convnext", pretrained=False).to_bf16(),
    "unet": lambda: unet_learner(images(segments=True), resnet18, pretrained=False, metrics=Dice()),
    "tabular": lambda: tabular_learner(TabularDataLoaders.from_df(table(), ".", Categorify, "user", [], "item", bs=4)),
    "collab": lambda: collab_learner(CollabDataLoaders.from_df(table(), bs=4), y_range=(0, 40)),
    "language model": lambda: texts(language_model_learner, awd_lstm_lm_config, is_lm=True),
    "classifier": lambda: texts(text_classifier_learner, awd_lstm_clas_config, label_col="user"),
}


@pytest.mark.parametrize("name", STOCK)
def test_fastais_own_learners_keep_a_process_for_each_core(name):
    cbs = [GradientClip(), GradientAccumulation(), SaveModelCallback(), EarlyStoppingCallback, CSVLogger()]
    cbs += [XLAResume("run"), *[MixUp()] * (name == "resnet")]
    assert not (chosen := engine_of(STOCK[name](), cbs)).spmd, chosen


@on(2, "2 processes")
def test_batchnorm_is_exact_and_replayed_on_a_process_for_each_core(chosen):
    learn = both(chosen, "fit", 2, make=partial(learner, model=lambda: mlp(nn.BatchNorm1d(16)), opt_func=SGD))
    report = learn.xla_report()
    assert report.engine.startswith("A process for each core") and report.replayed >= 14 and not report.traced_because
    assert calls.warm.pool.world == chosen


def changed(**attributes):
    learn = learner()
    for name, value in attributes.items():
        setattr(learn, name, value)
    return learn


def with_hook():
    learn = learner()
    learn.model[1].register_forward_hook(print)
    return learn


def collecting(seen):
    return lambda p, y: seen.append(p) or 0.0


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(*digits(), strict=True)


DOUBTS = {
    "`Centred` has code": lambda: learner(model=lambda: mlp(Centred())),
    "`Softmax` may work along": lambda: learner(model=lambda: mlp(nn.Softmax(0))),
    "`Lambda` calls": lambda: learner(model=lambda: mlp(Lambda(lambda x: x - x.mean()))),
    "`MultiheadAttention` may work": lambda: learner(model=lambda: mlp(nn.TransformerEncoderLayer(16, 2))),
    "`GRU` may work": lambda: learner(model=lambda: mlp(nn.modules.rnn.GRU(16, 16, batch_first=True))),
    "`Embedding` depends": lambda: learner(model=lambda: mlp(nn.Embedding(4, 16, scale_grad_by_freq=True))),
    "the layer `1` has a hook": with_hook,
    "the loss `<lambda>`": lambda: learner(loss_func=lambda p, y: F.cross_entropy(p, y)),
    "the callback `Callback`": lambda: learner(cbs=Callback(after_loss=print)),
    "`ActivationStats` hooks": lambda: learner(cbs=ActivationStats()),
    "`MixUp` needs partners": lambda: learner(cbs=MixUp(), dls=dict(shuffle=False)),
    "the metric `<lambda>` may collect": lambda: learner(metrics=collecting([])),
    "its own `_backward`": lambda: changed(_backward=lambda: None),
    "the optimizer `<lambda>`": lambda: learner(opt_func=lambda params, lr: SGD(params, lr)),
    "the loader calls `<lambda>`": lambda: learner(dls=dict(dl_type=TfmdDL, after_batch=lambda x: x)),
    "a stream": lambda: changed(dls=DataLoaders(TorchLoader(Streamed(), 4), [])),
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_a_doubt_means_spmd_and_is_named(reason):
    assert (chosen := engine_of(DOUBTS[reason]())).spmd and reason in chosen.reason


def test_a_patched_layer_is_a_doubt(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", functools.wraps(nn.Tanh.forward)(lambda self, x: x - x.mean()))
    assert engine_of(learner()).spmd


def test_where_spmd_cannot_serve():
    make, pod = partial(learner, model=lambda: mlp(Centred())), Hardware("TPU", "TPU v5e-16", local_cores=4, hosts=4)
    sampled = make()
    sampler = type("Own", (BatchSampler,), {})(SequentialSampler(range(200)), 4, True)
    sampled.dls.loaders[0] = TorchLoader(sampled.dls.train.dataset, batch_sampler=sampler)
    for reason, chosen in {
        "pod slice": engine_of(make(), hw=pod, cores=16),
        "`xla_run`": engine_of(make(), fn=print),
        "`rank` uses its own rank": engine_of(make(), Callback(after_batch=lambda cb: rank())),
        "no batch size": engine_of(sampled),
    }.items():
        assert not chosen.spmd and chosen.options.spmd is None and reason in chosen.reason


def test_bad_values_of_the_option():
    with pytest.raises(TypeError, match="`spmd` is 'auto'"):
        learner().xla_fit(1, spmd="auto")
    with pytest.raises(ValueError, match="Leave out `spmd`"):
        learner().xla_fit(1, spmd=False, shard=True)


@on("2 spmd")
def test_a_learner_keeps_its_workers_and_a_callback_runs_once(chosen):
    learn = learner(chosen)
    learn.xla_fit(1, cbs=Callback(after_epoch=lambda cb: print(os.getpid(), file=open("log", "a"))), num_cores=chosen)  # noqa: SIM115
    workers = calls.warm.pool
    learn.xla_validate(num_cores=chosen)
    assert calls.warm.pool is workers and "an earlier call" in learn.xla_report().engine
    assert len(Path("log").read_text().split()) == 1


@on("2 spmd")
def test_code_for_exactly_bs_items_is_told_what_to_do(chosen):
    learn = learner(chosen, lambda: mlp(Lambda(lambda x: x.view(BS // 2, 16))))
    with pytest.raises(XLAWorkerError, match="`bs` items for each core.*`spmd=False`"):
        learn.xla_fit(1, num_cores=chosen)


@on("2 spmd")
def test_no_core_draws_the_dropout_of_the_whole_batch(chosen):
    class Program(Callback):
        run_valid = False

        def after_pred(self):
            import torch_xla

            self.text = torch_xla._XLAC._get_xla_tensors_text([self.pred])

    def model():
        return nn.Sequential(nn.Linear(64, 1024), nn.Dropout(), nn.Linear(1024, 10))

    (learn := learner(chosen, model, cbs=Program)).xla_fit(1, num_cores=chosen, replay=False)
    drawn = re.findall(r"= \w+\[([\d,]+)\]\S* aten::(?:uniform|random|bernoulli)", learn.program.text)
    assert sorted(drawn) == ["1024", f"{BS},1"]


class Recomputed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False)


@on(1, "2 spmd")
def test_a_replayed_step_draws_what_a_traced_one_does(chosen):
    def model():
        block = nn.Sequential(nn.Dropout(), nn.Linear(16, 16))
        return mlp(nn.Dropout(), Recomputed(block), Recomputed(deepcopy(block)))

    replayed, traced = (learner(chosen, model) for _ in range(2))
    for learn in replayed, traced:
        set_seed(1)
        learn.xla_fit(1, num_cores=chosen, spmd=True, replay=learn is replayed)
    assert replayed.xla_report().replayed >= 6
    assert_same_training(replayed, traced, atol=1e-6)


# Parts that treat each item by itself, and parts that do not, in random company.


class Centred(Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


class Attends(Module):
    def forward(self, x):
        return x + (x @ x.T).softmax(1) @ x / len(x) if self.training else x


class Codebook(Module):
    def __init__(self):
        self.register_buffer("top", torch.zeros(16))

    def forward(self, x):
        if self.training:
            self.top.lerp_(x.detach().amax(0), 0.5)
        return x - self.top.clone()


class Collects(Callback):
    def before_fit(self):
        self.learn.seen = []

    def after_batch(self):
        self.learn.seen += self.y.tolist()


class SkipsSpikes(Callback):
    run_valid = False

    def after_loss(self):
        if (self.y < 5).sum() > BS // 2 + 1:
            raise CancelBatchException


class FloodsLate(Callback):
    run_valid = False

    def after_loss(self):
        if self.train_iter == 7:
            self.learn.loss_grad = (self.loss_grad - 2.2).abs()


class PenalisesGradient(Callback):
    def before_backward(self):
        (grad,) = torch.autograd.grad(self.loss_grad, self.model[-1].bias, create_graph=True)
        self.learn.loss_grad = self.loss_grad + grad.square().sum()


def clip_gradient(model):
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.002, 0.002))


def scale_by_spread(model):
    model[0].register_forward_hook(lambda layer, x, out: out / out.std() if layer.training else out)


def hardest(p, y):
    return F.cross_entropy(p, y, reduction="none").topk(3).values.mean()


WEIGHT = torch.arange(1.0, 11)
BY_ITEM = dict(
    layer=[nn.Identity, nn.ELU, partial(nn.LayerNorm, 16), partial(nn.BatchNorm1d, 16), partial(nn.Softmax, 1)],
    loss=[CrossEntropyLossFlat, partial(nn.CrossEntropyLoss, WEIGHT), FocalLossFlat, LabelSmoothingCrossEntropy],
    hook=[noop, lambda model: nn.utils.parametrizations.weight_norm(model[0])],
    cb=[Callback, partial(GradientClip, 0.1), partial(GradientAccumulation, 2 * BS), TerminateOnNaNCallback],
)
ACROSS_ITEMS = dict(
    layer=[Centred, Attends, Codebook],
    loss=[lambda: hardest, lambda: lambda p, y: F.cross_entropy(p, y).sqrt() + p.square().mean() / len(p)],
    hook=[clip_gradient, scale_by_spread],
    cb=[Collects, SkipsSpikes, FloodsLate, PenalisesGradient],
)


def check_composed(cores, seed, mixing):
    "A learner with `mixing` parts that look across items. Returns the name of its engine."
    draws = random.Random(seed)
    across = draws.sample(list(BY_ITEM), mixing)
    part = AttrDict({kind: draws.choice((ACROSS_ITEMS if kind in across else BY_ITEM)[kind]) for kind in BY_ITEM})
    made = []

    def make(cores):
        learn = learner(cores, lambda: mlp(part.layer()), loss_func=part.loss(), cbs=part.cb(), opt_func=SGD, lr=0.2)
        learn.dls.valid.bs = 70
        part.hook(learn.model)
        made.append(learn)
        return learn

    engine = both(cores, "fit", 2, make=make).xla_report().engine
    assert vars(made[0]).get("seen") == vars(made[1]).get("seen")
    return engine


@on(2, full=["2 processes"])
@pytest.mark.parametrize("seed", [*range(4), *in_full(*range(4, 20))])
def test_learners_of_parts_that_keep_items_apart(chosen, seed):
    assert check_composed(chosen, seed, mixing=0).startswith("A process for each core")


@on("2 spmd", full=["8 spmd"])
@pytest.mark.parametrize("seed", [*range(12), *in_full(*range(12, 40))])
def test_learners_with_parts_that_mix_items(chosen, seed):
    assert check_composed(chosen, seed, mixing=1 + seed % 3).startswith("One SPMD program")


# What a process for each core must get right too.


class Heads(Module):
    "Each core takes one of two layers of one shape."

    def __init__(self):
        self.body, self.heads = nn.Linear(64, 10), nn.ModuleList(nn.Linear(10, 10) for _ in range(2))

    def forward(self, x, task):
        return torch.stack([self.heads[i](row) for i, row in zip(task.tolist(), self.body(x), strict=True)])


@on(2, "2 processes")
def test_cores_that_take_different_layers_of_one_shape(cores):
    def make(cores):
        x, y = digits()
        dls = dict(data=(x, torch.arange(len(x)) // 16 % 2, y), shuffle=False, train=3 * BS, valid=4)
        return learner(cores, Heads, dls, opt_func=SGD, lr=0.3)

    both(cores, "fit", 1, make=make)


class LayerDrop(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x if self.training and torch.rand([]) < 0.5 else x + layer(x).tanh()
        return x


def test_layers_that_are_dropped_at_random(cores):
    learn = learner(cores, lambda: mlp(LayerDrop(*(nn.Linear(16, 16) for _ in range(3)))))
    before = learn.validate()[0]
    learn.xla_fit(2, num_cores=cores)
    assert learn.validate()[0] < before - 0.2


@on(2, "2 processes", "2 spmd")
def test_weights_in_bfloat16(cores):
    def make(cores):
        x, y = digits()
        loss = lambda p, y: F.cross_entropy(p.float(), y)  # noqa: E731
        return learner(cores, lambda: mlp().bfloat16(), dict(data=(x.bfloat16(), y)), loss, None, opt_func=SGD, lr=0.5)

    both(cores, "fit", 1, make=make, atol=2**-7)  # two of bfloat16's steps, at weights under 1


@on(2, "2 spmd")
def test_a_callback_that_resets_a_layer(cores):
    class Resets(Callback):
        def before_fit(self):
            self.drawn = []

        def before_epoch(self):
            self.model[0].reset_parameters()
            self.drawn.append(self.model[0].weight.detach().cpu())

    learn = learner(cores, cbs=Resets)
    learn.xla_fit(2, num_cores=cores)
    first, second = learn.resets.drawn
    assert not torch.allclose(first, second) and 0.06 < first.std() < 0.085 and first.abs().max() <= 1 / 8


def test_a_callback_of_training_events_leaves_validation_split(cores):
    learn = learner(cores, cbs=Callback(after_step=print, after_backward=print))
    learn.xla_fit(1, num_cores=cores)
    assert not learn.xla_report().notes


def test_a_hook_sees_every_batch_of_predictions_inside_xla_run(chosen):
    learn, seen = learner(chosen), []
    learn.model[0].register_forward_hook(lambda layer, x, out: seen.append(x[0].cpu()))
    learn.xla_run(Learner.get_preds, num_cores=chosen)
    assert_close(torch.cat(seen), digits()[0][200:270])
