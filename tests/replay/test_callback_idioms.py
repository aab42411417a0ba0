"""What callbacks commonly do to weights and gradients gives plain fastai's result, and is replayed."""

from helpers import *
from timm.utils import ModelEmaV3
from torch.nn.utils.clip_grad import clip_grad_norm_  # as a notebook has it, before torch_xla patches `nn.utils`
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

pytestmark = pytest.mark.filterwarnings("ignore:Every step waits")
LONG = dict(train=30 * BS, valid=8)
ADAM = partial(Adam, eps=1e-3)


class Training(Callback):
    "What it has `seen` is compared too."

    run_valid = False

    def before_fit(self):
        self.seen, self.weight = [], self.model[0].weight

    def backward_again(self):
        self.loss_func(self.model(*self.xb), *self.yb).backward()


class Clip(Training):
    def before_step(self):
        self.seen.append(clip_grad_norm_(self.model.parameters(), 0.1))


class Average(Training):
    options = {}

    def before_fit(self):
        self.seen, self.average = [], AveragedModel(self.model, **self.options)

    def after_step(self):
        self.average.update_parameters(self.model)

    def after_fit(self):
        self.seen.append(self.average.module[0].weight.detach())


class MovingAverage(Average):
    options = dict(multi_avg_fn=get_ema_multi_avg_fn(0.9))


class WarmingAverage(Average):
    def before_fit(self):
        self.seen, self.average = [], ModelEmaV3(self.model, use_warmup=True)

    def after_step(self):
        self.average.update(self.model, self.train_iter + 2)


class Adversarial(Training):
    def after_backward(self):
        backup, norm = self.weight.data.clone(), torch.norm(self.weight.grad)
        if norm != 0:
            self.weight.data.add_(0.1 * self.weight.grad / norm)
        self.backward_again()
        self.weight.data = backup


class NewData(Training):
    def after_step(self):
        self.weight.data = self.weight.data * 0.99

    def after_batch(self):
        if self.iter % 7 == 6:
            self.seen.append(self.weight.detach().clone())


class Pruning(Training):
    def after_step(self):
        self.weight.data[self.weight.abs() < 0.02] = 0


class DropsGradient(Training):
    def before_step(self):
        if self.iter > 5:
            self.weight.grad = None


class SeesZeros(Training):
    def before_backward(self):
        if self.weight.grad is not None:
            self.weight.grad.add_(0.01)

    def after_epoch(self):
        self.seen.append(self.model[0].bias.grad.clone())


class ZeroesModel(Training):
    def before_epoch(self):
        self.model.zero_grad()
        self.model[0].requires_grad_(not self.epoch)


class OwnGradient(Training):
    def before_fit(self):
        self.seen, self.weight = [torch.zeros_like(self.model[0].weight)], self.model[0].weight
        self.weight.grad = self.seen[0]

    def before_step(self):
        self.seen[0].clamp_(-0.01, 0.01)


class SumsLosses(Training):
    def after_batch(self):
        if self.iter % 3:
            self.seen[-1] += self.loss.detach()
        else:
            self.seen.append(self.loss.detach())


class ScalesLoss(Training):
    def after_batch(self):
        self.loss.data.mul_(3)


class CopiesWeight(Training):
    "In each way that would leave the copy with the weight's own buffer."

    def before_fit(self):
        self.seen, self.weight = [torch.zeros_like(self.model[0].weight)], self.model[0].weight

    def after_batch(self):
        if self.iter == 9:
            self.seen[0][...] = self.weight.data

    def after_train(self):
        self.seen.append(self.weight.data.to(self.weight.device, copy=True))

    def after_epoch(self):
        self.seen[-1].mul_(0.5)


class Branch(Training):
    "Its two graphs differ only in which of two like tensors they take again."

    def before_fit(self):
        self.seen, (self.a, self.b) = [], (self.model[0].bias.detach().abs() + k for k in (1, 2))

    def after_loss(self):
        self.seen.append(self.a / self.b + (self.a if self.iter % 2 else self.b))

    def after_epoch(self):
        self.seen += [(self.a / self.b + t).sum().item() for t in (self.a, self.b)]


class NarrowState(Training):
    "Adds wider scalars to its state, which keeps its own types."

    def before_fit(self):
        self.seen = [one_param(self.model).new_ones(2, 3).to(dtype) for dtype in (torch.bfloat16, torch.int32) * 2]

    def after_step(self):
        self.add()

    def add(self):
        half, whole, *in_place = self.seen
        scalars = (self.x.max() > 0).float() / 4, (self.y >= 0).any().long()
        self.seen[:2] = half + scalars[0], whole - scalars[1]
        for t, scalar in zip(in_place, scalars, strict=True):
            t += scalar
            t[0].sub_(scalar)

    def after_pred(self):
        self.learn.pred = self.pred * (1 + sum((t * t).float().mean() for t in self.seen) / 1e4)


class LateNarrowState(NarrowState):
    after_step, after_batch = noop, NarrowState.add


class OldData(NewData):
    "Keeps a view of a weight's data, which the new data leaves alone."

    def after_batch(self):
        if self.iter > 3:
            self.seen.append(self.old.clone() if self.iter > 4 else self.weight.data.clone())
            self.old = self.weight.data


class SharedData(Training):
    "Gives a weight the data of a tensor that it keeps, which then changes with the weight."

    def after_step(self):
        if self.iter % 4 == 3:
            self.seen.append(self.twin.clone())
            self.weight.data = self.twin

    def after_batch(self):
        if self.iter % 4 == 0:
            self.twin = self.weight.data * 0.9
        elif self.iter % 4 == 1:
            self.weight.data = self.twin


class FlatState(Training):
    def after_step(self):
        if not self.seen:
            self.seen.append(self.weight.new_zeros(2, 64))
            self.first = self.seen[0][0]
        self.first += self.weight.data[0]


class LateView(Training):
    def before_fit(self):
        self.seen, self.a, self.b = [], *(self.model[0].weight.detach() * k for k in (1, 2))

    def after_pred(self):
        self.seen.append(self.b.cpu().clone())
        self.a.mul_(0.9)

    def after_batch(self):
        if self.iter == 9:
            self.b = self.a.t().t()


class KeepsLeaf(Training):
    def before_batch(self):
        self.learn.xb = (leaf := self.x.clone().requires_grad_(),)
        self.leaf = leaf

    def after_batch(self):
        self.seen.append(self.leaf.grad)


class RetainsGradient(Training):
    def after_pred(self):
        self.pred.retain_grad()

    def after_batch(self):
        self.seen.append(self.pred.grad)


class LateParameter(Training):
    def after_pred(self):
        if self.iter > 5:
            self.kept = nn.Parameter(self.pred)

    def after_batch(self):
        if self.iter > 5:
            self.seen.append(self.kept.detach())


class SetsStorage(Training):
    def after_step(self):
        if self.iter > 5:
            with torch.no_grad():
                self.weight.set_(self.weight * 0.9)


class UnseenAfterTheGraph(Training):
    def before_fit(self):
        self.seen, self.weight = [], self.model[0].weight
        self.twice = torch.jit.trace(lambda t: t * 2, torch.ones(1))

    def after_batch(self):
        if self.iter % 7 == 6:
            with torch.no_grad():
                self.seen.append(self.twice(self.weight))

    def after_fit(self):
        del self.twice


class LateHook(Training):
    "Replaces a weight with one that no tape can take, in a call that the tapes know."

    def before_fit(self):
        self.seen, self.other = [], nn.Parameter(self.model[0].bias.detach().clone())
        self.other.register_hook(noop)

    def before_batch(self):
        if self.iter == 9:
            self.model[0].bias = self.other


def compare(cores, cb, epochs=1):
    theirs, ours = made = cb(), cb()
    each = iter(made)
    learn = both(cores, "fit", epochs, make=lambda cores: learner(cores, dls=LONG, opt_func=ADAM, cbs=next(each)))
    assert_close(ours.seen, theirs.seen, **WEIGHTS)
    return learn.xla_report()


AVERAGES = [Average, MovingAverage, WarmingAverage]
OF_WEIGHTS = [Adversarial, NewData, Pruning, CopiesWeight]
OF_GRADIENTS = [Clip, DropsGradient, SeesZeros, ZeroesModel, OwnGradient]
OF_STATE = [SumsLosses, ScalesLoss, Branch, NarrowState, LateNarrowState]


@on(1, 2, full=["2 processes"])
@pytest.mark.parametrize("cb", [*AVERAGES, *OF_WEIGHTS, *OF_GRADIENTS, *OF_STATE])
def test_a_callback_that_is_replayed(cores, cb):
    report = compare(cores, cb, epochs=2)
    assert report.replayed >= 0.8 * report.steps and not report.traced_because and not report.fallbacks, report


@on(1)
@pytest.mark.parametrize(
    "cb, reason",
    [
        (OldData, "`.data` is set to or on a tensor that shares its memory at"),
        (SetsStorage, "`set_` runs at"),
        (RetainsGradient, "`retain_grad` runs at"),
        (LateParameter, "the making of a `Parameter` runs at"),
    ],
)
def test_a_callback_that_is_traced(cores, cb, reason):
    assert f"{reason} {__file__}:" in " ".join(compare(cores, cb).traced_because)


@on(1)
@pytest.mark.parametrize("cb", [SharedData, FlatState, LateView, LateHook, KeepsLeaf, UnseenAfterTheGraph])
def test_a_tensor_that_replay_cannot_take(cores, cb):
    compare(cores, cb)


@on(1, 2, full=["2 processes"])
@pytest.mark.parametrize("event", ["after_backward", "after_batch", "after_epoch"])
@full
def test_a_model_that_goes_to_the_cpu_and_back(cores, event):
    def visit(cb):
        if event == "after_epoch" or cb.iter % 9 == 7:
            device = cb.weight.device
            cb.seen.append(cb.model.cpu()(torch.ones(1, 64)).detach())
            cb.model.to(device)

    report = compare(cores, partial(Training, **{event: visit}), epochs=2)
    assert report.replayed > report.steps / 2, report


@on(1, 2)
@pytest.mark.parametrize("event", ["after_backward", "after_batch", "after_epoch"])
def test_data_that_goes_to_the_cpu_and_back(cores, event):
    def visit(cb):
        if event == "after_epoch" or cb.iter % 9 == 7:
            device = cb.weight.device
            cb.weight.data = cb.weight.data.cpu()
            cb.weight.detach().numpy()[0] *= 0.5
            cb.weight.data = cb.weight.data.to(device)

    report = compare(cores, partial(Training, **{event: visit}), epochs=2)
    assert report.replayed > report.steps / 2, report


@on(1)
@pytest.mark.parametrize("shape", [(), (16,)], ids=str)
def test_a_cpu_tensor_that_is_given_data_on_the_device(cores, shape):
    def after_step(cb):
        cb.seen.append(t := torch.zeros(shape))
        t.data = cb.weight.data.sum(1).sum_to_size(shape)

    compare(cores, partial(Training, after_step=after_step))


@on(1)
@pytest.mark.parametrize("whole", [True, False], ids=["model", "data"])
def test_a_move_between_the_forward_and_the_backward_pass_is_refused(cores, whole):
    def after_loss(cb):
        for device in ("cpu", cb.weight.device):
            if whole:
                cb.model.to(device)
            else:
                cb.weight.data = cb.weight.data.to(device)

    with pytest.raises(RuntimeError, match="would get no gradient"):
        learner(cbs=Training(after_loss=after_loss)).xla_fit(1, num_cores=cores)


def test_a_view_of_a_weight_that_core_0_has_sent_to_the_notebook(cores):
    class Follows(Training):
        def before_fit(self):
            self.row = self.model[0].weight.data[:1]
            self.seen = [self.row.clone()]

        def before_batch(self):
            self.seen[0].lerp_(self.row, 0.1)

    compare(cores, Follows, epochs=2)


@on(1)
def test_the_base_of_a_view_is_not_taken_for_a_constant(cores):
    class Flipping(Callback):
        def before_fit(self):
            self.count, (self.a, self.b) = 0, (self.model[0].weight.detach() * k for k in (1, -1))

        def before_batch(self):
            self.count += 1
            if self.count < 5:
                self.model[0].weight.sum().item()
            self.model[0].weight.data.copy_(self.b)
            self.a = self.b.flip(0)

        def after_backward(self):
            self.b[...] = self.a

        def after_batch(self):
            if self.count % 3 == 2:
                self.b = self.a.t().t()

    dls = dict(train=8 * BS, valid=5 * BS)
    both(cores, "fit", 2, make=lambda cores: learner(cores, wide, dls, opt_func=ADAM, cbs=Flipping))


class LateBranch(Branch):
    def after_loss(self):
        pass

    after_batch = Branch.after_loss


class BranchBetweenPasses(LateBranch):
    def after_batch(self):
        pass

    def before_train(self):
        self.seen.append(self.a / self.b + (self.a if self.epoch % 2 else self.b))


class BranchThroughAView(Branch):
    def before_fit(self):
        super().before_fit()
        self.seen = [self.a * 0]

    def after_loss(self):
        self.seen[0].data.add_(self.a / self.b + (self.a if self.iter % 2 else self.b))


class BranchReplayedAndTraced(Branch):
    def before_batch(self):
        if self.epoch:
            with torch.autograd.graph.saved_tensors_hooks(noop, noop):
                pass


class BranchBeforeAFallback(Branch):
    def after_loss(self):
        self.seen.append((self.a / self.b + (self.a if self.iter % 2 else self.b)).lgamma())


@on(1, 2, full=["2 processes"])
@pytest.mark.filterwarnings("ignore:XLA cannot run")
@pytest.mark.parametrize("cb", [Branch, LateBranch, BranchBetweenPasses, BranchThroughAView, BranchBeforeAFallback])
@full
def test_traced_graphs_that_torch_xla_hashes_alike(cores, cb):
    ours, theirs = cb(), cb()
    learner(cbs=theirs).fit(3)
    learner(cores, cbs=ours).xla_fit(3, num_cores=cores, replay=False)
    assert_close(ours.seen, theirs.seen, **WEIGHTS)


@on(1)
def test_graphs_that_are_hashed_alike_are_recorded_and_later_traced(cores):
    assert compare(cores, BranchReplayedAndTraced, epochs=2).traced_because


@on(2)
@pytest.mark.parametrize("replay", [False, True])
def test_cores_whose_graphs_torch_xla_hashes_alike(cores, replay):
    class Choice(Module):
        def forward(self, x):
            a, b = x.sigmoid(), x.cos() + 2
            if x.is_xla:
                return a / b + (b if rank() else a)
            return a / b + torch.cat([a[: BS // 2], b[BS // 2 :]])

    make = partial(learner, model=lambda: mlp(Choice()), dls=dict(shuffle=False))
    plain, learn = make(1), make(cores)
    plain.fit(1)
    learn.xla_fit(1, num_cores=cores, replay=replay)
    assert_same_weights(learn, plain)


@on(1)
def test_a_call_whose_result_nothing_uses_compiles_nothing(cores):
    class Idle(Training):
        def after_loss(self):
            for _ in range(self.train_iter):
                self.pred.detach().sin()

    learner(cbs=[Idle, seen := Counts()]).xla_fit(3, num_cores=cores, replay=False)
    assert seen.epochs[2].compiles == 0


@on(1, 2)
@pytest.mark.parametrize("cb", [partial(GradientClip, 0.1), partial(GradientAccumulation, 2 * BS)], ids=["clip", "sum"])
def test_a_gradient_that_is_an_expanded_view(cores, cb):
    class Summed(Module):
        def __init__(self):
            self.rows = nn.Parameter(torch.randn(3, 16))

        def forward(self, x):
            return x * self.rows.sum(0)

    both(cores, "fit", 2, 0.3, make=lambda cores: learner(cores, lambda: mlp(Summed()), opt_func=SGD, cbs=cb()))


@on(1)
def test_adding_a_logger_compiles_nothing(cores):
    learner(dls=LONG).xla_fit(1, num_cores=cores)
    logger = Callback(after_batch=lambda cb: cb.loss.item())
    learner(dls=LONG).xla_fit(1, cbs=[logger, seen := Counts()], num_cores=cores)
    assert seen.epochs[0].compiles == 0


def test_one_core_alone_leaves_its_tape_before_a_second_backward_pass(cores):
    class Uneven(Training):
        def after_backward(self):
            if self.x.is_xla and rank():
                with torch.autograd.graph.saved_tensors_hooks(noop, noop):
                    pass
            self.backward_again()

    assert compare(cores, Uneven).traced_because


def test_a_fallback_between_the_average_and_the_update(cores):
    def opt_func(params, lr):
        opt = torch.optim.SGD(params, lr)
        opt.register_step_pre_hook(
            lambda opt, *_: [p.grad.mul_(p.grad.renorm(2, 0, 1).cos()) for p in params[:1]] and None
        )
        return OptimWrapper(opt=opt)

    with pytest.warns(UserWarning, match="renorm"):
        both(cores, "fit", 1, 0.1, make=partial(learner, opt_func=opt_func))


@on(1, 2)
@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_pytorchs_faster_optimizers(cores, option):
    opt_func = partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-3, **{option: True})
    learn = both(cores, "fit_one_cycle", 1, make=partial(learner, dls=LONG, opt_func=opt_func))
    report = learn.xla_report()
    assert report.replayed >= 0.8 * report.steps and learn.opt.opt.param_groups[0][option], report
    learn.fit(1)


def test_the_report_says_that_autograd_grad_sees_one_cores_share(cores):
    class Probe(Training):
        def after_loss(self):
            torch.autograd.grad(self.loss_grad, self.weight, retain_graph=True)

    (note,) = compare(cores, Probe).notes
    assert f"`autograd.grad` at {__file__}:" in note and "one core's share" in note
