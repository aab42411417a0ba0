"""Tensors and arrays that share memory on the CPU go on following each other on the device."""

from helpers import *


class Masked(nn.Module):
    "Multiplies by tensors that share memory with arrays, and by numbers that it reads from arrays."

    def __init__(self):
        super().__init__()
        self.net, self.array, self.doubles = mlp(nn.BatchNorm1d(16)), np.ones(64, np.float32), np.ones((2, 64))
        self.net[0].bias = None
        self.mask, self.column = torch.from_numpy(self.array), torch.from_numpy(self.doubles)[1]
        self.register_buffer("gain", torch.ones(64))
        self.gains, self.half_of_gain = self.gain.numpy(), self.gain[32:]
        self.biases, self.means = self.net[-1].bias.detach().numpy(), self.net[1].running_mean.numpy()

    def forward(self, x):
        x = x * self.mask * self.gain * self.column.float() + self.half_of_gain.mean()
        return self.net(x) * float(self.gains[0])


class Edit(Callback):
    run_valid = False

    def __init__(self, event):
        self.seen, self.count = [], 0
        setattr(self, event, self.edit)

    def edit(self):
        model, i = self.model, self.count
        model.array[20 + i], model.doubles[1, 40 + i], model.gains[45 + i] = 0, 0.5, 2
        model.mask[10:][i].mul_(0.5)
        model.gain[0] *= 0.95
        model.half_of_gain.data[i] += 0.5
        model.biases[i % 10] += 0.1
        self.seen.append(np.concatenate([model.array, model.gains, model.biases, model.means]))
        self.count += 1


def masked(event, cores):
    return learner(cores, Masked, dls=dict(train=3 * BS, valid=BS), opt_func=SGD, lr=0.1, cbs=Edit(event))


def assert_same_memory(learn, plain):
    ours, theirs = learn.model, plain.model
    assert_close(learn.edit.seen, plain.edit.seen, **WEIGHTS)
    for name in ("array", "doubles", "gains", "biases", "means", "mask", "column", "half_of_gain"):
        assert_close(getattr(ours, name), getattr(theirs, name), **WEIGHTS)
    ours.array[0] = ours.gains[63] = ours.biases[0] = 7
    assert ours.mask[0] == ours.gain[63] == ours.half_of_gain[31] == ours.net[-1].bias[0] == 7


@on(2, "2 spmd")
@pytest.mark.parametrize("event", ["before_epoch", "after_batch", *in_full("before_batch", "after_step")])
def test_a_write_to_either_side_shows_in_the_other(cores, event):
    plain = masked(event, 1)
    plain.fit(2)
    assert_same_memory(both(cores, "fit", 2, make=partial(masked, event)), plain)


class Scaled(nn.Module):
    def __init__(self, array):
        super().__init__()
        self.net, self.scale = mlp(), torch.from_numpy(array)

    def forward(self, x):
        return self.net(x * self.scale)


class Prune(Callback):
    def __init__(self, array):
        self.array = array

    def after_step(self):
        self.array[self.train_iter + 20] = 0


def pruning(cores):
    "A learner, and a callback that alone has the array."
    array = np.ones(64, np.float32)
    return learner(cores, partial(Scaled, array), opt_func=SGD, lr=0.3), Prune(array)


@on(2, "2 spmd")
def test_an_array_that_comes_with_the_call_and_its_steps_are_replayed(cores):
    (plain, theirs), (learn, ours) = pruning(1), pruning(cores)
    plain.fit(2, cbs=theirs)
    learn.xla_fit(2, cbs=ours, num_cores=cores)
    assert_same_training(learn, plain)
    assert learn.xla_report().replayed >= 8 and ours.array.sum() == learn.model.scale.sum() == 52
    learn.xla_run(lambda learn, array: array.fill(3), ours.array, num_cores=cores)
    assert learn.model.scale.tolist() == [3] * 64


def test_two_weights_in_one_memory_both_train_it(cores):
    def tied():
        model = mlp(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        model[3].weight.data = model[1].weight.data.T
        return model

    both(cores, "fit", 1, make=partial(learner, model=tied, opt_func=SGD, lr=0.3))


def test_a_model_that_shares_nothing_keeps_no_memory_on_the_host(cores):
    learn = learner(cores, lambda: mlp(nn.BatchNorm1d(16)))
    learn.fit(1)
    assert learn.xla_run(lambda learn: len(learn._xla_step.placement.mirrors._homes), num_cores=cores) == 0


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.offsets = mlp(), [torch.rand(64) for _ in range(1200)]

    def forward(self, x):
        return self.net(x + self.offsets[0] * self.offsets[-1])


def test_a_model_with_over_a_thousand_loose_tensors(cores):
    both(cores, "fit", 1, make=partial(learner, model=Many))


def check_in_this_process():
    plain, learn = masked("after_batch", 1), masked("after_batch", 1).to_xla(2)
    plain.fit(1), learn.fit(1)
    assert_same_training(learn.from_xla(), plain)
    assert_same_memory(learn, plain)

    (plain, theirs), (learn, ours) = pruning(1), pruning(1)
    learn.to_xla()
    for each, prune in (plain, theirs), (learn, ours):
        each.fit(1)
        prune.array[:10] = 0  # in a cell, where the learner does not hold the array
        each.fit(1)
        each.fit(1, cbs=prune)
    assert_same_training(learn.from_xla(), plain)
    ours.array[0] = 7
    assert learn.model.scale[0] == 7


@full
def test_under_to_xla():
    run_script("import test_mirrors; test_mirrors.check_in_this_process()")
