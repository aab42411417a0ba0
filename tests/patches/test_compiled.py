"""Models and functions that `torch.compile`, TorchScript or inference mode has wrapped."""

from helpers import *

compiled = partial(torch.compile, backend="eager")  # the default would have plain fastai wait for a C++ compiler


def bent(x):
    return F.elu(x) * 2


class Probing(Callback):
    "Calls the model outside a step."

    @torch.inference_mode()
    def after_epoch(self):
        self.sum = self.model(one_param(self.model).new_ones(1, 64)).sum().item()


class Teacher(Module):
    def __init__(self):
        self.layer = nn.Linear(16, 16).requires_grad_(False)

    def forward(self, x):
        with torch.inference_mode():
            hint = self.layer(x).relu_()[:, :1]
        return x + hint


def branch(x):
    return torch.cond(x.new_ones(()) > 0, bent, torch.sin, (x,))


def with_compiled_forward(model):
    model.forward = compiled(model.forward)
    return model


WRAPPED = {
    "inference": lambda: dict(model=lambda: mlp(Teacher()), cbs=Probing),
    "model": lambda: dict(model=lambda: compiled(mlp()), cbs=Probing),
    "function": lambda: dict(model=lambda: mlp(Lambda(compiled(bent)))),
    "forward": lambda: dict(model=lambda: with_compiled_forward(mlp())),
    "loss": lambda: dict(loss_func=compiled(lambda pred, y: F.cross_entropy(pred, y), fullgraph=True)),
    "script": lambda: dict(model=lambda: mlp(Lambda(torch.jit.script(bent)))),
}


@on(2, full=[1, "2 processes"])
@pytest.mark.parametrize("name", WRAPPED)
def test_it_runs_as_its_python_and_is_replayed(cores, name):
    report = both(cores, "fit", 3, make=lambda cores: learner(cores, **WRAPPED[name]())).xla_report()
    assert report.replayed >= 0.8 * report.steps and not report.traced_because, report


@on(1)
def test_a_conditional(cores):
    (plain := learner(model=lambda: mlp(Lambda(bent)))).fit(1)
    (learn := learner(model=lambda: mlp(Lambda(branch)))).xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)


@on(1)
def test_a_call_in_inference_mode(cores):
    def predict(learn):
        with torch.inference_mode():
            return learn.get_preds()

    learn = both(cores, "fit", 1)
    with torch.inference_mode():
        found = learn.xla_get_preds(num_cores=cores), learn.xla_run(predict, num_cores=cores)
    assert_close(found, (learn.get_preds(),) * 2)
    learn.fit(1)
    assert learn.opt.state[learn.model[0].weight]["step"] == 12


@on(1)
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_that_is_made_on_the_workers(cores, traced):
    class Bending(Callback):
        def before_fit(self):
            self.bend = torch.jit.trace(torch.sin, torch.ones(1)) if traced else torch.jit.script(bent)

        def after_pred(self):
            self.learn.pred = self.bend(self.pred)

        def after_fit(self):
            del self.bend

    report = both(cores, "fit", 2, make=partial(learner, cbs=Bending)).xla_report()
    assert ("TorchScript runs at" in " ".join(report.traced_because)) == traced == (not report.replayed), report


def test_a_scripted_model_is_refused_with_its_remedy():
    with pytest.raises(pickle.PicklingError, match=r"`learn.model.* Use it as it was before `torch.jit`"):
        learner(model=lambda: torch.jit.script(mlp())).xla_fit(1)
