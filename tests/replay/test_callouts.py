"""Steps whose backward pass calls Python are replayed: gradient checkpointing, and `autograd.Function`s."""

from helpers import *
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, noop_context_fn

STEPS = dict(train=10 * BS, valid=8)


class Layer(Module):
    "Calls `fn(self, x)`. `runs` counts whatever `fn` cares to count."

    def __init__(self, fn, *inner):
        self.fn, self.inner, self.runs = fn, nn.Sequential(*inner), []

    def forward(self, x):
        return self.fn(self, x)


def block(*extra):
    return nn.Sequential(nn.Linear(16, 16), *extra, nn.Tanh())


def checkpointed(reentrant, *inner, **options):
    def forward(self, x):
        if reentrant is None or not self.training:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=reentrant, **options)

    return Layer(forward, *inner)


def maker(layers, **kwargs):
    return lambda cores: learner(cores, lambda: mlp(*layers()), STEPS, opt_func=SGD, lr=0.1, **kwargs)


def assert_replayed(learn, but=2):
    report = learn.xla_report()
    assert report.replayed >= report.steps - but and not report.traced_because, report


def runs(learn):
    return [len(m.runs) for m in learn.model.modules() if isinstance(m, Layer)]


def same_as_plain(cores, make, but=2):
    "The weights and the losses are plain fastai's, and the Python has run as often."
    (plain := make(1)).fit(1)
    (learn := make(cores)).xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)
    assert runs(learn) == runs(plain)
    assert_replayed(learn, but)


def counting(self, x):
    self.runs.append(None)
    return x


# Gradient checkpointing


def by_keyword(self, x):
    def inner(pair, *, scale):
        return {"out": self.inner(pair[0]) * scale + pair[1], "size": len(x)}

    return checkpoint(inner, (x, x.detach()), scale=x.detach().cos(), use_reentrant=False)["out"]


def frozen(self, x):
    "Nothing in it is recomputed. Its function holds a tensor and a view of it, which a replayed step cannot keep."
    whole = x.detach().cos()
    return x + checkpoint(partial(torch.add, whole, whole[:, :1]), use_reentrant=False)


def every_form():
    return [
        Layer(frozen),
        checkpointed(True, Layer(counting), block(nn.BatchNorm1d(16)), Layer(counting)),
        checkpointed(False, Layer(counting), block(nn.BatchNorm1d(16)), Layer(counting)),  # the last is not reached
        checkpointed(False, block(), checkpointed(False, Layer(counting), block()), checkpointed(True, block())),
        checkpointed(True, checkpointed(True, block()), Layer(lambda self, x: Scaled.apply(x, 0.5))),
        checkpointed(False, Layer(lambda self, x: Swish.apply(x)), block(), Layer(lambda self, x: Swish.apply(x))),
        Layer(lambda self, x: checkpoint_sequential(self.inner, 2, x, use_reentrant=False), block(), block()),
        Layer(by_keyword, block()),
    ]


@on(1, 2, "2 spmd", full=["2 processes"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointed_steps_are_replayed(cores):
    same_as_plain(cores, maker(every_form))


@on("2 spmd")
def test_checkpoints_with_dropout_and_split_weights(cores):
    def trained(*forms):
        def model():
            blocks = [checkpointed(form, nn.Linear(512, 512), nn.Dropout(), nn.Tanh()) for form in forms]
            return nn.Sequential(nn.Linear(64, 512), *blocks, nn.Linear(512, 10))

        (learn := learner(cores, model, STEPS, opt_func=SGD, lr=0.1)).xla_fit(1, num_cores=cores, shard=True)
        assert_replayed(learn)
        return learn

    assert_same_training(trained(True, False), trained(None, None), atol=1e-5)


@full
def test_checkpoints_save_memory_in_the_replayed_graph():
    import graphs
    from real_models import Job, texts
    from transformers import LlamaConfig, LlamaForCausalLM

    def memory(tracer, reentrant):
        sizes = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=8, num_attention_heads=2)
        model, batch = LlamaForCausalLM(LlamaConfig(vocab_size=1000, use_cache=False, **sizes)), texts(32, 128)
        if reentrant is not None:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return graphs._ours(tracer, Job(model, batch | {"labels": batch["input_ids"]}), bf16=False).memory

    with graphs.TracingProcess() as tracer:
        without, *found = (memory(tracer, form) for form in (None, False, True))
    print("MiB", without >> 20, [x >> 20 for x in found])
    assert max(found) < without / 2


@on(1, "2 spmd", full=[2])
@pytest.mark.parametrize("cbs", [[], *in_full([MixedPrecision])], ids=["float32", "bfloat16"])
def test_a_replayed_checkpoint_recomputes_with_the_same_dropout(cores, cbs):
    def trained(*forms):
        learn = maker(lambda: [checkpointed(form, nn.Dropout(0.3), block(nn.Dropout())) for form in forms], cbs=cbs)(
            cores
        )
        learn.xla_fit(1, num_cores=cores)
        assert_replayed(learn)
        return learn

    assert_same_training(trained(True, False, False, True), trained(*[None] * 4), atol=5e-3 if cbs else 1e-6)


@on(1)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("at", [12, 13], ids=["in the forward pass", "in the recomputation"])
def test_a_checkpointed_function_that_changes(cores, reentrant, at):
    def changing(self, x):
        self.runs.append(None)
        return x.sin() if len(self.runs) <= at else x.cos()

    def layers():
        return [checkpointed(reentrant, block(), *middle, block()) for middle in ([], [Layer(changing)], [])]

    same_as_plain(cores, maker(layers), but=4)


@on(1)
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_replayed_graph_recomputes_behind_barriers(cores, reentrant):
    def first_graph(learn):
        graphs, texts = learn._xla_step.replica.graphs, []
        stock = graphs.compile_graph
        graphs.compile_graph = lambda outputs, *args: texts.append(graphs.stablehlo(outputs)) or stock(outputs, *args)
        try:
            learn.fit(1)
        finally:
            del graphs.compile_graph
        return texts[0]

    def counts_of(form):
        learn = maker(lambda: [checkpointed(form, block()) for _ in range(3)])(cores)
        text = learn.xla_run(first_graph, num_cores=cores)
        barriers = re.findall(r"stablehlo.optimization_barrier (.*?) :", text)
        results = re.search(r"^    return (.*?) :", text, re.M)[1].count("%")
        return sorted(operands.count("%") for operands in barriers), text.count("stablehlo.tanh"), results

    _, tanhs, results = counts_of(None)
    # One for each gradient that leaves a region, and one for each recomputation. The later ones wait for a gradient.
    assert counts_of(reentrant) == ([1, 1, 1] + [1, 2, 2], tanhs + 3, results)


@on(1)
def test_checkpoints_beside_accumulated_gradients(cores):
    make = maker(lambda: [checkpointed(True, block()), checkpointed(False, block())])
    same_as_plain(cores, lambda cores: make(cores).add_cb(GradientAccumulation(2 * BS)), but=4)


@on(1)
def test_a_reentrant_checkpoint_refuses_autograd_grad_as_in_pytorch(cores):
    def slope(self, x):
        return torch.autograd.grad(self.inner(x).sum(), x, create_graph=True)[0]

    def fit(learn):
        with pytest.raises(RuntimeError, match=r"incompatible with \.grad"):
            learn.fit(1)

    make = maker(lambda: [Layer(slope, checkpointed(True, block()))])
    fit(make(1))
    make(cores).xla_run(fit, num_cores=cores)


@on(1)
def test_torch_xlas_own_checkpoint_is_replayed(cores):
    def theirs(self, x):
        if x.device.type == "cpu":
            return checkpoint(self.inner, x, use_reentrant=True)
        from torch_xla.utils import checkpoint as of_xla

        return of_xla.checkpoint(self.inner, x)

    with warnings.catch_warnings(action="ignore"):  # that no input needs a gradient, in validation
        same_as_plain(cores, maker(lambda: [Layer(theirs, Layer(counting), block())]))


@on(1)
def test_selective_checkpointing_is_traced_and_named(cores):
    make = maker(lambda: [checkpointed(False, block(), context_fn=lambda: noop_context_fn())])
    (reason,) = both(cores, "fit", 1, make=make).xla_report().traced_because
    assert reason.startswith(f"gradient checkpointing with `context_fn` or `debug` runs at {__file__}")


# Custom functions


class Scaled(Function):
    "Scales the gradient alone, as gradient reversal does."

    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.by, None


class Swish(Function):
    @staticmethod
    def forward(x):
        return x * x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


scaled = Scaled.apply  # as libraries keep it, from before any patch


class Several(Function):
    "Has results of every kind, keeps tensors in both ways, and changes one in place."

    @staticmethod
    def forward(ctx, x, weight, limit):
        ctx.mask, kept = x > 0, x.clone()
        ctx.save_for_backward(kept, None, limit, weight)
        ctx.mark_dirty(x)
        ctx.mark_non_differentiable(signs := x.sign())
        ctx.set_materialize_grads(False)
        return x.mul_(weight), kept * 2, signs, "text"

    @staticmethod
    def backward(ctx, grad, unused, of_signs, of_text):
        assert unused is of_signs is of_text is None and ctx.needs_input_grad == (True, True, False)
        x, _, limit, weight = ctx.saved_tensors
        return (grad * weight * ctx.mask).clamp(max=limit.item()), (grad * x).sum(0), None


def several(self, x):
    out, _, signs, text = Several.apply(x.clone(), self.inner[0].bias, torch.tensor(0.01))
    assert text == "text" and not signs.requires_grad
    return out + signs / 8


class Recomputing(Function):
    "A checkpoint as people write it by hand."

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.requires_grad_()).backward(grad)
        return None, x.grad


def annealed(self, x):
    self.runs += [None] * self.training
    return scaled(x, 1 - len(self.runs) / 7)


def penalized(self, x):
    y = Swish.apply(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0] if self.training else y


@on(1, "2 spmd")
def test_custom_functions_are_replayed(cores):
    def layers():
        by_hand = Layer(lambda self, x: Recomputing.apply(self.inner, x), Layer(counting), block())
        return [Layer(annealed), Layer(several, nn.Linear(16, 16)), by_hand, Layer(penalized)]

    same_as_plain(cores, maker(layers), but=3)


class Logged(Function):
    "Its backward pass is `fn(grad, runs)`, after one more run has been counted."

    @staticmethod
    def forward(ctx, x, fn, runs):
        ctx.fn, ctx.runs = fn, runs
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.runs.append(None)
        return ctx.fn(grad, len(ctx.runs)), None, None


def logged(fn):
    return Layer(lambda self, x: Logged.apply(x, fn, self.runs))


BACKWARDS = {
    "a branch": lambda grad, runs: (grad * 2).neg() if runs > 5 else (grad * 2).abs(),
    "a read": lambda grad, runs: grad / grad.abs().max().item() / 100,
    "through NumPy": lambda grad, runs: torch.from_numpy(np.tanh(grad.cpu().numpy())).to(grad.device),
}


@on(1)
@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_whose_python_matters(cores, name):
    def same(grad, runs):
        return grad

    same_as_plain(cores, maker(lambda: [logged(same), logged(BACKWARDS[name]), logged(same)]), but=3)


@on(1)
def test_an_error_in_a_backward_reaches_the_user_and_leaves_no_thread(cores):
    def fails(grad, runs):
        if runs == 4:
            raise ValueError("in the backward pass")
        return grad

    def fit_twice(learn):
        import threading

        with pytest.raises(ValueError, match="in the backward pass"):
            learn.fit(1)
        learn.fit(1)
        return [thread.name for thread in threading.enumerate() if thread.name.endswith("(_run)")]

    make = maker(lambda: [checkpointed(True, logged(fails), block())])
    fit_twice(plain := make(1))
    assert (learn := make(cores)).xla_run(fit_twice, num_cores=cores) == []
    assert runs(learn) == runs(plain) == [0, 14] and learn.xla_report().replayed >= 10
