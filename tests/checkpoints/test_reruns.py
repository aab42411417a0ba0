"""A rerun goes on only from its own experiment, and each fit of a learner is a fit of its own."""

import shutil

import test_identity
from sessions import *

WAYS_ON = ("another name", "delete that folder", "`strict=False`")


def stop(learn, cores, *cbs, at=(1, 2), **options):
    learn.xla_fit_one_cycle(2, cbs=[*cbs, StopAt(*at), XLAResume("run", 0, 1e6)], num_cores=cores, **options)
    return learn


def split_by(cores, valid):
    order = [*sorted(set(range(210)) - set(valid)), *valid]
    return learner(cores, dls=dict(train=140, data=[column[order] for column in digits()]))


def test_another_fold_is_refused(cores):
    split_by(cores, range(70)).xla_fit_one_cycle(1, cbs=XLAResume("run"), num_cores=cores)
    before = files(".")
    for valid, needs_seed in (range(70, 140), False), (random.Random(0).sample(range(210), 70), True):
        learn = split_by(cores, valid)
        error = failure(learn, cores, 1, cbs=XLAResume("run"))
        assert all(words in error for words in ("the training data differs", "the validation data differs", *WAYS_ON))
        assert ("`seed`" in error) == needs_seed
        assert_same_weights(learn, learner(), 0)
    assert files(".") == before


@on(2, full=("2 spmd",))
@pytest.mark.parametrize("opt_func", [Adam, *in_full(partial(OptimWrapper, opt=torch.optim.AdamW))])
def test_without_strict_the_present_settings_hold(cores, opt_func, capsys):
    def change(cb):
        if (cb.epoch, cb.iter, cb.training) == (1, 2, True):
            cb.opt.set_hyper("eps", 0.1)
            cb.learn.loss_func.func.label_smoothing = 0.3

    def changed(**kwargs):
        loss = CrossEntropyLossFlat(label_smoothing=0.3)
        return learner(cores, opt_func=partial(opt_func, eps=0.1), loss_func=loss, **kwargs)

    (plain := learner(opt_func=opt_func)).fit_one_cycle(2, cbs=Callback(before_batch=change))
    stop(learner(cores, opt_func=opt_func), cores)
    assert "`eps` of the optimizer is" in failure(changed(), cores, 2, cbs=XLAResume("run"))
    changed(seed=1).xla_fit_one_cycle(2, cbs=[StopAt(1, 4), XLAResume("run", 0, 1e6, strict=False)], num_cores=cores)
    assert "goes on although `label_smoothing` of the loss is 0.0 there, and 0.3 here" in capsys.readouterr().out
    (learn := changed(seed=2)).xla_fit_one_cycle(2, cbs=XLAResume("run"), num_cores=cores)  # it is now this experiment
    assert_same_training(learn, plain)


def test_without_strict_a_finished_fit_takes_more_epochs(cores):
    (plain := learner()).fit(2)
    learner(cores).xla_fit(1, cbs=XLAResume("run"), num_cores=cores)
    (learn := learner(cores, seed=1)).xla_fit(2, cbs=XLAResume("run", strict=False), num_cores=cores)
    assert_same_training(learn, plain)


def test_each_fit_of_a_learner_is_its_own(cores, capsys):
    plain = learner()
    plain.fit_one_cycle(1)
    plain.fit(1)
    plain.fit(1)

    def session(seed, *stops):
        learn = learner(cores, cbs=XLAResume("run", 0, 1e6), seed=seed)
        learn.xla_fit_one_cycle(1, num_cores=cores)
        learn.xla_fit(1, num_cores=cores)
        learn.xla_fit(1, cbs=stops, num_cores=cores)
        return learn

    session(0, StopAt(0, 2))
    assert position(RUN / "fit2") == (0, 1, 0, True) and position(RUN / "fit3") == (0, 0, 2, False)
    assert_same_training(session(1), plain)
    assert capsys.readouterr().out.count("nothing is trained") == 2


def test_training_since_is_not_discarded(cores):
    learner(cores).xla_fit_one_cycle(1, cbs=XLAResume("run"), num_cores=cores)
    (learn := learner(cores)).xla_fit(1, num_cores=cores)
    trained = deepcopy(learn.model.state_dict())
    assert "has had training that the checkpoint lacks" in failure(learn, cores, 1, cbs=XLAResume("run"))
    assert_close(learn.model.state_dict(), trained, rtol=0, atol=0)


class Anneals(Callback):
    def after_epoch(self):
        self.model[1].negative_slope += 0.25


def test_a_setting_that_training_changes_is_no_other_experiment(cores):
    make = partial(learner, model=lambda: mlp(nn.LeakyReLU(0.25)), cbs=Anneals)
    (plain := make()).fit_one_cycle(2)
    same = stop(make(cores), cores)
    shutil.copytree(RUN, "models/copy")
    for learn, name in (same, "run"), (make(cores, seed=1), "copy"):
        learn.xla_fit_one_cycle(2, cbs=XLAResume(name), num_cores=cores)
        assert_same_training(learn, plain)


def test_a_second_live_run_is_refused(cores):
    RUN.mkdir(parents=True)
    (live := folder.Folder(RUN.resolve(), None)).claim()
    before = files(".")
    assert f"is using {RUN.resolve()} (process {os.getpid()}" in failure(learner(cores), cores, 1, cbs=XLAResume("run"))
    assert files(".") == before
    live.lock.release()
    holds = Callback(after_epoch=lambda cb: Path("held").write_text(str(len(list(RUN.glob("*.lock"))))))
    learner(cores).xla_fit(1, cbs=[XLAResume("run"), holds], num_cores=cores)
    assert Path("held").read_text() == "1" and not list(RUN.glob("*.lock"))


def test_a_damaged_copy_of_the_best_model(cores, capsys):
    (plain := learner(path="plain")).fit_one_cycle(2, cbs=SaveModelCallback())
    stop(learner(cores), cores, SaveModelCallback())
    os.truncate(next(RUN.glob("*.best")), 100)
    Path("models/model.pth").unlink()
    (learn := learner(cores, seed=1)).xla_fit_one_cycle(2, cbs=[SaveModelCallback(), XLAResume("run")], num_cores=cores)
    assert_same_training(learn, plain)
    assert "the best model so far is lost" in capsys.readouterr().out


def test_a_checkpoint_writes_only_the_new_losses(cores):
    def after_steps(name, steps):
        "The bytes that are written for an epoch after that many steps."

        class Long(Callback):
            order = Recorder.order + 1

            def before_train(self):
                if not self.epoch:
                    self.recorder.lrs.extend([0.1] * steps)
                    self.recorder.losses.extend([torch.tensor(0.1)] * steps)

        learner(cores).xla_fit_one_cycle(2, cbs=[XLAResume(name), Long()], num_cores=cores)
        path = Path("models", name)
        last, earlier = (folder._read_manifest(path / f"{number}.json") for number in folder._numbers(path))
        sizes = [{name: int(found.split()[0]) for name, found in m.files.items()} for m in (last, earlier)]
        return sum(sizes[0].values()) - sizes[1]["0.steps"]

    assert after_steps("long", 5000) < after_steps("short", 0) + 500


class Table(Module):
    "128 MiB of weights, of which a step reads one row."

    def __init__(self, value):
        self.rows = nn.Parameter(torch.full((2**19, 64), value), requires_grad=False)

    def forward(self, x):
        return x + self.rows[0]


@on(1)
@pytest.mark.full
def test_large_frozen_weights_are_digests(cores, capsys):
    def make(value=0.5, **kwargs):
        return learner(cores, lambda: nn.Sequential(Table(value), *mlp()), splitter=trainable_params, **kwargs)

    (plain := make(path="plain")).fit_one_cycle(2, cbs=SaveModelCallback())
    stop(make(), cores, SaveModelCallback())
    assert sum(map(len, files(RUN).values())) < 2**20 and "frozen weights are not saved" in capsys.readouterr().out
    Path("models/model.pth").unlink()
    error = failure(make(0.25), cores, 2, cbs=[SaveModelCallback(), XLAResume("run")])
    assert "the frozen `0.rows` is not the one that the run began with" in error
    (learn := make(seed=1)).xla_fit_one_cycle(2, cbs=[SaveModelCallback(), XLAResume("run")], num_cores=cores)
    assert_same_training(learn, plain)
    assert sum(map(len, files(RUN).values())) < 2**20
    assert_same_weights(
        make(seed=2).load("run/frozen", strict=False, with_opt=False).load("run/model", strict=False), plain
    )


@full
@on(1)
def test_save_frozen(cores):
    def fit(value):
        learn = learner(cores, lambda: nn.Sequential(Table(value), *mlp()))
        learn.xla_fit(1, cbs=XLAResume("run", save_frozen=True), num_cores=cores)
        return learn

    assert_same_weights(fit(0.5), fit(0.25), 0)


class Prints(Callback):
    def after_epoch(self):
        print(self.epoch, self.recorder.log)


@on("2 spmd")
@pytest.mark.full
def test_the_other_engine_and_a_logger_added(cores):
    def make(cores, **kwargs):
        learn = learner(cores, lambda: mlp(nn.BatchNorm1d(16)), opt_func=partial(SGD, mom=0.9), **kwargs)
        learn.recorder.train_metrics = True
        return learn.add_cbs([GradientAccumulation(4 * BS), GradientClip(0.5)])

    (plain := make(1)).fit_one_cycle(2)
    stop(make(cores), cores, at=(0, 3))
    stop(make(cores, seed=1), cores, Prints(), at=(1, 3), spmd=False)
    (learn := make(cores, seed=2)).xla_fit_one_cycle(2, cbs=[XLAResume("run"), CSVLogger()], num_cores=cores)
    assert_same_training(learn, plain)


@full
@on("2 chosen")
@pytest.mark.parametrize("name", ["images", "tabular", "texts", "lora"])
def test_applications_go_on(cores, name, capsys):
    test_identity.write_images("data")
    first = (make := getattr(test_identity, name))()
    for learn in (first, first, make()):
        learn.xla_fit_one_cycle(9, cbs=XLAResume("run", stop_after=0), num_cores=cores)
    assert len(learn.recorder.losses) == 3 and "XLAResume`" not in capsys.readouterr().out
