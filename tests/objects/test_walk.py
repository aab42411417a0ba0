"""On random graphs of objects, every walker finds what was put there, and a snapshot sees any one change."""

import functools
import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastai_xla.objects.contents import Category, category_of
from fastai_xla.objects.pickling import pack, unpack
from fastai_xla.objects.snapshots import Snapshot
from fastai_xla.objects.walk import Holdings, walk


class Slotted:
    __slots__ = ("held", "unset")


class Listed(list):
    pass


class Key:
    def read(self):
        return self.held


class Native(random.Random):
    def __reduce__(self):
        return Native, (), vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


Pair = namedtuple("Pair", "first second")


def holding(obj, held):
    obj.held = held
    return obj


def in_a_global(held):
    exec(compile("def read(): return HELD", "cell", "exec"), cell := {"__name__": "__main__", "HELD": held})
    return cell["read"]


def in_an_array(held):
    array = np.empty(1, object)
    array[0] = held
    return array


HOLDERS = [
    lambda x: x,
    tuple,
    deque,
    lambda x: Pair(None, x),
    lambda x: [*range(1500), *x],
    lambda x: dict.fromkeys(range(1500)) | {"last": x},
    lambda x: OrderedDict(enumerate(x)),
    lambda x: defaultdict(list, held=x),
    lambda x: {holding(Key(), x): 1},
    lambda x: frozenset([holding(Key(), x)]),
    lambda x: SimpleNamespace(held=x),
    lambda x: holding(Slotted(), x),
    lambda x: holding(Listed(), x),
    lambda x: holding(Native(), x),
    lambda x: holding(torch.nn.Identity(), x),
    lambda x: holding(torch.nn.Parameter(torch.zeros(1)), x),
    lambda x: holding(lambda: None, x),
    lambda x: lambda: x,
    lambda x: lambda default=x: default,
    lambda x: functools.partial(print, end=x),
    lambda x: holding(Key(), x).read,
    lambda x: type("Derived", (type("Base", (), {"held": x, "__module__": "__main__"}),), {"__module__": "__main__"})(),
    in_a_global,
    in_an_array,
]


def graph(seed):
    "A root, and the tensors and the lists that lie below it. Some are held twice, and some lists hold the root."
    draws, tensors, lists, made = random.Random(seed), [], [], []

    def grow(depth):
        if made and draws.random() < 0.15:
            return draws.choice(made)
        if not depth:
            tensors.append(torch.full((2,), -1.0 - len(tensors)))
            return tensors[-1]
        held = [grow(depth - 1) for _ in range(draws.randint(1, 3))]
        lists.append(spare := [])
        made.append(holder := draws.choice(HOLDERS)([*held, spare]))
        return holder

    root = [grow(3)]
    draws.choice(lists).append(root)
    return root, tensors, lists


def values(root):
    return sorted(t[0].item() for t in Holdings(root).instances(torch.Tensor) if t[0] < 0)


@pytest.mark.parametrize("seed", range(30))
def test_the_walkers_find_all_that_an_object_holds_and_agree(seed):
    root, tensors, lists = graph(seed)
    held = list(map(id, Holdings(root)))
    walked = [id(obj) for _, obj in walk(root, "") if category_of(type(obj)) is not Category.CONSTANT]
    assert sorted(held) == sorted(walked) and len(set(held)) == len(held)
    assert set(map(id, [*tensors, *lists])) <= set(held)


@pytest.mark.parametrize("seed", range(30))
def test_a_snapshot_sees_any_one_change_and_undoes_it(seed):
    root, tensors, lists = graph(seed)
    before, draws = Snapshot(root), random.Random(seed)
    assert before.is_current()
    (changed := draws.choice(lists)).append(1)
    assert any(obj is changed for obj in before.changed())
    before.undo()
    assert before.is_current()
    draws.choice(tensors).data[1] = 5
    assert not before.is_current()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_copy_holds_what_the_original_does(holder):
    original = holder([torch.full((2,), -1.0), holder([torch.full((2,), -2.0)])])
    assert values(unpack(pack(original))) == values(original) == [-2, -1]
