"""An ordinary exception keeps the workers and their compiled graphs, if the cores are still in step."""

from helpers import *

from fastai_xla import calls


def fit_and_count(learn):
    before = counts().compiles
    learn.fit(1)
    return os.getpid(), counts().compiles - before


def typo(*args):
    return undefined_name


@on(1, 2, "2 spmd", full=["2 processes", 8])
def test_a_typo_costs_no_start_and_no_compile(cores):
    worker, _ = learner(cores).xla_run(fit_and_count, num_cores=cores)
    makers = [
        lambda: learner(cores, lambda: mlp(Lambda(typo))),
        lambda: learner(cores, loss_func=typo),
        lambda: learner(cores, metrics=typo),
        lambda: learner(cores, cbs=Callback(before_step=typo)),
        lambda: learner(cores, cbs=Callback(after_epoch=typo)),
        lambda: learner(cores, cbs=Callback(after_batch=lambda cb: cb.iter == 3 and rank() == 0 and typo())),
    ]
    for make in makers:
        with pytest.raises(XLAWorkerError, match="NameError"):
            make().xla_fit(1, num_cores=cores)
        learn, plain = learner(cores), learner()
        plain.fit(1)
        assert learn.xla_run(fit_and_count, num_cores=cores) == (worker, 0)
        assert_same_training(learn, plain)


@on(2, full=[1, "2 processes", "2 spmd"])
def test_a_refused_checkpoint_keeps_the_workers(cores):
    learner(cores).xla_fit(1, cbs=XLAResume("run"), num_cores=cores)
    pool = calls.warm.pool
    with pytest.raises(XLAWorkerError, match="another experiment"):
        learner(cores).xla_fit(2, cbs=XLAResume("run"), num_cores=cores)
    both(cores, "fit", 1)
    assert calls.warm.pool is pool


@on(1)
@full
def test_a_mode_that_is_left_on_stops_the_workers(cores):
    def leave_gradients_off(learn):
        torch.set_grad_enabled(False)
        typo()

    with pytest.raises(XLAWorkerError, match="NameError"):
        learner().xla_run(leave_gradients_off, num_cores=cores)
    assert not descendants()


@on("2 processes", 2)
@full
def test_a_collective_that_one_core_never_joins_stops_the_workers(cores):
    def one_fails(learn):
        import torch_xla.core.xla_model as xm

        if rank():
            typo()
        xm.all_reduce(xm.REDUCE_SUM, torch.ones(2, device=learn.dls.device))

    with pytest.raises(XLAWorkerError, match="Core 1 failed with NameError"):
        learner(cores).xla_run(one_fails, num_cores=cores)
    assert not descendants()


@on(2)
def test_a_new_learner_inside_a_call_is_refused_with_a_pointer(cores):
    for train in (lambda: learner().fit(1), lambda: learner().to_xla(), lambda: learner().xla_fit(1)):
        with pytest.raises(XLAWorkerError, match=r"(?s)^Core \d failed with RuntimeError.*`xla_map`"):
            learner(cores).xla_run(lambda learn, train: train(), train, num_cores=cores)
