"""Batches of mixed lengths: a few compiles with plain fastai's results, or the reason why not."""

from hf_jobs import *

from fastai_xla.data import padding, sources
from fastai_xla.train import invariance
from fastai_xla.train.trial import EVENTS, Trial

MIXED = dict(steps=16, valid=27, longest=100)


def lengths(dl):
    return {batch["input_ids"].shape[1] for batch in dl}


def assert_few_compiles(learn):
    report = learn.xla_report()
    assert len(lengths(learn.dls.train) | lengths(learn.dls.valid)) > 12
    assert sum(epoch.compiles for epoch in learn.counts.epochs) <= 10, report
    assert len(report.compiles) <= 10 and report.replayed > report.steps / 2, report
    assert not (report.reads or report.fallbacks or [note for note in report.notes if "own lengths" in note])


# On the device


@on("2 spmd", full=[1, "2 processes"])
@pytest.mark.parametrize("kind", ["lora", *in_full("classes", "tokens", "causal", "seq2seq")])
def test_a_run_takes_ten_compiles_at_most_and_ends_as_in_plain_fastai(cores, kind):
    make = partial(job, kind, dls=MIXED, metrics=[accuracy, Perplexity(), F1Score(average="macro")], cbs=Counts)
    learn = both(cores, "fit_one_cycle", 2, make=make)
    assert_few_compiles(learn)
    asked = dict(with_decoded=True, with_loss=True)
    assert_close(learn.xla_get_preds(num_cores=cores, **asked), learn.get_preds(**asked), **WEIGHTS)


@full
@on("2 spmd")
def test_split_weights_with_accumulation_and_padding_on_the_left(cores):
    make = partial(job, "lora", dls=MIXED | dict(side="left"), cbs=Counts)
    assert_few_compiles(both(cores, "fit", 2, make=make, cbs=GradientAccumulation(2 * ROWS), options=dict(shard=True)))


class TakesLogits(Callback):
    def after_pred(self):
        self.learn.pred = self.pred.logits


def by_hand(cores):
    "As people join fastai and transformers without `hf_learner`."
    own = job("tokens", cores, MIXED)
    for dl in own.dls.loaders:
        dl.collate_fn = lambda items, pad=dl.collate_fn: (
            (b := pad(items))["input_ids"],
            b["attention_mask"],
            b["labels"],
        )
    own.dls.n_inp = 2
    cbs = [TakesLogits, Counts]
    return Learner(own.dls, own.model, CrossEntropyLossFlat(), opt_func=SGD, metrics=[accuracy, error_rate], cbs=cbs)


@full
@on("2 spmd", 1)
def test_fastais_own_accuracy_does_not_count_the_added_padding(cores):
    learn = both(cores, "fit", 1, 0.1, make=by_hand)
    assert sum(epoch.compiles for epoch in learn.counts.epochs) <= 10, learn.xla_report()


class Widths(Callback):
    def before_fit(self):
        self.seen = []

    def after_batch(self):
        self.seen.append(self.y.shape[1])
        if self.iter == 5:
            raise CancelFitException


@full
@on("2 spmd")
def test_a_callback_that_would_see_the_padding_gets_the_real_batches_and_the_warning_is_early(cores):
    plain, learn = (job("causal", n, MIXED, cbs=Widths) for n in (1, cores))
    for each in (plain, learn):
        each.dls.loaders[0] = TorchLoader(
            (dl := each.dls.train).dataset, dl.batch_size, collate_fn=dl.collate_fn, drop_last=True
        )
    plain.fit(1)
    with pytest.warns(UserWarning, match="not padded because `Widths.after_batch` might see the padding in `yb`"):
        learn.xla_fit(1, num_cores=cores)
    assert learn.widths.seen == plain.widths.seen
    assert any("keep their own lengths, because `Widths" in note for note in learn.xla_report().notes)


# The proof, which is made on the CPU


def proven(learn):
    "What `find_padder` finds for the training loader."
    source = sources.source_of(learn.dls.train)
    found = padding.survey(source, source.draw()[0], few=4)
    trial = Trial(learn, dict.fromkeys(EVENTS, ()) | {"after_pred": [learn.model_outputs]}, noop)
    return found, invariance.prove(trial, found)


def gpt2(n_positions):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, n_positions=n_positions))


def mixtral():
    config = hf.MixtralConfig(num_key_value_heads=2, num_local_experts=4, output_router_logits=True, **SIZES)
    return hf.MixtralForCausalLM(config)


def checkpointed():
    (model := lora()).gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    "kind, options, model",
    [
        *((kind, {}, None) for kind in KINDS),
        ("causal", dict(side="left"), None),
        ("causal", dict(pad_to_multiple_of=8), None),
        ("causal", {}, mixtral),
        ("causal", {}, checkpointed),
        ("causal", {}, lambda: llama(hidden_size=1024, intermediate_size=1024).bfloat16()),
        ("seq2seq", dict(model=t5()), None),  # the collator makes the decoder's input too
    ],
)
def test_the_usual_models_and_collators_can_be_padded_and_the_loss_stays(kind, options, model):
    learn = job(kind, dls=MIXED | options, model=model)
    found, proof = proven(learn)
    padder = padding.RightPadder(found.layout, padding.choose_shapes(found.shapes, 4), proof.limits)
    batches = [dict(batch) for batch in learn.dls.train]
    padded = [dict(zip(batch, padder(list(batch.values())), strict=True)) for batch in batches]
    assert len({tuple(t.shape for t in batch.values()) for batch in padded}) <= 4
    model = learn.model.float().eval()
    assert_close(*([model(**batch).loss for batch in each[:3]] for each in (padded, batches)))


def test_no_batch_is_padded_past_the_models_last_position():
    found, proof = proven(job("causal", dls=dict(steps=16, longest=41), model=partial(gpt2, 41)))
    assert proof.limits == (41,) and padding.choose_shapes(found.shapes, 4)[-1] == (48,)


def test_no_batch_is_padded_to_where_the_positions_get_other_angles():
    rope = dict(rope_type="dynamic", factor=2.0)
    model = partial(llama, max_position_embeddings=70, rope_scaling=rope)
    assert proven(job("causal", dls=MIXED, model=model))[1].limits == (70,)


def without_mask(learn):
    collate = learn.dls.train.collate_fn
    learn.dls.train.collate_fn = lambda items: {k: v for k, v in collate(items).items() if k != "attention_mask"}


def with_labelled_padding(learn):
    learn.dls.train.collate_fn.label_pad_token_id = 0


def with_mean_over_positions(learn):
    learn.loss_func = lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, reduction="none").mean()


@pytest.mark.parametrize(
    "kind, change, reason",
    [
        ("classes", without_mask, "change the predictions .*attention mask"),
        ("causal", with_labelled_padding, "change the loss .*-100"),
        ("causal", with_mean_over_positions, "change the loss"),
    ],
)
def test_padding_that_would_change_the_result_is_refused_with_the_reason(kind, change, reason):
    change(learn := job(kind, dls=MIXED))
    with pytest.raises(padding.CannotPad, match=reason):
        proven(learn)
