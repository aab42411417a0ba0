"""A model or a callback that makes the loss other than a mean over items is refused a share, and no other is."""

import timm
import transformers as hf
from helpers import *

from fastai_xla.analysis.watcher import Watcher


def each(p, y):
    return F.cross_entropy(p, y, reduction="none")


def masked_mean(p, y):
    return (each(p, y) * (y < 4)).sum() / (y < 4).sum().clamp(min=1)


def contrastive(p, y):
    p = F.normalize(p, dim=1)
    return -((p @ p.T).log_softmax(1) * (y[:, None] == y[None])).mean()


MEANS = {
    "two terms": lambda p, y: 0.3 * F.cross_entropy(p, y) + p.abs().mean() / 2 + 1,
    "sum over the size": lambda p, y: p.square().sum() / 5 / len(p),
    "sum times a share": lambda p, y: -1 / p.numel() * p.square().sum(),
    "sum of means": lambda p, y: p.square().mean(0).sum(),
    "items last": lambda p, y: p.T.square().sum(0).sqrt().mean(),
    "items second": lambda p, y: torch.stack([p, p * 2]).mean(0).softmax(-1).square().mean(),
    "experts": lambda p, y: torch.stack([p.repeat(3, 1)] * len(p)).mean(0).square().mean(),
    "loop": lambda p, y: sum(p[i].square().sum() / p[i].abs().sum() for i in range(len(p))) / len(p),
    "rows": lambda p, y: torch.stack([row.norm() for row in p]).mean(),
    "masked to the longest": lambda p, y: (p * (torch.arange(10) <= y.max()) * (y[:, None] < 0) + p).mean(),
    "one entry of each item": lambda p, y: p[torch.arange(len(p)), y].mean(),
    "two entries of each item": lambda p, y: p[torch.arange(len(p)).repeat(2), torch.cat([y, 9 - y])].mean(),
    "loop with indices": lambda p, y: sum(p[i, (p[i] > 0).nonzero()].square().sum() for i in range(len(p))) / len(p),
    "products within an item": lambda p, y: (p[:, :, None] @ p[:, None]).mean(),
}
MIXED = {
    "rmse": lambda p, y: p.square().mean().sqrt(),
    "flooded": lambda p, y: (F.cross_entropy(p, y) - 2.8).abs() + 2.8,
    "masked mean": masked_mean,
    "masked by a number": lambda p, y: each(p, y).sum() / (len(p) + 0.5),
    "selected": lambda p, y: p[p > 0].mean(),
    "matched": lambda p, y: p[torch.where(p > 0.3)].sum() / int((p > 0.3).sum()),
    "items by index": lambda p, y: p[torch.where(y < 4)].mean(),
    "entries by index": lambda p, y: p.flatten().index_select(0, torch.where(p.flatten() > 0.3)[0]).mean(),
    "sum": lambda p, y: F.cross_entropy(p, y, reduction="sum"),
    "mean and sum": lambda p, y: F.cross_entropy(p, y) - 0.3 * torch.sum(1 + p - p.exp()),
    "balance": lambda p, y: (p.softmax(1).mean(0) * (p > 0).float().mean(0)).sum(),
    "mean over the size": lambda p, y: p.abs().mean() + 8 * p.square().mean() / len(p),
    "centred": lambda p, y: (p - p.mean(0, keepdim=True)).square().mean(),
    "spread": lambda p, y: p.std(0).mean(),
    "worst": lambda p, y: each(p, y).max(),
    "contrastive": contrastive,
    "distances": lambda p, y: (p[:, None] - p.flip(1)[None]).square().mean(),
}


def found_in(loss_of, batch, items):
    found = []
    with Watcher(batch, items, found.append):
        loss_of().backward()
    return [kind.where for kind in found]


@pytest.mark.parametrize("items", [3, 8])
@pytest.mark.parametrize("name", MEANS | MIXED)
def test_what_is_found_is_no_mean(name, items):
    func, generator = (MEANS | MIXED)[name], torch.Generator().manual_seed(1)
    x, y = torch.randn(4 * items, 10, generator=generator), torch.arange(4 * items) * 3 % 11 % 10
    shares, weight = list(zip(x.split(items), y.split(items), strict=True)), torch.ones(10, requires_grad=True)
    found = found_in(lambda: func(shares[0][0] * weight, shares[0][1]), shares[0], items)
    assert bool(found) == (name in MIXED) and all(f"at {__file__}:" in where for where in found)
    averaged = sum(float(func(*share)) for share in shares) / 4
    assert math.isclose(averaged, func(x, y), rel_tol=1e-5) == (name in MEANS)


SMALL = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
TEXT, IMAGE = dict(SMALL, vocab_size=50), dict(SMALL, image_size=8, patch_size=4)
EXPERTS = dict(TEXT, num_key_value_heads=2, num_local_experts=4)
MODELS = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), False),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS)), False),
    "balanced mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS, output_router_logits=True)), True),
    "clip": (lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=IMAGE)), True),
}


@pytest.mark.parametrize("items", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_that_a_transformer_computes(name, items):
    (make, mixes), tokens = MODELS[name], torch.randint(50, (items, 6))
    model, batch = make().train(), dict(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    batch |= dict(pixel_values=torch.randn(items, 3, 8, 8), return_loss=True) if name == "clip" else dict(labels=tokens)
    assert bool(found_in(lambda: model(**batch).loss, batch, items)) == mixes


@pytest.mark.parametrize("items", [1, 3, 4])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_balance_over_tokens_with_as_many_experts_as_items(layers, items):
    x, router = torch.randn(items, 5, 7), nn.Linear(7, 4)

    def balance():
        shares = torch.cat([router(x.view(-1, 7)).softmax(-1) for _ in range(layers)]).mean(0)
        return shares.square().sum()

    def of_each_item():
        return router(x.view(-1, 7)).view(items, 5, 4)[..., 0].t().sum(0).square().mean()

    assert found_in(balance, x, items) and not found_in(of_each_item, x, items)


@pytest.mark.parametrize("boxes, mixes", [([1, 3, 2, 1], True), ([2, 2, 2, 2], False)])
def test_a_detector_that_divides_by_the_number_of_boxes(boxes, mixes):
    model = hf.YolosForObjectDetection(hf.YolosConfig(**IMAGE | dict(image_size=[8, 8]), num_detection_tokens=5))
    batch = images, classes, padded = torch.randn(4, 3, 8, 8), torch.randint(2, (4, 3)), 0.3 + torch.rand(4, 3, 4) / 3

    def loss():
        labels = [dict(class_labels=classes[i, :n], boxes=padded[i, :n]) for i, n in enumerate(boxes)]
        return model(images, labels=labels).loss

    assert bool(found_in(loss, batch, 4)) == mixes


def test_batchnorm_and_dropped_paths_are_passed_over():
    model, x = timm.create_model("test_efficientnet", drop_path_rate=0.5), torch.randn(4, 3, 32, 32)
    assert not found_in(lambda: model(x).square().mean(), x, 4)


def adding(term, to="loss_grad"):
    class Adds(Callback):
        def after_loss(self):
            self.learn.loss_grad = getattr(self, to) + term(self.pred, self.y)

    return Adds


@on(1, 2, "2 processes")
@full
def test_a_callback_that_mixes_is_refused_on_several_cores(chosen):
    learn, before = learner(chosen, cbs=adding(contrastive)), learner(chosen)
    said = refusal(learn, chosen)
    if chosen == 1:
        assert not said and learn.xla_report().replayed >= 5
    else:
        assert said.startswith(f"`matmul` at {__file__}") and "Pass `spmd=True`" in said and "`spmd=False`" in said
        assert_same_weights(learn, before, atol=0)


def test_shares_that_are_accepted_give_no_warning(cores, recwarn):
    learn = learner(cores, cbs=adding(contrastive))
    learn.xla_fit(1, num_cores=cores, spmd=False)
    assert not recwarn.list and learn.xla_report().replayed >= 5


class OwnLoss(Module):
    def __init__(self, func):
        self.body, self.func = mlp(), func

    def forward(self, x, y):
        return {"loss": self.func(self.body(x), y)}


def with_own_loss(cores, func, loss_func=lambda out, y: out["loss"]):
    x, y = digits()
    learn = learner(cores, partial(OwnLoss, func), dict(data=(x, y, y)), loss_func, metrics=None, opt_func=SGD, lr=0.3)
    learn.dls.valid.bs, learn.dls.train.n_inp, learn.dls.valid.n_inp = 70, 2, 2
    return learn


def test_a_model_that_computes_its_loss(chosen):
    assert f"at {__file__}" in refusal(with_own_loss(chosen, MIXED["masked mean"]), chosen)


def test_a_step_that_begins_to_mix_late_is_not_applied(chosen):
    class Floods(Callback):
        def after_loss(self):
            if self.train_iter == 11:
                self.learn.loss_grad = (self.loss - 2).abs() + 2

    class Stops(Callback):
        def before_batch(self):
            if self.train_iter == 11:
                raise CancelFitException

    learn = learner(chosen, cbs=Floods)
    assert refusal(learn, chosen, epochs=2).startswith(f"`abs` at {__file__}")
    (plain := learner(1, cbs=Stops)).fit(2)
    assert_same_weights(learn, plain)


def test_a_learner_with_its_own_step(chosen):
    learn = learner(chosen, loss_func=MIXED["rmse"])
    learn.__class__ = type("Own", (Learner,), {"_backward": lambda learn: learn.loss_grad.backward()})
    assert refusal(learn, chosen).startswith(f"`sqrt` at {__file__}")


def skip_spikes(cb):
    if cb.loss > 2.3:
        raise CancelBatchException


def clip_in_a_hook(cb):
    cb.model[0].bias.register_hook(lambda grad: grad.clamp(max=0.01))


def own_gradient(cb):
    torch.autograd.grad(cb.loss_grad, cb.model[0].bias, retain_graph=True)


@pytest.mark.parametrize(
    "event, handler, said",
    [
        ("after_loss", skip_spikes, "reads a figure of the batch"),
        ("before_fit", clip_in_a_hook, "A hook on a weight's gradient"),
        ("before_backward", own_gradient, "`autograd.grad` at"),
    ],
)
def test_python_that_looks_at_a_share(chosen, event, handler, said):
    assert said in refusal(learner(chosen, cbs=type("Looks", (Callback,), {event: handler})), chosen)


@pytest.mark.parametrize(
    "options",
    [
        dict(cbs=[adding(MEANS["sum over the size"], to="loss"), GradientAccumulation(2 * BS)]),
        dict(cbs=adding(MEANS["sum of means"]), loss_func=nn.CrossEntropyLoss(reduction="sum")),
        dict(cbs=adding(MEANS["items last"]), loss_func=masked_mean),
        dict(loss_func=MIXED["mean over the size"]),
    ],
)
def test_what_trains_as_in_plain_fastai_is_not_refused(chosen, options):
    plain, learn = (learner(cores, opt_func=SGD, **deepcopy(options)) for cores in (1, chosen))
    plain.dls.valid.bs = learn.dls.valid.bs = 70
    set_seed(0), plain.fit(1), set_seed(0)
    assert not refusal(learn, chosen)
    assert_same_training(learn, plain)


def test_fastais_own_parts_are_not_refused_beside_a_callback_of_the_users(chosen):
    from fastai.text.all import AWD_LSTM, awd_lstm_clas_config, get_text_classifier, rnn_cbs

    assert not refusal(learner(chosen, cbs=[MixUp(), adding(MEANS["two terms"])]), chosen)
    config, tokens = awd_lstm_clas_config | dict(emb_sz=4, n_hid=4, n_layers=1), torch.randint(2, 9, (96, 3))
    model = partial(get_text_classifier, AWD_LSTM, 9, 2, 3, config)
    dls = dict(data=(tokens, tokens[:, 0] % 2), train=64)
    assert not refusal(learner(chosen, model, dls, cbs=[*rnn_cbs(2, 1), adding(MEANS["two terms"])]), chosen)
