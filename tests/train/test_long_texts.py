"""Long texts and large vocabularies train as in plain fastai, with no whole matrix of scores and no logits."""

import transformers as hf
from helpers import *
from torch.utils.data import DataLoader as TorchLoader

WORDS, LENGTH = 4200, 1030  # the blocks divide neither
BLOCK = LENGTH * 1408  # of one text's logits: a third of them, or of its scores
steady_adam = partial(Adam, eps=1e-3)  # or a gradient of rounding errors makes a whole step


def fit_and_measure(learn):
    "Inside a call, fit an epoch. Returns the entries of the largest float tensor in each graph that was compiled."
    import torch_xla

    graphs, largest = learn._xla_step.replica.graphs, []

    def compile_graph(outputs, for_read=False, stock=graphs.compile_graph):
        shapes = re.findall(r"\bb?f\d\d\[([\d,]+)\]", torch_xla._XLAC._get_xla_tensors_hlo(list(outputs)))
        largest.append(max(math.prod(map(int, shape.split(","))) for shape in shapes))
        stock(outputs, for_read)

    graphs.compile_graph = compile_graph
    try:
        learn.fit(1)
    finally:
        del graphs.compile_graph
    return largest


def llama_learner(cores, checkpointed=False, **config):
    "Its global batch is two texts, and one is padded."
    set_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4, **config)
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=WORDS, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    )
    if checkpointed:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is not in every release
            model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(WORDS, (8, LENGTH))
    ids[:, ::3] = ids[:, :1]  # so that some predictions are right
    shown = torch.arange(LENGTH) < tensor([LENGTH, 700] * 4)[:, None]
    items = [
        dict(input_ids=i, attention_mask=s.long(), labels=i.masked_fill(~s, -100))
        for i, s in zip(ids, shown, strict=True)
    ]
    dls = DataLoaders(TorchLoader(items[2:], 2 // cores), TorchLoader(items[:2], 2))
    return hf_learner(dls, model, opt_func=steady_adam, lr=1e-2, metrics=[accuracy, Perplexity()])


@on("2 spmd", full=(1, "2 processes"))
@pytest.mark.parametrize("checkpointed", [True, *in_full(False)])
def test_a_hugging_face_model_with_its_own_loss(cores, checkpointed):
    plain, learn = llama_learner(1), llama_learner(cores, checkpointed)
    plain.fit(1)
    largest = learn.xla_run(fit_and_measure, num_cores=cores)
    assert_same_training(learn, plain)
    assert len(largest) >= 2 and max(largest) <= 2 * BLOCK, str(learn.xla_report())


@full
@on(2)
@pytest.mark.parametrize("checkpointed", [True, False])
def test_threads_of_which_only_one_has_padding(cores, checkpointed):
    "The model drops a mask that hides nothing, and threads cannot replay graphs that differ."
    plain, learn = llama_learner(1), llama_learner(cores, checkpointed)
    plain.fit(1)
    learn.xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)
    assert "the cores traced different graphs" in str(learn.xla_report())


@full
@on("2 spmd")
def test_a_checkpoint_recomputes_attention_with_the_same_dropout(cores):
    def trained(checkpointed):
        learn = llama_learner(cores, checkpointed, attention_dropout=0.5)
        learn.xla_fit(1, num_cores=cores)
        return learn

    assert_same_training(trained(True), trained(False), atol=1e-5)


@on(1)
def test_steps_of_a_single_text_are_replayed(cores):
    from hf_jobs import ROWS, job

    learn = job("causal", ROWS, dls=dict(steps=1, valid=4, padding="max_length", max_length=16))
    learn.xla_fit(1, num_cores=cores)
    assert learn.dls.train.batch_size == 1 and learn.xla_report().replayed >= ROWS - 2, str(learn.xla_report())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.view_as(t)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Small(Module):
    "`head` is given the model and the hidden state."

    def __init__(self, head=None):
        self.embed, self.out = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.extra, self.head = nn.Parameter(torch.randn(1, WORDS)), head

    def forward(self, ids):
        hidden = self.embed(ids).tanh()
        return self.head(self, hidden) if self.head else self.out(hidden)


def small(cores=1, head=None, frozen=False, steps=2, **kwargs):
    "Each core has two texts."
    ids = torch.randint(WORDS, (2 * (steps + 1) * cores, LENGTH // 2), generator=torch.Generator().manual_seed(0))
    set_seed(0)
    model = Small(head)
    model.out.requires_grad_(not frozen)
    with torch.no_grad():
        targets = torch.where(ids % 2 == 0, model.out(model.embed(ids).tanh()).argmax(-1), ids)
    targets[:, :40] = -100
    sets = [TensorDataset(ids[part], targets[part]) for part in (slice(2 * cores, None), slice(2 * cores))]
    dls = DataLoaders(*(DataLoader(each, bs=2) for each in sets))
    kwargs = {"loss_func": CrossEntropyLossFlat(), "metrics": [accuracy, Perplexity()], **kwargs}
    return Learner(dls, model, opt_func=SGD, lr=1.0, **kwargs)


def masked_in_place(model, hidden):
    logits = model.out(hidden)
    logits[..., :100] -= 5
    return logits


CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)
IN_BLOCKS = {
    "shifted, with the classes in the middle": dict(
        loss_func=lambda pred, y: F.cross_entropy(pred[:, :-1].transpose(1, 2), y[:, 1:], label_smoothing=0.1)
    ),
    "capped and tied, with class weights": dict(
        head=lambda m, h: (h @ m.embed.weight.T / 3).tanh() * 3, loss_func=CrossEntropyLossFlat(weight=CLASS_WEIGHTS)
    ),
    "a second bias, and each token's loss": dict(
        head=lambda m, h: m.out(h) + m.extra,
        loss_func=lambda pred, y: CrossEntropyLossFlat(reduction="none")(pred, y).square().mean() / 20,
    ),
    "frozen": dict(frozen=True),
}
WHOLE = {
    "changed in place": dict(head=masked_in_place),
    "through an autograd.Function": dict(head=lambda m, h: Reversed.apply(m.out(h))),
    "read by the loss too": dict(loss_func=lambda pred, y: CrossEntropyLossFlat()(pred, y) + pred.square().mean()),
}


@on(1)
@pytest.mark.parametrize(
    "case", [*list(IN_BLOCKS)[:2], *list(WHOLE)[:2], *in_full(*list(IN_BLOCKS)[2:], *list(WHOLE)[2:])]
)
def test_ways_from_the_layer_to_the_loss(cores, case):
    plain, learn = (small(**deepcopy((IN_BLOCKS | WHOLE)[case])) for _ in "ab")
    plain.fit(1)
    largest = learn.xla_run(fit_and_measure, num_cores=cores)
    assert_same_training(learn, plain)
    assert len(largest) >= 2 and (max(largest) > BLOCK) == (case in WHOLE)


class ReadsLate(Callback):
    "Reads the logits after every other step, by when the weights have been updated."

    seen = ()

    def after_batch(self):
        if not self.iter % 2:
            assert type(self.pred) is TensorBase and self.pred.note == "kept"
            self.seen = (*self.seen, self.pred[0, -3:].detach().cpu())


@on(1, full=("2 spmd",))
@pytest.mark.parametrize("options", [{}, *in_full(dict(frozen=True), dict(replay=False))], ids=str)
def test_logits_that_are_read_late_are_those_of_their_step(cores, options):
    head = lambda model, hidden: TensorBase(model.out(hidden), note="kept")  # noqa: E731
    plain, learn = (small(cores, head, "frozen" in options, steps=3, cbs=ReadsLate) for _ in "ab")
    plain.dls.train.bs *= cores
    plain.fit(1)
    learn.xla_fit(1, num_cores=cores, replay="replay" not in options)
    assert_same_training(learn, plain)
    assert_close(learn.reads_late.seen, plain.reads_late.seen, **WEIGHTS)
    assert learn.xla_report().replayed >= 2 * ("replay" not in options)


@on(2, full=("2 processes",))
def test_a_process_for_each_core_replays_the_blocks(cores):
    plain, learn = (small(cores, steps=4, cbs=GradientClip(0.1)) for _ in "ab")
    plain.dls.train.bs *= cores
    plain.fit(1)
    largest = learn.xla_run(fit_and_measure, num_cores=cores)
    assert_same_training(learn, plain)
    assert max(largest) <= BLOCK and learn.xla_report().replayed >= 2, str(learn.xla_report())


class Halves(Callback):
    def before_backward(self):
        self.pred.register_hook(lambda grad: grad / 2)


class HalvesInTheLayer(Callback):
    def before_backward(self):
        self.pred.grad_fn.register_prehook(lambda grads: (grads[0] / 2,))


class Penalizes(Callback):
    def before_backward(self):
        (slope,) = torch.autograd.grad(self.loss_grad, self.model.out.bias, create_graph=True)
        self.learn.loss_grad = self.loss_grad + 100 * slope.square().sum()


@on(1)
@pytest.mark.parametrize("cb", [Halves, *in_full(HalvesInTheLayer, Penalizes)])
def test_code_that_wants_the_logits_own_gradient_gets_it(cores, cb):
    both(cores, "fit", 1, make=partial(small, cbs=cb, steps=1, metrics=None))


@full
@on(1)
def test_logits_of_a_frozen_layer_that_has_changed_are_refused(cores):
    def change_and_read(learn):
        learn.validate()
        learn.model.out.weight.data.zero_()
        with pytest.raises(RuntimeError, match="Read `learn.pred` before changing the layer"):
            learn.pred.sum()

    small(frozen=True).xla_run(change_and_read, num_cores=cores)


@full
@on(1)
def test_predictions_and_bfloat16(cores):
    plain, learn = small(), small()
    assert_close(learn.xla_get_preds(with_loss=True, num_cores=cores), plain.get_preds(with_loss=True), **WEIGHTS)
    plain.fit(1)
    assert max(learn.to_bf16().xla_run(fit_and_measure, num_cores=cores)) <= BLOCK
    assert_same_weights(learn, plain, atol=2**-9)
