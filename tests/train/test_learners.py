"""Learners as people write them train as in plain fastai, and are replayed."""

import timm
import transformers as hf
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.text.all import AWD_LSTM, LMDataLoader, awd_lstm_lm_config, get_language_model, rnn_cbs
from helpers import *

STEPS, WORDS = 24, 30
SIZES = dict(vocab_size=WORDS, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
ENCODER = SIZES | dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
DEBERTA = dict(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"], pooler_hidden_size=8)


def pretrained(auto, config):
    "A small model, loaded as users load theirs."
    auto.from_config(config).save_pretrained("pretrained")
    return auto.from_pretrained("pretrained")


def text(ignore_padding=False):
    ids, mask = torch.randint(2, WORDS, (9,)), (torch.arange(9) < torch.randint(3, 9, ())).long()
    return {"input_ids": ids, "attention_mask": mask}, ids.where(mask > 0, -100) if ignore_padding else ids[0] % 2


class Unpacking(Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, inputs):
        return self.inner(**inputs)


class TakeLogits(Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


class ModelsLoss(Callback):
    def before_batch(self):
        self.learn.xb = (self.x | {"labels": self.y},)

    def after_pred(self):
        self.own, self.learn.pred = self.pred.loss, self.pred.logits

    def after_loss(self):
        self.learn.loss_grad, self.learn.loss = self.own, self.own.clone()


class Teacher(Callback):
    "A moving average of the model, whose answers the loss is drawn to."

    def before_fit(self):
        self.twin = deepcopy(self.model).requires_grad_(False)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred, self.twin(self.x))

    def after_step(self):
        for old, new in zip(self.twin.state_dict().values(), self.model.state_dict().values(), strict=True):
            old.mul_(0.9).add_(new, alpha=0.1)


class LastTwoLayers(Module):
    def __init__(self):
        self.body, self.head = pretrained(hf.AutoModel, hf.BertConfig(**ENCODER)), nn.Linear(16, 2)

    def forward(self, inputs):
        return self.head(torch.cat(self.body(**inputs, output_hidden_states=True).hidden_states[-2:], -1)[:, 0])


def row():
    return torch.randn(64), torch.randint(10, ())


def image():
    return TensorImage(torch.randn(3, 8, 8)), TensorMask(torch.randint(2, (8, 8)))


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(pretrained(hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES)), LoraConfig(r=2))


def experts():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=4, initializer_range=0.3)
    return Unpacking(pretrained(hf.AutoModelForCausalLM, config))


def unet():
    encoder = nn.Sequential(*(ConvLayer(n, 4, stride=2, norm_type=None, act_cls=nn.Tanh) for n in (3, 4)))
    return DynamicUnet(encoder, 2, (8, 8), act_cls=nn.Tanh, init=noop)


def vit():
    sizes = dict(img_size=8, patch_size=4, embed_dim=8, depth=1, num_heads=2)
    return timm.create_model("vit_tiny_patch16_224", num_classes=2, **sizes)


def classifier(config):
    return lambda: Unpacking(pretrained(hf.AutoModelForSequenceClassification, config))


def wrapped(opt):
    return dict(opt_func=partial(OptimWrapper, opt=opt, eps=1e-3))


KINDS = {  # an item, the model, and the learner's other arguments
    "bert": (text, classifier(hf.BertConfig(**ENCODER)), dict(cbs=TakeLogits)),
    "lora with its own loss": (partial(text, True), lambda: Unpacking(lora()), dict(cbs=ModelsLoss)),
    "teacher": (row, mlp, dict(cbs=Teacher)),
    "adamw": (row, mlp, wrapped(torch.optim.AdamW)),
    "experts": (partial(text, True), experts, dict(cbs=ModelsLoss)),
    "unet": (image, unet, dict(loss_func=CrossEntropyLossFlat(axis=1))),
    "roberta with its own loss": (text, classifier(hf.RobertaConfig(**ENCODER)), dict(cbs=ModelsLoss)),
    "vit": (lambda: (image()[0], torch.randint(2, ())), vit, {}),
    "rmsprop": (row, mlp, wrapped(torch.optim.RMSprop)),
    "nadam": (row, mlp, wrapped(torch.optim.NAdam)),
    "activations": (row, mlp, dict(cbs=partial(HookCallback, hook=lambda *args: args[-1].mean(), cpu=False))),
    "tensorboard": (row, mlp, dict(cbs=partial(TensorBoardCallback, "board", trace_model=False, log_preds=False))),
}


def assert_mostly_replayed(learn):
    report = learn.xla_report()
    assert report.replayed >= 0.8 * report.steps and not report.traced_because and not report.fallbacks, report


def learner_of(item, model, arguments, cores):
    set_seed(0)
    items = [item() for _ in range(8 * STEPS)]
    dls = DataLoaders(TfmdDL(items, bs=8 // cores, num_workers=0), TfmdDL(items[:4], bs=4, num_workers=0))
    given = dict(loss_func=CrossEntropyLossFlat(), opt_func=partial(Adam, eps=1e-3)) | arguments
    return Learner(dls, model(), **given | dict(cbs=given["cbs"]() if "cbs" in given else None))


@on(2, full=[1, "2 processes"])
@pytest.mark.parametrize("kind", [*list(KINDS)[:6], *in_full(*list(KINDS)[6:])])
def test_a_learner(cores, kind):
    learn = both(cores, "fit_one_cycle", 1, 3e-3, make=partial(learner_of, *KINDS[kind]), options=dict(sync_bn=True))
    assert_mostly_replayed(learn)
    assert not learn.xla_report().reads


@on("2 spmd")
def test_a_copy_of_the_model_is_replayed_under_spmd(cores):
    "Its weights are views, and the wide one is in no bundle."
    assert_mostly_replayed(both(cores, "fit", 2, make=partial(learner, model=wide, cbs=Teacher)))


@on(2, full=[1, "2 processes"])
def test_deberta_with_its_own_loss(cores):
    "In Colab's transformers, some of its functions are TorchScript."
    make = partial(learner_of, text, classifier(hf.DebertaV2Config(**ENCODER, **DEBERTA)), dict(cbs=ModelsLoss))
    assert_mostly_replayed(learn := both(cores, "fit_one_cycle", 1, 3e-3, make=make))
    assert not learn.xla_report().reads


def test_hidden_states_on_the_workers_and_afterwards(cores):
    learn = both(cores, "fit", 1, make=partial(learner_of, text, LastTwoLayers, {}))
    assert_mostly_replayed(learn)
    assert_close(learn.xla_get_preds(num_cores=cores), learn.get_preds())  # both with the hooks that a worker made


@on(1)
def test_the_loss_for_the_experts_balance_is_not_left_out(cores):
    def model():
        made = experts()
        made.inner.config.output_router_logits, made.inner.router_aux_loss_coef = True, 1.0
        return made

    both(cores, "fit", 1, make=partial(learner_of, partial(text, True), model, dict(cbs=ModelsLoss)))


class FixedRows(Module):
    "A language model that keeps its state for a number of rows that it was given."

    def __init__(self, rows):
        self.embedding, self.out = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS)
        self.rnn = nn.modules.rnn.GRU(4, 4, batch_first=True)  # importing transformers can replace `nn.GRU`
        self.state = torch.zeros(1, rows, 4)

    def forward(self, x):
        out, state = self.rnn(self.embedding(x), self.state)
        self.state = state.detach()
        return self.out(out)

    def reset(self):
        self.state.zero_()


def language_learner(rows, model, **kwargs):
    set_seed(0)
    texts = L(torch.randint(2, WORDS, (length,)) for length in [60] * 7 + [58])  # no short last batch
    dls = DataLoaders(*(LMDataLoader(texts, bs=rows, seq_len=3, num_workers=0) for _ in range(2)))
    return Learner(dls, model(), CrossEntropyLossFlat(), **kwargs)


@pytest.mark.parametrize("rows", [3, 1])
def test_a_language_models_validation_is_split_by_rows(cores, rows):
    def model():
        return get_language_model(AWD_LSTM, WORDS, awd_lstm_lm_config | dict(emb_sz=4, n_hid=4, n_layers=1))

    def rows_here(learn):
        seen = set()
        with Hook(learn.model[0], lambda module, inputs, out: seen.add(len(out))):
            return learn.validate(), seen

    metrics = [accuracy, Perplexity(), lambda pred, target: pred.max()]
    learn = language_learner(rows, model, cbs=rnn_cbs(2.0, 1.0), metrics=metrics)
    figures, seen = learn.xla_run(rows_here, num_cores=cores)
    assert_close(tensor(figures), tensor(learn.validate()))
    assert seen == {rows // 2} - {0} and not learn.xla_report().notes
    assert_close(learn.xla_get_preds(with_loss=True, num_cores=cores), learn.get_preds(with_loss=True))


@on(1, "2 chosen")
def test_a_language_model_that_carries_state_for_fixed_rows(cores):
    def make(cores):
        return language_learner(4 // cores, partial(FixedRows, 4 // cores), cbs=ModelResetter, opt_func=SGD)

    plain, learn = make(1), make(cores)
    plain.fit(1, 0.1)
    learn.xla_fit(1, 0.1, num_cores=cores)
    assert_same_weights(learn, plain)
    assert_mostly_replayed(learn)
    assert_close(tensor(learn.recorder.values[0][1:]), tensor(learn.validate()))
    assert ("fixed number of rows" in " ".join(learn.xla_report().notes)) == (cores > 1)
