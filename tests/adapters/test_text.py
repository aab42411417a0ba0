"""Text: batches of many lengths, a few graphs, and the results of plain fastai."""

from unittest import mock

from fastai.text.all import *
from fastai.text.models import core as text_models
from helpers import *

SMALL = dict(emb_sz=8, n_hid=8, n_layers=2)
NO_DROPOUT = 1e-12  # fastai's weight dropout fails at exactly 0


def reviews(longest):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=240)
    texts = [" ".join(f"w{w}" for w in rng.integers(10, size=rng.integers(2, longest)) + 5 * label) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


def texts(cores, longest, is_lm, seq_len):
    set_seed(0)
    block = TextBlock.from_df("text", is_lm=is_lm, seq_len=seq_len, tok=BaseTokenizer(), n_workers=0)
    blocks, get_y = ((block,), None) if is_lm else ((block, CategoryBlock), ColReader("label"))
    data = DataBlock(blocks, get_x=ColReader("text"), get_y=get_y, splitter=IndexSplitter(range(45)))
    return data.dataloaders(reviews(longest), bs=16 // cores, val_bs=8, seq_len=seq_len, num_workers=0)


def training_graphs(learn):
    return sum(c.phase == "training" for c in learn.xla_report().compiles)


def test_the_language_model(cores, exports):
    "Equal losses show that each row's hidden state carries on from the batch before."

    def make(cores):
        dls, config = texts(cores, 8, True, seq_len=4), awd_lstm_lm_config | SMALL
        set_seed(0)
        return language_model_learner(
            dls, AWD_LSTM, config, NO_DROPOUT, pretrained=False, metrics=[accuracy, Perplexity()]
        )

    learn = both(cores, "fit_one_cycle", 2, 1e-2, make=make, options=dict(cbs=(seen := LoaderProcesses())))
    seen.assert_same_each_epoch()
    assert learn.model[0].encoder.weight is learn.model[1].decoder.weight
    assert_close(tensor(learn.xla_validate(num_cores=cores)), tensor(learn.validate()))
    exports(learn)


def classifier(cores, longest=11, seq_len=3):
    dls, config = texts(cores, longest, False, seq_len), awd_lstm_clas_config | SMALL
    set_seed(0)
    options = dict(pretrained=False, drop_mult=NO_DROPOUT, lin_ftrs=[8], ps=[0], metrics=accuracy, opt_func=SGD)
    return text_classifier_learner(dls, AWD_LSTM, seq_len, config, **options)


@on(2, full=[1, "2 spmd"])
def test_the_classifier(cores, exports):
    learn = both(
        cores, "fit_one_cycle", 2, 1e-2, make=classifier, options=dict(sync_bn=True, cbs=(seen := LoaderProcesses()))
    )
    seen.assert_same_each_epoch()
    assert isinstance(learn.dls.train, SortedDL) and training_graphs(learn) <= 8
    assert not any("classifier" in note for note in learn.xla_report().notes)
    assert_close(learn.xla_get_preds(num_cores=cores), learn.get_preds())
    exports(learn)


def halve_the_pool(learn):
    pool = text_models.masked_concat_pool
    return mock.patch.object(text_models, "masked_concat_pool", lambda *args: pool(*args) / 2)


def halve_the_encoder(learn):
    encode = SentenceEncoder.forward
    return mock.patch.object(SentenceEncoder, "forward", lambda self, x: (encode(self, x)[0] / 2, x == self.pad_idx))


def hook_the_encoder(learn):
    return learn.model[0].register_forward_hook(lambda module, inputs, out: (out[0] / 2, out[1]))


@on(1)
@pytest.mark.parametrize(
    "change, reason",
    [
        (halve_the_pool, "`masked_concat_pool` has changed"),
        pytest.param(halve_the_encoder, "`SentenceEncoder.forward` has changed", marks=full),
        pytest.param(hook_the_encoder, "its `SentenceEncoder` has a hook", marks=full),
    ],
)
def test_a_changed_classifier_runs_as_it_is(cores, change, reason):
    def train(learn):
        with change(learn):
            learn.fit(1, 1e-2, cbs=ShortEpochCallback(0.1))

    plain = classifier(1, longest=3, seq_len=8)  # texts shorter than one chunk
    train(plain)
    learn = classifier(1, longest=3, seq_len=8)
    learn.xla_run(train, num_cores=cores)
    assert_same_weights(learn, plain, atol=1e-5)
    assert any(reason in note for note in learn.xla_report().notes)


def pretrained_bert():
    "A tiny BERT, loaded as users load theirs."
    from transformers import AutoModelForSequenceClassification, BertConfig, BertForSequenceClassification

    sizes = dict(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = BertConfig(**sizes, num_labels=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    BertForSequenceClassification(config).save_pretrained("bert")
    return AutoModelForSequenceClassification.from_pretrained("bert")


class Bert(Module):
    def __init__(self):
        self.bert = pretrained_bert()

    def forward(self, inputs):
        return self.bert(**inputs).logits


def pad_to_longest(items):
    ids = nn.utils.rnn.pad_sequence([tokens for tokens, _ in items], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, torch.stack([y for _, y in items])


def bert_learner(cores, lengths, model=Bert):
    set_seed(0)
    items = [(torch.randint(1, 20, (length,)), torch.randint(2, (3,)).float()) for length in lengths]
    train, valid = (
        torch.utils.data.DataLoader(part, 16 // cores, collate_fn=pad_to_longest) for part in (items, items[::9])
    )
    return Learner(DataLoaders(train, valid), model(), nn.BCEWithLogitsLoss(), opt_func=SGD, metrics=accuracy_multi)


class LoraBert(Bert):
    def __init__(self):
        from peft import LoraConfig, get_peft_model

        self.bert = get_peft_model(pretrained_bert(), LoraConfig(r=2, task_type="SEQ_CLS"))


class Teachers(Callback):
    "Holds one model from the notebook, and copies another on the device."

    def __init__(self):
        self.teacher = pretrained_bert()

    def before_epoch(self):
        self.modes = [model.train().eval().training for model in (self.teacher, deepcopy(self.model))]


def hub_kernels(learn):
    models = [m for m in (*learn.model.modules(), learn.teachers.teacher) if hasattr(m, "use_kernels")]
    return [(type(m), m.use_kernels, sorted(vars(m))) for m in models]


@pytest.mark.parametrize("model", [Bert, *in_full(LoraBert)])
def test_a_pretrained_transformer_trains_and_comes_back_as_it_was(cores, model):
    plain, learn = (bert_learner(n, [5] * 32, model).add_cb(Teachers()) for n in (1, cores))

    def fit_and_export(learn):
        learn.fit(1, 0.1)
        learn.dls.new_empty = DataLoaders  # fastai cannot empty PyTorch's loaders
        learn.export()
        del learn.dls.new_empty

    plain.fit(1, 0.1)
    learn.xla_run(fit_and_export, num_cores=cores)
    assert_same_training(learn, plain)
    assert learn.teachers.modes == [False, False]
    assert hub_kernels(learn) == hub_kernels(load_learner("export.pkl")) == hub_kernels(plain)


@full
def test_a_pretrained_transformer_in_this_process():
    run_script("""
        from test_text import *

        plain, learn = (bert_learner(1, [5] * 32).add_cb(Teachers()) for _ in range(2))
        plain.fit(1, 0.1)
        learn.to_xla(2).fit(1, 0.1)
        assert_same_training(learn.from_xla(), plain)
        assert hub_kernels(learn) == hub_kernels(plain)
    """)


@full
def test_bert_with_dict_inputs(cores):
    learn = both(cores, "fit", 1, 0.1, make=partial(bert_learner, lengths=[3 + i // 8 for i in range(400)]))
    assert len({x["input_ids"].shape for x, _ in learn.dls.train}) > 20
    assert training_graphs(learn) <= 8, learn.xla_report()
