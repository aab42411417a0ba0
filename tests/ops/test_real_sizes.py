"""What the replacements' graphs move at real sizes, and what they keep of float32 where a TPU would round."""

from helpers import *
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_xla.ops import distances, resizing, sampling, scattering

MOVES = re.compile(r"= \w+\[([\d,]*)\]\S* (gather|scatter)\(\w+\[[\d,]*\]\S* \S+ \w+\[([\d,]*)\]")


def size(dims):
    return math.prod(int(n) for n in dims.split(",") if n)


def traced(learn, function):
    "Counts for the graph of `function` and of its gradients. It is never compiled, and its inputs are never made."
    import torch_xla

    device, inputs = one_param(learn.model).device, []

    def x(*shape, dtype=torch.float32):
        inputs.append(torch.ones(shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point))
        return inputs[-1]

    result = function(x)
    grads = torch.autograd.grad(result, [t for t in inputs if t.requires_grad], torch.ones_like(result))
    text = torch_xla._XLAC._get_xla_tensors_hlo([result, *grads])
    moves = MOVES.findall(text)
    assert len(moves) == len(re.findall(r" (?:gather|scatter)\(", text))
    return dict(
        indices=sum(size(indices) for _, _, indices in moves),
        gathered=sum(size(shape) for shape, kind, _ in moves if kind == "gather") / result.numel(),
        products=text.count(" dot("),
        operations=text.count(" = "),
    )


def resize(*shape, **options):
    return lambda x: F.interpolate(x(*shape, dtype=torch.bfloat16), mode="bilinear", **options)


def with_image_features(x):
    tokens = x(1, 2048, 4096)
    return tokens.masked_scatter(x(1, 2048, dtype=torch.bool)[..., None].expand_as(tokens), x(576, 4096))


def bags(x):
    return F.embedding_bag(x(8192, dtype=torch.long), x(30000, 256), x(64, dtype=torch.long), mode="max")


# With the most indices in all, and the most elements that are gathered for each one of the result.
CASES = {
    "SegFormer's logits": (resize(8, 150, 128, 128, size=512), 0, 0),
    "U-Net's upsampling": (resize(8, 64, 256, 256, scale_factor=2, align_corners=True), 0, 0),
    "DeepLab's logits": (resize(8, 21, 65, 65, size=513), 8 * 513, 2.3),
    "deformable attention": (
        lambda x: F.grid_sample(x(64, 256, 32, 32), x(64, 300, 4, 2), align_corners=False),
        8 * 64 * 1200,
        4,
    ),
    "image features": (with_image_features, 2 * 2048, 1),
    "audio frames": (lambda x: x(8, 160000).unfold(1, 400, 160), 0, 0),
    "Longformer's chunks": (
        lambda x: x(12, 4096, 64).as_strided((12, 15, 512, 64), (4096 * 64, 256 * 64, 64, 1)),
        2 * 12 * 15 * 512,
        1,
    ),
    "dilated pooling": (lambda x: F.max_pool2d(x(32, 64, 112, 112), 3, 2, 1, 2), 0, 0),
    "pairs": (lambda x: F.pdist(x(1024, 512)), 1024 * 1023, 1),
    "bags": (bags, 6 * 8192, 2 * 8192 / 64),
}


@on(1)
@pytest.mark.parametrize("name", CASES)
def test_few_indices_and_no_product(cores, name):
    function, indices, gathered = CASES[name]
    found = learner().xla_run(traced, function, num_cores=cores)
    assert found["indices"] <= indices and found["gathered"] <= gathered and not found["products"], found
    assert found["operations"] < 4000, found


class Rounding(TorchDispatchMode):
    "Rounds a product's inputs to bfloat16, as a TPU does."

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = pytree.tree_map(lambda t: t.bfloat16().float(), args)
        return func(*args, **kwargs or {})


def with_gradients(function, *inputs):
    inputs = [t.clone().requires_grad_() for t in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(
        result, inputs, torch.linspace(-1, 1, result.numel()).view_as(result).to(result)
    )


def test_distances_do_not_depend_on_a_products_rounding():
    set_seed(0)
    a, b = torch.randn(2, 40, 256) + 3, torch.randn(50, 256) + 3
    exact = [t.float() for t in with_gradients(torch.cdist, a.double(), b.double())]
    with Rounding():
        found, to_itself = with_gradients(distances.cdist, a, b), distances.cdist(b, b).diagonal()
        rounded = (2 * (b * b).sum(1) - 2 * (b @ b.T).diagonal()).abs().sqrt()
    assert_close(found, tuple(exact), rtol=1e-4, atol=1e-4)
    assert to_itself.max() < 0.1 and rounded.max() > 1


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 512, 300), (2, 1, 4, 1, 3)])
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_a_grid_does_not_depend_on_a_products_rounding(shape, corners):
    theta = torch.randn(2, len(shape) - 2, len(shape) - 1)
    wanted = with_gradients(lambda t: F.affine_grid(t, shape, corners), theta.double())
    with Rounding():
        found = with_gradients(lambda t: sampling.affine_grid(t, shape, corners), theta)
    assert_close(found[0], wanted[0].float())
    assert_close(found[1], wanted[1].float(), rtol=1e-4, atol=1e-2)  # a sum over 150,000 points


@pytest.mark.parametrize("lengths", [(5, 6), (1, 3), (3, 4, 2)])
def test_every_kind_of_sampling(lengths):
    set_seed(0)
    modes = ["bilinear", "nearest", "bicubic"][: 5 - len(lengths)]
    image, grid = torch.randn(2, 3, *lengths), 2 * torch.randn(2, *[5] * len(lengths), len(lengths))
    for mode, padding, corners in itertools.product(modes, ["zeros", "border", "reflection"], [False, True]):
        options = dict(mode=mode, padding_mode=padding, align_corners=corners)
        found, wanted = (
            with_gradients(partial(f, **options), image, grid) for f in (sampling.grid_sample, F.grid_sample)
        )
        assert_close(found, wanted, rtol=1e-4, atol=1e-4, msg=lambda text, options=options: f"{options}: {text}")


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_a_large_mask(share):
    set_seed(0)
    x, mask = torch.randn(30, 512), torch.rand(30, 512) < share
    source = torch.randn(int(mask.sum()) + 1)
    found = with_gradients(lambda x, source: scattering.masked_scatter(x, mask, source), x, source)
    assert_close(found, with_gradients(lambda x, source: x.masked_scatter(mask, source), x, source), rtol=0, atol=0)


@pytest.mark.parametrize("size", [64, 50, 9])
def test_a_nan_stays_where_it_is_in_a_resized_image(size):
    image = torch.rand(1, 1, 16, 16)
    image[..., 5, 7], image[..., 12, 3] = math.nan, math.inf
    found, wanted = (f(image, size, mode="bilinear") for f in (resizing.interpolate, F.interpolate))
    assert_close(found, wanted, equal_nan=True)


@on(1)
def test_a_tpus_own_resizing_is_kept_where_xla_is_right(cores):
    "XLA:CPU has the same arguments for it, and so the same sampling."
    amounts = [dict(size=(9, 20)), dict(size=3), dict(scale_factor=(2, 3.0)), dict(scale_factor=1.5)]
    calls = [dict(amount, mode="bilinear", align_corners=corners) for amount in amounts for corners in (False, True)]
    x = torch.rand(2, 3, 7, 5)

    def as_on_a_tpu(learn):
        from fastai_xla.backend.modes import set_aside

        tpu, there = SimpleNamespace(in_host_memory=False, mesh=None), x.to(one_param(learn.model).device)
        with set_aside():
            return [resizing.by_the_tpus_kernel(tpu, resizing.interpolate, there, **call).cpu() for call in calls]

    assert [resizing.suits_xla(x, **call) for call in calls] == [True] * 6 + [False] * 2
    assert_close(learner().xla_run(as_on_a_tpu, num_cores=cores), [F.interpolate(x, **call) for call in calls])
