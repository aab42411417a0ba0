"""`xla_generate`, and `generate` on the device, give what `generate` gives on the CPU, with a few compiles."""

from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny_models import *

from fastai_xla import calls

ENDS = list(range(2, 14))


def in_fixed_shapes(learn):
    report = learn.xla_report()
    return report.steps and not any("own path" in note or "through the host" in note for note in report.notes)


def assert_as_on_cpu(learn, cores, inputs, bs=8, fixed=True, shard=False, **settings):
    wanted = learn.model.lm.generate(**inputs, **settings)
    assert_close(learn.xla_generate(**inputs, **settings, bs=bs, num_cores=cores, shard=shard), wanted)
    assert bool(in_fixed_shapes(learn)) == fixed, learn.xla_report()
    return wanted


def generate_each(learn, calls):
    "Inside a call, the result of `generate` for each of `calls`, and what each has compiled."
    results = []
    for arguments in calls:
        before = counts().compiles
        results.append((learn.model.lm.generate(**arguments), counts().compiles - before))
    return results


def with_lora(model):
    set_seed(3)
    return get_peft_model(model, LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False))


@on("2 spmd", full=[2])
@pytest.mark.parametrize("family", [llama, gemma, t5, whisper, *in_full(qwen, gpt2)])
def test_greedy_decoding_gives_the_cpus_tokens(cores, family):
    model = make(family)
    answers = assert_as_on_cpu(lm_learner(model), cores, inputs_for(model), bs=2, max_new_tokens=20)
    assert len(answers[:, -15:].unique()) >= 10


@on(2, full=["2 spmd", "2 processes"])
def test_prompts_of_many_lengths_come_back_in_order(cores):
    inputs = prompts([3, 50, 7, 33, 1, 40, 12, 32, 5, 9, 21])
    learn = lm_learner(with_lora(make(llama)))
    answers = assert_as_on_cpu(learn, cores, inputs, bs=2, max_new_tokens=60, eos_token_id=ENDS)
    lengths = answers[:, 50:].ne(0).sum(1)
    assert len(lengths.unique()) > 3 and answers.shape[1] < 110
    assert learn.xla_report().steps < 3 * 60  # the batches stopped when their rows had ended


@full
@on("2 spmd")
@pytest.mark.parametrize("shard", [False, True])
def test_many_long_prompts_cost_three_compiles_and_a_second_call_none(cores, shard):
    learn = lm_learner(make(llama, max_position_embeddings=4096, num_hidden_layers=1))
    inputs = prompts(range(1100, 2000, 150))
    before, compiles = learn.xla_run(lambda learn: counts().compiles, num_cores=cores), []
    for _ in range(2):
        assert_as_on_cpu(learn, cores, inputs, bs=2, shard=shard, max_new_tokens=150, eos_token_id=None)
        compiles.append(learn.xla_run(lambda learn: counts().compiles, num_cores=cores))
    assert compiles[0] - before <= 3 and compiles[1] == compiles[0]


SETTINGS = [
    dict(repetition_penalty=1.8),
    dict(eos_token_id=ENDS, min_new_tokens=6),
    dict(eos_token_id=ENDS, min_length=17, pad_token_id=95),
    dict(no_repeat_ngram_size=2, suppress_tokens=list(range(8, VOCAB)), eos_token_id=None),
    dict(no_repeat_ngram_size=1, begin_suppress_tokens=list(range(60)), forced_eos_token_id=[2]),
    dict(remove_invalid_values=True, renormalize_logits=True, cache_implementation="static", max_new_tokens=1),
    dict(max_length=19, max_new_tokens=None, use_cache=False),
]


@on("2 spmd")
def test_each_setting_acts_as_on_the_cpu_and_none_compiles_the_model_again(cores):
    model = make(llama)
    arguments = [prompts() | dict(max_new_tokens=20) | settings for settings in ({}, *SETTINGS)]
    wanted = [model.generate(**each) for each in arguments]
    assert len({str(answers.tolist()) for answers in wanted}) == len(wanted)
    learn = lm_learner(model)
    answers, compiles = zip(*learn.xla_run(generate_each, arguments * 2, num_cores=cores), strict=True)
    assert_close(list(answers), wanted * 2)
    assert in_fixed_shapes(learn) and compiles[0] <= 3
    assert max(compiles[1:]) <= 1 and not any(compiles[len(wanted) :]), compiles


@on("2 spmd", full=[2])
@pytest.mark.parametrize("settings", [dict(top_k=12, top_p=0.8), *in_full(dict(top_k=0, top_p=0.7), dict(min_p=0.2))])
def test_sampling_draws_from_the_same_distribution(cores, settings):
    learn, draws = lm_learner(make(llama)), 4000
    arguments = prompts([4, 6]) | dict(do_sample=True, temperature=1.5, max_new_tokens=1) | settings
    (scores,) = learn.model.lm.generate(**arguments, return_dict_in_generate=True, output_scores=True).scores
    set_seed(0)
    answers = learn.xla_generate(**arguments, num_return_sequences=draws, bs=500, num_cores=cores)
    assert_close(answers[:, :-1], arguments["input_ids"].repeat_interleave(draws, 0))
    shares, chances = F.one_hot(answers[:, -1], VOCAB).view(2, draws, -1).float().mean(1), scores.softmax(1)
    assert (chances > 0).sum(1).min() > 2
    assert ((shares - chances).abs() <= 4 * (chances * (1 - chances) / draws).sqrt()).all()


@on(2)
def test_samples_repeat_under_a_seed_whatever_the_batch_size(cores):
    learn = lm_learner(make(llama))
    sample = partial(learn.xla_generate, **prompts(), do_sample=True, max_new_tokens=12, num_return_sequences=2)
    set_seed(5)
    first, second = sample(num_cores=cores, bs=2), sample(num_cores=cores, bs=2)
    set_seed(5)
    assert torch.equal(sample(num_cores=cores, bs=4), first) and not torch.equal(first, second)
    assert len(first.unique(dim=0)) == 10


def after_each_change(learn, arguments):
    lm, answers = learn.model.lm, []
    for change in (
        noop,
        lambda: lm.lm_head.weight.data.neg_(),
        lambda: lm.model.model.layers[0].mlp.up_proj.scale_layer(9),
    ):
        change()
        answers.append(lm.generate(**arguments))
    with lm.disable_adapter():
        return [*answers, lm.generate(**arguments)]


@on("2 spmd")
def test_a_changed_weight_or_adapter_is_never_missed(cores):
    arguments = prompts() | dict(max_new_tokens=6)
    wanted = after_each_change(lm_learner(with_lora(make(llama))), arguments)
    assert len({str(answers.tolist()) for answers in wanted}) == 4
    assert_close(lm_learner(with_lora(make(llama))).xla_run(after_each_change, arguments, num_cores=cores), wanted)


class Samples(Callback):
    "Generates in the middle of a pass, when the newest weights are the replayer's, and after each epoch."

    seen = ()

    def sample(self):
        training, lm = self.model.training, self.model.lm.eval()
        inputs = {name: t.to(lm.device) for name, t in prompts().items()}
        answers = lm.generate(**inputs, max_new_tokens=6)
        assert answers.device == lm.device
        self.seen = (*self.seen, answers.tolist())
        lm.train(training)

    def after_batch(self):
        if self.training and self.iter == 1:
            self.sample()

    def after_epoch(self):
        self.sample()


class MeanToken(Metric):
    value = property(lambda self: self.total / self.count)

    def reset(self):
        self.total = self.count = 0

    def accumulate(self, learn):
        answers = learn.model.lm.generate(learn.x, attention_mask=torch.ones_like(learn.x), max_new_tokens=5).cpu()
        self.total, self.count = self.total + int(answers[:, 8:].sum()), self.count + len(answers)


@on("2 spmd", 2)
def test_callbacks_and_metrics_generate_and_compile_nothing_after_the_first_epoch(cores):
    plain, learn = (lm_learner(make(llama), bs, cbs=Samples(), metrics=MeanToken()) for bs in (4, 4 // cores))
    plain.fit(3)
    learn.xla_fit(3, cbs=(counted := Counts()), num_cores=cores)
    assert learn.samples.seen == plain.samples.seen and len(set(map(str, plain.samples.seen))) == 6
    assert_same_training(learn, plain)
    assert in_fixed_shapes(learn) and [epoch.compiles for epoch in counted.epochs[1:]] == [0, 0]


@on("2 spmd")
def test_by_default_a_generation_uses_the_workers_and_the_weights_of_the_fit_before_it(chosen):
    def chat_learner(bs):
        items = [dict(input_ids=x, labels=x) for x, _ in lm_learner(llama()).dls.train.dataset]
        dls = DataLoaders(*(torch.utils.data.DataLoader(items, size) for size in (bs, 4)))
        return hf_learner(dls, with_lora(make(llama)), opt_func=SGD, lr=0.1)

    def sample(cb):
        cb.learn.answers = cb.model.generate(**arguments)

    arguments, plain, learn = prompts() | dict(max_new_tokens=6), chat_learner(4), chat_learner(4 // chosen)
    untrained = plain.model.generate(**arguments)
    plain.fit(1)
    wanted = plain.model.generate(**arguments)
    learn.xla_fit(1, cbs=Callback(after_epoch=sample), num_cores=chosen)
    workers = calls.warm.pool
    assert_close([learn.answers, learn.xla_generate(**arguments, num_cores=chosen)], [wanted, wanted])
    report = learn.xla_report()
    assert calls.warm.pool is workers and "SPMD" in report.engine and not torch.equal(wanted, untrained)
    assert in_fixed_shapes(learn) and not report.compiles  # the callback's graphs serve
    learn.export()
    loaded = load_learner("export.pkl")
    assert_close(loaded.xla_generate(**arguments, num_cores=chosen), wanted)
    assert in_fixed_shapes(loaded) and calls.warm.pool is workers


AFTER_TO_XLA = """
from tiny_models import *

plain, learn, arguments = lm_learner(make(llama)), lm_learner(make(llama)), prompts() | dict(max_new_tokens=12)
learn.to_xla(num_cores=2, shard={shard})
for again in False, True:
    plain.fit(1), learn.fit(1)
    before = counts().compiles
    assert_close(learn.model.lm.generate(**arguments), plain.model.lm.generate(**arguments))
    assert counts().compiles - before <= (0 if again else 3)
"""


@pytest.mark.parametrize("shard", [False, *in_full(True)])
@pytest.mark.full
def test_after_to_xla_the_models_own_generate_takes_the_same_path(shard):
    run_script(AFTER_TO_XLA.format(shard=shard))


@on("2 spmd", full=[2])
def test_a_bar_shows_the_progress(cores, monkeypatch):
    monkeypatch.setattr("fastprogress.fastprogress.ProgressBar.update", lambda bar, n: seen.append((n, bar.total)))
    seen = []
    lm_learner(make(llama)).xla_generate(**prompts(), max_new_tokens=20, eos_token_id=None, bs=2, num_cores=cores)
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ((0, 40), (40, 40))


class OddRowsEnd(hf.LogitsProcessor):
    def __call__(self, ids, scores):
        return scores + 99 * (torch.arange(len(ids))[:, None] % 2) * (torch.arange(VOCAB) == 2)


@on(2, full=["2 spmd"])
@pytest.mark.parametrize(
    "settings, reason",
    [
        (dict(num_beams=2, num_return_sequences=2, eos_token_id=list(range(2, 50))), "`num_beams`"),
        (dict(logits_processor=[OddRowsEnd()]), "`OddRowsEnd`"),
        pytest.param(dict(sequence_bias=[[[7], 50.0]]), "`sequence_bias`", marks=full),
        pytest.param(dict(prefix_allowed_tokens_fn=lambda row, ids: [row + 3]), "`prefix_allowed", marks=full),
    ],
)
def test_what_fixed_shapes_cannot_do_takes_transformers_own_path(cores, settings, reason):
    learn = lm_learner(make(llama, num_hidden_layers=1))
    assert_as_on_cpu(learn, cores, prompts(), bs=2, fixed=False, max_new_tokens=3, **settings)
    assert reason in learn.xla_report().notes[0]


@on("2 spmd")
def test_scores_come_back_on_the_cpu(cores):
    learn = lm_learner(make(llama, num_hidden_layers=1))
    arguments = prompts() | dict(max_new_tokens=2, return_dict_in_generate=True, output_scores=True)
    wanted, found = learn.model.lm.generate(**arguments), learn.xla_generate(**arguments, num_cores=cores)
    assert type(found) is type(wanted)
    assert_close((found.sequences, found.scores), (wanted.sequences, wanted.scores), atol=1e-4, rtol=1e-4)


def hooked():
    model, calls = llama(num_hidden_layers=1), itertools.count()
    model.lm_head.register_forward_hook(lambda module, x, y: y.roll(next(calls) % 3, -1))
    return model


def with_dynamic_rope():
    return llama(num_hidden_layers=1, rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4))


def prompt_tuned():
    return get_peft_model(llama(num_hidden_layers=1), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=3))


@on(2)
@pytest.mark.parametrize("family", [with_dynamic_rope, *in_full(hooked, prompt_tuned)])
def test_a_model_whose_step_cannot_be_repeated_takes_that_path_too(cores, family):
    assert_as_on_cpu(lm_learner(make(family)), cores, prompts(), fixed=False, max_new_tokens=3, eos_token_id=None)


@on("2 spmd")
def test_it_is_in_evaluation_mode_though_generate_itself_keeps_dropout(cores):
    learn, arguments = lm_learner(make(gpt2)), prompts() | dict(max_new_tokens=12)
    wanted = learn.model.lm.generate(**arguments)
    learn.model.train()
    assert_close(learn.xla_generate(**arguments, num_cores=cores), wanted)
    (first, _), (second, compiles) = learn.xla_run(generate_each, [arguments] * 2, num_cores=cores)
    assert in_fixed_shapes(learn) and not compiles and len({str(t.tolist()) for t in (wanted, first, second)}) == 3


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (prompts(side="right"), ValueError, 'Prompt 0 ends in padding.*padding_side="left"'),
        (prompts(side="right") | dict(attention_mask=None), ValueError, "ends in padding"),
        (dict(max_new_tokens=60), ValueError, "12 tokens and up to 60 .* 64 positions.*`max_new_tokens=52`"),
        (dict(input_ids=[[3, 4]]), TypeError, 'return_tensors="pt"'),
        (dict(input_ids=torch.tensor([3, 4])), ValueError, "a row of tokens for each prompt"),
        (dict(attention_mask=torch.ones(5, 3)), ValueError, "one call of the tokenizer"),
        (dict(input_ids=torch.full((5, 12), VOCAB)), ValueError, "knows 96 tokens"),
        (dict(max_new_tokens=0), ValueError, "max_new_tokens"),
        (dict(max_tokens=5), ValueError, "max_tokens"),
        (dict(do_sample=True, temperature=0.0), ValueError, "temperature"),
        (dict(num_return_sequences=2), ValueError, "num_return_sequences"),
        (dict(bs=0), ValueError, "`bs` is 0"),
    ],
)
def test_bad_input_is_refused_before_the_workers_start(monkeypatch, changes, error, message):
    monkeypatch.setattr(calls, "run", lambda *args: pytest.fail("The workers were started"))
    with pytest.raises(error, match=message):
        lm_learner(make(gpt2)).xla_generate(**prompts() | dict(max_new_tokens=5) | changes)


def test_a_learner_needs_one_model_that_can_generate():
    classifier = hf.LlamaForSequenceClassification(hf.LlamaConfig(**CAUSAL))
    for model, message in (classifier, "AutoModelForCausalLM"), (nn.ModuleList([llama(), gpt2()]), "`lm.0` and `lm.1`"):
        with pytest.raises(TypeError, match=message):
            lm_learner(model).xla_generate(**prompts())
