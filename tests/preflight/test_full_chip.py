"""A full chip is known by the words that libtpu uses, which are taken here from public logs."""

import pytest
from helpers import *

from fastai_xla import faults
from fastai_xla.util.memory import NOT_SHARDED, is_chip_full

WHILE_COMPILING = "XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 17.14G of 15.75G hbm."
FULL = [
    WHILE_COMPILING,
    "Error allocating device buffer: Attempting to allocate 512.00M. That was not possible. There are 450.17M free.",
    "Error allocating device buffer: Attempting to allocate 556.00M.\nThat was not possible. There are 289.98M free.",
    "Error loading program: Attempting to reserve 13.50G at the bottom of memory. That was not possible.",
]
OTHERS = [
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space vmem. Used 32.42M.",
    "RESOURCE_EXHAUSTED: Out of memory allocating 137438953472 bytes.",
]


def test_each_message_of_a_full_chip_gets_the_advice_and_no_other_does():
    assert all(NOT_SHARDED in str(faults.raised(0, "ValueError", text)) for text in FULL)
    assert not any(map(is_chip_full, OTHERS))


@on("2 spmd")
def test_the_compilers_message_gets_a_sharded_learners_remedies(cores):
    def fill(cb):
        raise ValueError(WHILE_COMPILING)  # the type that torch_xla gives it

    with pytest.raises(XLAWorkerError, match="2 cores holds .* turn on gradient checkpointing"):
        learner(cores).xla_fit(1, cbs=Callback(before_batch=fill), num_cores=cores, shard=True)
