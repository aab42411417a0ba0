"""The split of a loader among the cores, over set sizes, batch sizes and core counts."""

from types import SimpleNamespace

import pytest
import torch
from fastai.data.load import DataLoader
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_xla.data.batches import Loaders
from fastai_xla.util import seeds

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
sizes = given(st.integers(1, 300), st.integers(1, 12), st.integers(1, 9), st.booleans())


def fastai_loader(items, bs, shuffle, drop_last):
    return DataLoader(list(range(items)), bs=bs, shuffle=shuffle, drop_last=drop_last)


def torch_loader(items, bs, shuffle, drop_last):
    return torch.utils.data.DataLoader(range(items), batch_size=bs, shuffle=shuffle, drop_last=drop_last)


def plans(make, items, bs, cores, shuffle, training):
    "Each core's plan. Their generators differ, so only core 0's order can make them agree."
    sent = []

    def broadcast(place, value):
        sent.append(value)
        return sent[0]

    for rank in range(cores):
        seeds.seed_all(rank)
        dl = make(items, bs, shuffle, False)
        loaders = Loaders(
            SimpleNamespace(rank=rank, cores=cores, local_cores=cores, shards=1, broadcast=broadcast),
            lambda *args: None,
            True,
        )
        if training:
            with loaders.widened(dl) as wide:
                yield loaders.plan(dl, True, wide, everything=False)
        else:
            yield loaders.plan(dl, False, False, everything=False)


@pytest.mark.parametrize("make", [fastai_loader, torch_loader])
@seeded
@sizes
def test_each_step_has_the_items_of_the_plain_loader_at_the_global_batch(make, items, bs, cores, shuffle):
    if items < bs * cores:
        with pytest.raises(ValueError, match=f"{items} items, and one global batch needs {bs * cores}"):
            list(plans(make, items, bs, cores, shuffle, training=True))
        return
    by_core = list(plans(make, items, bs, cores, shuffle, training=True))
    seeds.seed_all(0)
    expected = [batch.tolist() for batch in make(items, bs * cores, shuffle, True)]
    assert all(plan.rounds == len(plan.jobs) == len(expected) for plan in by_core)
    assert all(len(job.idxs) == bs for plan in by_core for job in plan.jobs)
    assert [[i for plan in by_core for i in plan.jobs[step].idxs] for step in range(len(expected))] == expected


@pytest.mark.parametrize("make", [fastai_loader, torch_loader])
@seeded
@sizes
def test_validation_has_each_item_once_in_order(make, items, bs, cores, shuffle):
    by_core = list(plans(make, items, bs, cores, shuffle, training=False))
    (rounds,) = {plan.rounds for plan in by_core}
    dealt = [job.idxs for step in range(rounds) for plan in by_core for job in plan.jobs[step : step + 1]]
    seeds.seed_all(0)
    assert dealt == [batch.tolist() for batch in make(items, bs, shuffle, False)]
