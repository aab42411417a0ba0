"""No one is told to remove what a TPU runs."""

from fractions import Fraction

from helpers import *

from fastai_xla.check import XLACheck
from fastai_xla.options import Options
from fastai_xla.preflight.client import TracingProcess
from fastai_xla.report import split_fallbacks, summarize
from fastai_xla.util.stats import Stats

RESIZE = "`aten::upsample_nearest2d_backward` at the training loop"


def resizing(x):
    image = x.view(-1, 1, 4, 4)
    nearest, bilinear = torch.ops.aten.upsample_nearest2d, torch.ops.aten.upsample_bilinear2d
    larger = nearest(image, [8, 8]) + bilinear(image, [8, 8], False)  # `F.interpolate` is replaced, and has no fallback
    return F.avg_pool2d(larger, 2).flatten(1)


@on(1)
def test_resizing_is_a_note_and_not_advice(cores):
    learn = learner(cores, lambda: mlp(Lambda(resizing)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn.xla_fit(1, num_cores=cores)
    report = learn.xla_report()
    assert not report.fallbacks and "upsample" not in str([report.advice, [str(w.message) for w in caught]])
    for mode in ("nearest", "bilinear"):
        assert sum(f"`aten::upsample_{mode}2d_backward`, which a TPU runs" in note for note in report.notes) == 1


@pytest.mark.parametrize(("device", "kept"), [("XLA:CPU", []), ("TPU v5e-8", [RESIZE])])
def test_other_fallbacks_and_those_seen_on_a_tpu_stay(device, kept):
    stats = Stats(fallbacks=dict.fromkeys([RESIZE, "`aten::nonzero` at the training loop"]))
    assert summarize(device, 1, [[stats]], 1).fallbacks == [*kept, "`aten::nonzero` at the training loop"]


def test_a_check_does_not_deny_replay_for_resizing():
    fallbacks, notes = split_fallbacks([RESIZE])
    shown = repr(XLACheck("v5e-8", 8, True, 1, 2, 1.0, 1.0, False, fallbacks, [], notes=notes))
    assert re.search(r"Replay +not known.*\nCPU fallbacks +none\n.*\nNotes .*which a TPU runs", shown)


@full
def test_the_trace_of_a_check_has_the_same_fallbacks():
    with TracingProcess() as process:
        process.load(learner(1, lambda: mlp(Lambda(resizing))), (), Options(8))
        fallbacks, notes = split_fallbacks(process.trace(Fraction(1)).fallbacks)
    assert not fallbacks and len(notes) == 2
