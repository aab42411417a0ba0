"""The replacements, and the guard against two graphs with one hash, hold for code on the device that is no step."""

from helpers import *

from fastai_xla.ops import registry, replacing  # noqa: F401  (it fills the registry)


class Clipped(torch.autograd.Function):
    "Its backward pass needs a replacement."

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.abs().amax()


def bent():
    stretch = partial(F.interpolate, scale_factor=1.05, mode="linear")
    return mlp(nn.ELU(), Lambda(lambda x: stretch(x[:, None])[:, 0]))


def saliency(learn):
    x = torch.linspace(-4, 4, 128).view(2, 64).to(one_param(learn.model).device).requires_grad_()
    learn.model(Clipped.apply(x)).sum().backward()
    learn.model.zero_grad()
    return x.grad.cpu()


def hashed_alike(learn):
    "torch_xla has one hash for both graphs of each pair."
    a, b = (torch.full((3,), number).to(one_param(learn.model).device) for number in (2.0, 5.0))

    def synced(t):
        if t.is_xla:
            sys.modules["torch_xla"].sync()
        return t.cpu()

    reads = Tensor.cpu, lambda t: tensor((t * 2).tolist()), lambda t: t.lgamma().cpu(), lambda t: synced(t * 3)
    return [read(a / b + last) for read in reads for last in (a, b)]


def outside_a_step(learn):
    return saliency(learn), hashed_alike(learn)


@on(2, "2 spmd", full=[1, "2 processes"])
def test_a_function_in_xla_run(cores):
    learn = learner(cores, bent)
    assert_close(learn.xla_run(outside_a_step, num_cores=cores), outside_a_step(learn), **WEIGHTS)


@on(2, "2 spmd")
@pytest.mark.filterwarnings("ignore:XLA cannot run")
def test_a_callback_between_passes(cores):
    class Looking(Callback):
        def after_epoch(self):
            self.seen = outside_a_step(self.learn)

    learn = both(cores, "fit", 1, make=partial(learner, model=bent, cbs=Looking))
    assert_close(learn.looking.seen, outside_a_step(learn), **WEIGHTS)


@on(2, "2 spmd")
def test_the_item_of_a_computed_tensor(cores):
    def items(learn):
        found, device = [], one_param(learn.model).device

        def compute():
            if device.type == "xla":
                sys.modules["torch_xla"].sync()

        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool):
            base = (torch.arange(3) / 1.5).to(dtype).to(device)
            view, own = base[2], TensorBase(base[1:2].clone())
            compute()
            found += [view.item(), own.item()]
            base.zero_()
            compute()
            found.append(view.item())
        with pytest.raises(RuntimeError, match="3 elements"):
            base.item()
        return [(type(x), x) for x in found]

    learn = learner(cores)
    assert learn.xla_run(items, num_cores=cores) == items(learn)


class Choosing(Module):
    "Its hook makes two graphs with one hash, in turn."

    steps = 0

    def forward(self, x):
        if x.requires_grad:
            self.steps += 1
            x.register_hook(partial(self.choose, self.steps % 2))
        return x

    def choose(self, place, grad):
        pair = grad.sin(), grad.cos() + 1
        return pair[0] / pair[1] + pair[place]


@on(1, full=["2 spmd"])
def test_a_choice_that_a_hook_makes_in_the_backward_pass(cores):
    both(cores, "fit", 1, make=partial(learner, model=lambda: mlp(Choosing()), opt_func=SGD))


@on(2, "2 spmd")
def test_a_gru_that_was_made_after_torch_xla_was_imported(cores, monkeypatch):
    from torch_xla.experimental import gru

    def make(cores, kind):
        class Last(kind):
            def forward(self, x):
                return super().forward(x)[0][:, -1]

        def model():
            first = nn.Unflatten(1, (2, 32)), kind(32, 4, batch_first=True), Lambda(itemgetter(0))
            return nn.Sequential(*first, Last(4, 10, batch_first=True))

        return learner(cores, model, dict(train=2 * BS, valid=BS))

    (plain := make(1, nn.modules.rnn.GRU)).fit(1)
    monkeypatch.setattr(nn, "GRU", nn.modules.rnn.GRU)
    nn.GRU = gru.GRU  # as importing torch_xla leaves it
    (learn := make(cores, nn.GRU)).xla_fit(1, num_cores=cores)
    assert_same_training(learn, plain)
    assert_close(learn.get_preds(), plain.get_preds(), **WEIGHTS)
    assert nn.GRU is type(learn.model[1]) is type(plain.model[1])
    assert gru.GRU(2, 3, bidirectional=True)(torch.ones(4, 2))[0].shape == (4, 6)


def state_of_pytorch():
    "What the patches, the kernels and the modes would change."
    from fastai_xla.patches import table

    table._import_package()
    places = [place for patch in table.PATCHES if (place := patch.place())]
    kernels = [entry.target.name() for entry in registry.REGISTRY if entry.role == registry.Role.KERNEL]
    return (
        {(owner, name): vars(owner).get(name) for owner, name in places},
        [torch._C._dispatch_dump(name) for name in kernels],
        torch._C._len_torch_function_stack(),
        torch._dynamo.eval_frame._stance.stance,
    )


def check_cells_after_to_xla(cores):
    "Called by the script that tests `to_xla`, once XLA has started there."
    before, first, second = state_of_pytorch(), learner(model=bent), learner(model=bent)
    wanted = outside_a_step(first)
    first.to_xla(cores), second.to_xla(cores)
    assert all(now != then for now, then in zip(state_of_pytorch(), before, strict=True))
    assert_close(outside_a_step(first), wanted, **WEIGHTS)
    first.from_xla()
    assert_close(outside_a_step(second), wanted, **WEIGHTS)
    second.from_xla()
    assert state_of_pytorch() == before
    with pytest.raises(ValueError, match="lazy layers"):
        learner(model=lambda: nn.LazyLinear(10)).to_xla(cores)
    assert state_of_pytorch() == before
