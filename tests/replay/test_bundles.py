"""Small tensors enter and leave a replayed graph as one, and the learner cannot tell."""

from helpers import *

LONG = dict(train=16 * BS, valid=8)


def deep(layers=3):
    return mlp(*(layer for _ in range(layers) for layer in (nn.LayerNorm(16), nn.Linear(16, 16))))


@on(1, "2 spmd")
@pytest.mark.parametrize("opt", [Adam, partial(OptimWrapper, opt=torch.optim.AdamW)], ids=["fastai's", "PyTorch's"])
@full
def test_a_graphs_results_do_not_grow_with_the_layers(cores, opt):
    def sizes_of_last_results(learn):
        counts = []

        def around(inputs, run):
            outputs = run()
            counts.append(sorted(t.numel() for t in outputs))
            return outputs

        fit_around_graphs(learn, around)
        return counts[-1]

    learners = [learner(model=partial(deep, layers), opt_func=opt) for layers in (1, 4)]
    few, many = (learn.xla_run(sizes_of_last_results, num_cores=cores) for learn in learners)
    weights = sum(p.numel() for p in learners[1].model.parameters())
    assert few[:-2] == many[:-2] and many[-2:] == [weights, 2 * weights]


class Noting(Callback):
    "Reads a weight at `steps`, by a name that does not give it away."

    run_valid = False

    def __init__(self, weight, steps):
        self.weight, self.steps, self.seen = weight, steps, []

    def after_batch(self):
        if self.train_iter in self.steps:
            self.seen.append(self.weight.sum().item())


@on(1, 2, "2 spmd", full=["2 processes"])
@pytest.mark.filterwarnings("ignore:Every step waits")
@pytest.mark.parametrize("steps, bundled", [(range(3, 32, 9), True), (range(32), False)], ids=["seldom", "always"])
def test_one_core_reads_a_weight_between_steps(cores, steps, bundled):
    def fit(learn):
        learn.fit(2)
        return bool(learn._xla_step.replayer.live.bundle_of)

    plain, learn = learner(1, deep, LONG), learner(cores, deep, LONG)
    theirs, ours = (Noting(each.model[0].bias, steps) for each in (plain, learn))
    plain.fit(2, cbs=theirs)
    assert learn.xla_run(fit, master_cbs=ours, num_cores=cores) == bundled
    assert_same_training(learn, plain)
    assert ours.seen == pytest.approx(theirs.seen, abs=1e-4) and learn.xla_report().replayed >= 29


class Clamping(Callback):
    run_valid = False

    def after_batch(self):
        self.model[0].bias.data.clamp_(-0.05, 0.05)


@on(1)
def test_a_callback_that_changes_the_weights_after_each_step_costs_no_second_graph(cores):
    plain, learn = (learner(1, deep, LONG, cbs=Clamping()) for _ in range(2))
    plain.fit(2)
    learn.xla_fit(2, num_cores=cores)
    assert_same_training(learn, plain)
    assert learn.xla_report().replayed == learn.xla_report().steps - 2  # the first of training and of validation


class Turns(Module):
    "Two layers that are alike take turns, so their steps make the same calls on other tensors."

    def __init__(self):
        self.counts, self.steps = [torch.zeros(16), torch.ones(16)], 0

    def forward(self, x):
        self.steps += self.training
        count = self.counts[self.steps % 2]
        return x + (count.mul_(0.9).add_(0.05) if self.training else count)


@on(1, 2, "2 spmd")
def test_state_that_takes_turns_in_one_graph(cores):
    make = partial(learner, model=lambda: mlp(Turns(), Turns()), dls=LONG)
    learn = both(cores, "fit", 2, make=make)
    assert_close(learn.model[1].counts, [torch.full((16,), 0.5 + sign * 0.5 * 0.9**16) for sign in (-1, 1)])
    assert learn.xla_report().replayed >= 26


class PerRow(Module):
    "Its state has the batch's rows, which SPMD would split among the cores."

    def __init__(self):
        self.register_buffer("last", torch.zeros(BS, 16))

    def forward(self, x):
        if not self.training:
            return x
        out = x + self.last
        self.last.lerp_(x.detach(), 0.5)
        return out


@on("2 spmd")
def test_a_bundle_stays_whole_on_every_core(cores):
    report = both(cores, "fit", 2, make=partial(learner, model=lambda: mlp(PerRow(), PerRow()), dls=LONG)).xla_report()
    assert report.replayed >= report.steps - 2 and not report.notes, report


@on(1)
def test_an_interrupted_pass_leaves_the_weights_of_its_last_step(cores):
    class Stop(Callback):
        def before_batch(self):
            if self.train_iter == 11:
                raise CancelFitException

    both(cores, "fit", 1, make=lambda n: learner(n, deep, LONG, cbs=Stop()))
