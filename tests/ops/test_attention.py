"""Attention in blocks gives PyTorch's results and gradients."""

from helpers import *

from fastai_xla.ops.replacing import on_device

LENGTH = 1100  # the blocks do not divide it


def padded(length=LENGTH):
    "A causal mask for two texts. The second is padded on the left, so its first queries see nothing."
    shown = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
    shown[1, :, :, :600] = False
    return shown


def added(shown):
    return torch.zeros(shown.shape).masked_fill(~shown, torch.finfo().min)


CASES = {
    "causal": lambda: dict(is_causal=True),
    "grouped heads, padded": lambda: dict(heads=(4, 2), attn_mask=padded(), enable_gqa=True),
    "a learned bias": lambda: dict(attn_mask=torch.randn(2, LENGTH, 1000).requires_grad_(), keys=1000, scale=0.2),
    "bfloat16": lambda: dict(dtype=torch.bfloat16, is_causal=True),
    "fewer keys, causal": lambda: dict(keys=1000, is_causal=True),
    "an added mask": lambda: dict(attn_mask=added(padded() | torch.eye(LENGTH, dtype=torch.bool))),
    "padding of the keys alone": lambda: dict(attn_mask=padded()[:, :, -1:]),
}


def has_loop(t):
    import torch_xla

    return "xla::blocks" in torch_xla._XLAC._get_xla_tensors_text([t])


def on_both(learn, function, *tensors):
    "The results and gradients of `function` on the device, and in float32 on the CPU."
    replica, found = learn._xla_step.replica, []
    with on_device(replica):
        for move in (lambda t: t.to(replica.device), lambda t: t.float() if t.is_floating_point() else t):
            given = [move(t.detach()).requires_grad_(t.requires_grad) for t in tensors]
            result = function(*given)
            assert result.is_cpu or (has_loop(result) and result.dtype == tensors[0].dtype)
            grads = torch.autograd.grad(result.float().sin().sum(), [t for t in given if t.requires_grad])
            found.append([t.float() for t in replica.fetch([result.detach(), *grads])])
    return found


@on(1)
@pytest.mark.parametrize("case", [*list(CASES)[:4], *in_full(*list(CASES)[4:])])
def test_results_and_gradients(cores, case):
    def compare(learn, heads=(2, 2), keys=LENGTH, dtype=torch.float32, attn_mask=None, **options):
        shapes = (2, heads[0], LENGTH, 8), (2, heads[1], keys, 8), (2, heads[1], keys, 4)
        given = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        given += [] if attn_mask is None else [attn_mask]
        for got, wanted in zip(
            *on_both(learn, partial(F.scaled_dot_product_attention, **options), *given), strict=True
        ):
            assert_close(
                got, wanted, rtol=0, atol=(1e-5 if dtype == torch.float32 else 2**-6) * wanted.abs().max().item()
            )

    learner().xla_run(lambda learn: compare(learn, **CASES[case]()), num_cores=cores)


@on(1)
def test_dropout_has_its_rate_and_one_mask_for_both_passes(cores):
    def run(learn):
        replica = learn._xla_step.replica
        with on_device(replica):
            query = torch.zeros(4, 1024, 1, device=replica.device)
            value = torch.eye(1024).to(replica.device).requires_grad_()  # so the result is the weights
            weights, again = (F.scaled_dot_product_attention(query, query, value, dropout_p=0.25) for _ in "ab")
            assert has_loop(weights)
            return replica.fetch([weights.detach(), again.detach(), *torch.autograd.grad(weights.sum(), value)])

    weights, again, grad = learner().xla_run(run, num_cores=cores)
    assert_close(weights.unique(), tensor([0, 1 / 1024 / 0.75]))
    assert_close(grad[:, 0], weights.sum((0, 1)))
    dropped = weights == 0
    assert abs(dropped.float().mean() - 0.25) < 0.002
    for other in (again == 0, *(dropped.roll(1, axis) for axis in range(3))):  # each is independent of it
        assert abs((dropped & other).float().mean() - 0.25**2) < 0.002


@full
@on(1)
def test_a_gradient_of_the_gradient(cores):
    def slope(query, key):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the CPU's other kernel has none
            result = F.scaled_dot_product_attention(query, key, key, is_causal=True)
        return torch.autograd.grad(result.square().sum(), query, create_graph=True)[0]

    given = [torch.randn(4, LENGTH, 4, requires_grad=True) for _ in "qk"]
    assert_close(*learner().xla_run(on_both, slope, *given, num_cores=cores), rtol=1e-3, atol=1e-3)


@on(1)
def test_pytorchs_own_layer(cores):
    def run(learn):
        def attend(x, weight, out):
            options = dict(need_weights=False, training=False)
            return F.multi_head_attention_forward(
                x, x, x, 8, 2, weight, None, None, None, False, 0.0, out, None, **options
            )[0]

        given = (torch.randn(shape).div(3).requires_grad_() for shape in ((LENGTH, 2, 8), (24, 8), (8, 8)))
        return on_both(learn, attend, *given)

    assert_close(*learner().xla_run(run, num_cores=cores), rtol=1e-4, atol=1e-3)
