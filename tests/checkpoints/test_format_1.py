"""Folders of format 1 go on. Commit be436d4 wrote those in `format_1/` on two cores:

| Folder | Call |
| --- | --- |
| `unfinished` | `frozen(2).xla_fit_one_cycle(3, cbs=trackers())`, stopped after step 2 of epoch 1 |
| `finished` | `learner(2, splitter=halves).xla_fine_tune(1)` |
"""

import json
import shutil

from sessions import *

STORED = Path(__file__).with_name("format_1")


def frozen(cores, **kwargs):
    (learn := learner(cores, splitter=halves, **kwargs)).freeze()
    return learn


def trackers():
    return [SaveModelCallback(), CSVLogger()]


@on(2, full=(1, "2 spmd"))
def test_an_unfinished_run_goes_on(cores, capsys):
    Path("plain").mkdir()
    (plain := frozen(1, path="plain")).fit_one_cycle(3, cbs=trackers())
    shutil.copytree(STORED / "unfinished", RUN)
    frozen(cores, seed=1).xla_fit_one_cycle(
        3, cbs=[*trackers(), StopAt(1, 4), XLAResume("run", 0, 1e6)], num_cores=cores
    )
    assert "Going on from step 2 of epoch 1" in capsys.readouterr().out
    assert {json.loads(path.read_text())["format"] for path in RUN.glob("*.json")} == {2}
    (learn := frozen(cores, seed=2)).xla_fit_one_cycle(3, cbs=[*trackers(), XLAResume("run")], num_cores=cores)
    assert_same_training(learn, plain)
    logs = [pd.read_csv(path).drop(columns="time") for path in ("history.csv", "plain/history.csv")]
    pd.testing.assert_frame_equal(*logs, atol=1e-4)


def test_a_finished_run_is_loaded(cores, capsys):
    (plain := learner(splitter=halves)).fine_tune(1)
    learn = learner(cores, splitter=halves, seed=1)
    learn.xla_fine_tune(1, cbs=XLAResume("run", read_from=STORED / "finished"), num_cores=cores)
    assert_same_training(learn, plain)
    assert "nothing is trained" in capsys.readouterr().out


def test_it_is_held_to_what_it_has(cores):
    shutil.copytree(STORED / "unfinished", RUN)
    before = files(".")
    assert "epochs is 3 there, and 4 here" in failure(frozen(cores), cores, 4, cbs=XLAResume("run"))
    learn = frozen(cores, opt_func=partial(Adam, eps=0.1))
    assert "`eps` of the optimizer is 1e-05 there, and 0.1 here" in failure(learn, cores, 3, cbs=XLAResume("run"))
    assert files(".") == before
