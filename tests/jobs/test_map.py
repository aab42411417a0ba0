"""`xla_map` gives what a loop over plain fastai gives, and a job that fails costs no other.

The tests are in the layout of one core, whose warm worker is also the first of a map's.
"""

import signal
import threading
from types import SimpleNamespace

import cloudpickle
import psutil
from helpers import *

from fastai_xla import calls
from fastai_xla.tpu import hardware, variables

pytestmark = [on(1), pytest.mark.usefixtures("cores")]
two = partial(xla_map, num_cores=2)


class Where(Callback):
    def after_pred(self):
        self.device = self.pred.device.type


def meet(item, others=(0, 1)):
    "Returns once those jobs are all running."
    Path(f"running {item}").touch()
    wait_until(lambda: all(Path(f"running {other}").exists() for other in others), 60)


def test_jobs_that_differ_equal_plain_fastai(capsys):
    class Own(Learner):
        def fit(self, *args, **kwargs):
            self.fits = getattr(self, "fits", 0) + 1
            super().fit(*args, **kwargs)

    def job(k, prefix=""):
        learn = learner(
            model=[mlp, lambda: mlp(nn.Tanh(), nn.BatchNorm1d(16)), wide][k], dls=dict(train=100 + 32 * k), seed=k
        )
        learn = Own(learn.dls, learn.model, learn.loss_func, metrics=accuracy, cbs=Where())
        getattr(learn, f"{prefix if k == 1 else ''}fit_one_cycle")(k + 1, 1e-2)
        rows = deepcopy((learn.recorder.values, learn.recorder.lrs))
        on_cpu = learn.model.eval()(torch.ones(2, 64)).detach()
        return learn, learn.get_preds(), on_cpu, rows

    found = two(partial(job, prefix="xla_"), range(3))
    printed = capsys.readouterr().out
    for k, (learn, preds, on_cpu, rows) in enumerate(found):
        plain, *wanted, plain_rows = job(k)
        assert type(learn) is Own and learn.fits == 1 and learn.where.device == "xla" and rows[1] == plain_rows[1]
        assert_close([preds, on_cpu, numbers(rows[0])], [*wanted, numbers(plain_rows[0])], **WEIGHTS)
        assert_close(learn.opt.state_dict(), plain.opt.state_dict(), **WEIGHTS)
        assert learn.xla_report() is found.reports[k] and found.reports[k].steps == (k + 1) * (6 + k) + 3
        assert len(re.findall(rf"\[job {k}: {k}\] epoch \d  train_loss .* accuracy 0\.\d+  time", printed)) == k + 1
        for each in (learn, plain):  # it trains on, in the notebook
            each.fit(1)
        assert_same_training(learn, plain)
    assert found.reports[2].replayed > 10 and "\r" not in printed and type(copy(found)) is list


def test_a_free_core_takes_the_next_item():
    def job(k):
        if k == 0:
            wait_until(Path("last").exists, 60)
        Path("last" if k == 3 else "other").touch()
        return os.getpid()

    first, *others = two(job, range(4))
    assert len(set(others)) == 1 and first not in others
    assert xla_map(lambda k: (k, os.getpid()), iter("ab"), num_cores=1) == [("a", first), ("b", first)]


def test_each_job_draws_its_own_numbers_unless_it_is_seeded():
    dls, model = loaders(train=96), mlp(nn.Dropout(0.5))

    class FirstBatch(Callback):
        def before_batch(self):
            vars(self).setdefault("first", self.y.tolist())

    def job(seed):
        if seed:
            set_seed(seed)
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        learn = Learner(dls, deepcopy(model), CrossEntropyLossFlat(), cbs=FirstBatch())
        learn.fit(1)
        return *draws, str(learn.first_batch.first), learn.model[0].weight.sum().item()

    first, seeded, second, again = two(job, [None, 1, None, 1])
    assert seeded == again and all(a != b for a, b in zip(first, second, strict=True))
    assert two(lambda _: random.random(), [0]) != two(lambda _: random.random(), [0])


def test_large_data_is_neither_copied_for_a_job_nor_sent_back():
    x, y = digits()
    dls = loaders(data=(x.repeat(150, 1), y.repeat(150)), train=64)

    def job(_):
        learn = Learner(dls, mlp(), CrossEntropyLossFlat())
        learn.fit(1)
        address = dls.train.dataset.tensors[0].data_ptr()
        region = next(m for m in psutil.Process().memory_maps(grouped=False) if address < int(m.addr.split("-")[1], 16))
        return learn, region.path, region.anonymous

    for learn, path, copied in two(job, range(2)):
        assert "arena" in path and copied < 2**20 and learn.dls.train.dataset is dls.train.dataset
        assert len(learn.recorder.losses) == 2 and learn.dls is not dls


def test_copies_of_one_learner_share_nothing_but_data():
    base = learner(dls=dict(train=64))
    before = deepcopy(base)
    first, second = two(lambda lr: base.fit(1, lr) or base, [1e-2, 1e-1])
    assert_same_weights(base, before, 0)
    hooks = [learn.model[1]._forward_hooks for learn in (base, first, second)]
    assert len(set(map(id, hooks))) == 3 and (first.recorder.lrs, second.recorder.lrs) == ([1e-2] * 2, [1e-1] * 2)
    with pytest.warns(UserWarning, match=r"own copies of `items\[0\]`"):
        kept = two(lambda learn: learn.fit(1), [base]).conflicts["items[0]"][0]
    assert_same_training(kept, first)


def test_what_jobs_write_in_variables_comes_back():
    oof, rows, frame = np.full(6, np.nan), torch.zeros(3, 2), pd.DataFrame({"fold": [0, 1, 2] * 2})
    scores, by_fold, log, total, calls = [9], {}, SimpleNamespace(seen=set()), np.zeros(2), 0

    def job(k):
        nonlocal calls
        oof[2 * k : 2 * k + 2], rows[k], by_fold[k], calls = k, k + 1, [k], calls + 1
        frame.loc[frame.fold == k, "oof"] = k / 2
        total[:] += k + 1
        scores.append(k)
        log.seen.add(k)

    with pytest.warns(UserWarning, match="own copies of `calls`, `total`"):
        conflicts = two(job, range(3)).conflicts
    assert (oof.tolist(), rows[:, 1].tolist(), frame.oof.tolist()) == ([0, 0, 1, 1, 2, 2], [1, 2, 3], [0, 0.5, 1] * 2)
    assert (scores, by_fold, log.seen) == ([9, 0, 1, 2], {0: [0], 1: [1], 2: [2]}, {0, 1, 2})
    assert (total.tolist(), calls, sum(conflicts["total"].values()).tolist()) == ([0, 0], 0, [6, 6])


def test_failed_and_killed_jobs_cost_no_other():
    def job(item):
        if item == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if item == "waits":  # and keeps the worker that the other tests share
            wait_until(Path("last").exists, 90)
        Path(item).touch()
        learn = learner(dls=dict(train=64), loss_func=(lambda *_: 1 / 0) if item == "typo" else None)
        learn.fit(1)
        return {"lock": threading.Lock()} if item == "lock" else learn

    with pytest.raises(XLAWorkerError, match="^3 of 5 jobs did not finish") as raised:
        two(job, ["waits", "typo", "lock", "killed", "last"])
    error, plain = raised.value, job("plain")
    assert "item 'typo': Core 1 failed with ZeroDivisionError" in str(error) and "1 / 0" in error.traceback
    assert "item 'killed': The worker of core 1 was killed by SIGKILL" in str(error)
    assert "`result['lock']` (a lock) cannot be sent back" in str(error.failures[2])
    assert list(error.results) == [0, 4] and xla_map.finished is error.results
    for learn in error.results.values():
        assert_same_training(learn, plain)


def test_two_jobs_never_load_each_others_weights(capsys):
    class InStep(Callback):
        order = SaveModelCallback.order + 1

        def after_epoch(self):  # both have saved before either loads
            if self.epoch == 1 and self.seed is not None:
                meet(self.seed)

    def job(k, together=True):
        learn, in_step = learner(seed=k, dls=dict(train=64)), InStep()
        in_step.seed = k if together else None
        if k == 2:
            learn.load("model")
        learn.fit(2, cbs=[SaveModelCallback(), in_step, logger := CSVLogger()])
        torch.save(k, "own.pt")
        return learn, torch.load("own.pt"), pd.read_csv(logger.fname).valid_loss.tolist()

    with pytest.raises(XLAWorkerError, match=r"(?s)item 2: .*Job \d has written models/model.pth") as raised:
        two(job, range(3))
    assert len(os.listdir("models")) == 2 and "so this job's file is model-job" in capsys.readouterr().out
    for k, (learn, own, logged) in raised.value.results.items():
        plain, _, wanted = job(k, together=False)
        assert_same_weights(learn, plain)
        assert own == k and logged == pytest.approx(wanted, abs=1e-4)
    assert len(raised.value.results) == 2


def test_the_same_cell_goes_on_after_a_time_limit():
    def job(k, stop_after=None, name=None, resumes=True, fits=(2, 1)):
        learn, stopped = learner(seed=k, dls=dict(train=96)), []
        for epochs in fits:
            resume = XLAResume(name or f"fold{k}-{epochs * k}", stop_after=stop_after)  # one name, or one for each fit
            learn.fit_one_cycle(epochs, cbs=[SaveModelCallback(), *[resume] * resumes])
            stopped.append(resume.stopped)
        return learn, stopped

    assert [stopped for _, stopped in two(partial(job, stop_after=0), range(2))] == [[True, True]] * 2
    for _ in ("going on", "finished"):
        found = two(job, range(2))
        for k, (learn, stopped) in enumerate(found):
            assert_same_weights(learn, job(k, resumes=False)[0])
            assert stopped == [False, False]
    assert [report.steps for report in found.reports] == [0, 0]
    with pytest.raises(XLAWorkerError, match="^1 of 2 jobs .*\n.*a name of its own"):
        two(partial(job, name="same", fits=[1]), range(2))


def test_stop_after_counts_the_wait_for_a_core():
    def job(k):
        if k == 0:
            return time.sleep(2)
        learner(dls=dict(train=96)).fit(1, cbs=(resume := XLAResume("late", stop_after=2)))
        return resume.stopped

    assert xla_map(job, range(2), num_cores=1) == [None, True]


def test_other_methods_run_on_the_jobs_core():
    def job(_):
        learn = learner(cbs=Where(), dls=dict(train=96)).to_xla()
        with pytest.raises(ValueError, match="has one core"):
            learn.xla_fit(1, num_cores=2)
        with pytest.raises(RuntimeError, match="cannot be used inside"):
            xla_map(print, [0])
        learn.xla_lr_find(num_it=12, show_plot=False, suggest_funcs=None)
        Learner.fit(learn, 1)
        torch.save(learn, "whole.pkl", cloudpickle)
        loaded = load_learner("whole.pkl")
        loaded.where.device = None
        return loaded.validate(), learn.xla_validate(), loaded.where.device, learn.xla_report().steps

    ((loaded, own, device, steps),) = xla_map(job, [0], num_cores=1)
    assert loaded == own and device == "xla" and steps > 12


def test_a_terminal_gets_one_table(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    monkeypatch.setenv("COLUMNS", "200")
    two(lambda item: print("said") or learner(dls=dict(train=64)).fit(2), ["a", "b"])
    screen = []
    for erased, line in re.findall(r"(?:\x1b\[(\d+)F\x1b\[J)?(.*)\n", terminal.getvalue()):
        screen = [*screen[: len(screen) - int(erased or 0)], line]
    assert sorted(screen[1:3]) == ["[job 0: 'a'] said", "[job 1: 'b'] said"] and len(screen) == 6
    assert " ".join(screen[3].split()[:8]) == "job item state epoch train_loss valid_loss accuracy time"
    assert [line.split()[:4] for line in screen[4:]] == [["0", "'a'", "done", "1"], ["1", "'b'", "done", "1"]]


def test_an_interrupt_keeps_the_finished_results():
    notebook = os.getpid()

    def job(k):
        if k == 0:
            wait_until(Path("the third").exists, 60)
            return "first"
        if k >= 2:
            Path("the third").touch()
            if k == 3:
                os.kill(notebook, signal.SIGINT)
            time.sleep(600)
        return "second"

    with pytest.raises(KeyboardInterrupt) as raised:
        two(job, range(5))
    assert raised.value.results == xla_map.finished == {0: "first", 1: "second"}
    assert not calls.warm.pools and not descendants()


def test_each_job_gets_a_chip_of_its_own(monkeypatch):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.delenv("TPU_VISIBLE_CHIPS", raising=False)
    monkeypatch.setattr(variables, "tpu_chips", lambda: ["v5e"] * 8)
    kaggle = hardware.Hardware("TPU", "TPU v5e-8", 8, 1)

    def chips(cores):
        return [
            (variables.worker_env(kaggle, 1) | own)["TPU_VISIBLE_CHIPS"]
            for own in variables.separate_cores(kaggle, cores)
        ]

    assert chips(8) == list("01234567") and chips(1) == ["0"]
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2,5")
    assert chips(8) == ["2", "5"]
