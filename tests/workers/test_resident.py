"""With `shard=True` the weights stay on the cores between calls, and no change to one is missed."""

from itertools import pairwise

from helpers import *

ON_CORES = dict(num_cores=2, shard=True)


def make(cores):
    "Two of its large weights are equal at first, and a third is frozen."
    learn = learner(cores, lambda: mlp(*(nn.Linear(a, b) for a, b in pairwise([16, *[256] * 4, 16]))), opt_func=SGD)
    learn.model[3].load_state_dict(learn.model[2].state_dict())
    learn.model[4].weight.requires_grad_(False)
    return learn


def uploaded():
    import torch_xla.debug.metrics as met

    return met.metric_data("OutboundData")[1]


def look(learn):
    "Inside a call, the bytes that the process has uploaded so far, and the weights as the cores have them."
    return uploaded(), {name: t.cpu() for name, t in learn.model.state_dict().items()}


def fit(learn):
    learn.fit(1)
    return uploaded()


@on("2 spmd")
def test_a_call_uploads_only_the_weights_that_have_changed(cores):
    plain, learn = make(1), make(cores)
    size = learn.model[2].weight.nbytes
    learn.xla_run(noop, **ON_CORES)
    for edited in 2, 4:
        plain.fit(1)
        before, report = learn.xla_run(fit, **ON_CORES), learn.xla_report()
        same, _ = learn.xla_run(look, **ON_CORES)
        for each in plain, learn:
            each.model[edited].weight.data[5, 7] += 1
        after, weights = learn.xla_run(look, **ON_CORES)
        assert same - before < size / 10 and size <= after - same < 1.1 * size
        assert_close(weights, learn.model.state_dict(), rtol=0, atol=0)
        assert_same_weights(learn, plain)
    assert not report.compiles and not report.notes  # the second fit took what was left as it had taken an upload


@on("2 spmd")
def test_a_weight_that_a_call_has_changed_does_not_serve_for_its_old_values(cores):
    def change(learn):
        learn.model[4].weight.data.mul_(2)
        learn.model[2].weight.data = learn.model[2].weight.data + 1

    make(cores).xla_run(change, **ON_CORES)
    assert_close(make(cores).xla_run(look, **ON_CORES)[1], make(cores).model.state_dict(), rtol=0, atol=0)
