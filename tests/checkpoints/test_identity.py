"""An experiment's description changes with all that decides what it learns, and with nothing else."""

import json
import shutil

from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, BaseTokenizer, TextDataLoaders, Tokenizer, awd_lstm_clas_config
from fastai.text.all import text_classifier_learner as classifier
from helpers import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset

from fastai_xla.checkpoints.identity import datasets, effects, experiment


def described(learn):
    learn.opt or learn.create_opt()
    found = experiment.Experiment(learn, noop)
    description = json.loads(json.dumps(found.describe()))
    assert not found.unread
    return description


def differences(learn, other):
    saved, now = described(learn), described(other)
    return [experiment.in_words(saved, now, key) for key in experiment.differing(saved, now)]


def cell(source, name, number=1):
    "What a notebook's cell of that `number` defines as `name`."
    space = {"__name__": "__main__", "nn": nn, "torch": torch, "Callback": Callback}
    exec(compile("\n" * number + textwrap.dedent(source), f"<cell {number}>", "exec"), space)
    return space[name]


SCALED = """
    factor = {}
    class Scaled(nn.Module):
        def forward(self, x):
            return x {} factor if x.ndim in {{1, 2, 'a', 'b'}} else x
"""


def scaled(factor=2, sign="*", number=1):
    return lambda: mlp(cell(SCALED.format(factor, sign), "Scaled", number)())


def with_data(change):
    return dict(dls=dict(data=change(*digits())))


def one_changed(t):
    t[150] += 1
    return t


class Shifted(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.register_buffer("shift", torch.full((16,), by), persistent=False)


ACT = nn.ReLU()
CHANGES = {  # the learner before, the learner after, and the words
    "one row": ({}, with_data(lambda x, y: (one_changed(x), y)), "the training data differs"),
    "one label": ({}, with_data(lambda x, y: (x, one_changed(y))), "the training data differs"),
    "validation labels": ({}, with_data(lambda x, y: (x, torch.cat([y[:200], 9 - y[200:]]))), "the validation data"),
    "labels among rows": ({}, with_data(lambda x, y: (x, torch.cat([y[:200].flip(0), y[200:]]))), "training data"),
    "shuffle": ({}, dict(dls=dict(shuffle=False)), "`shuffle` of the training loader is True there"),
    "loss": ({}, dict(loss_func=LabelSmoothingCrossEntropy()), "the loss is"),
    "smoothing": ({}, dict(loss_func=CrossEntropyLossFlat(label_smoothing=0.1)), "`label_smoothing` of the loss"),
    "class weights": (*(dict(loss_func=nn.CrossEntropyLoss(torch.arange(10.0) + i)) for i in (1, 2)), "`weight`"),
    "loss's code": (dict(loss_func=lambda p, y: p.sum()), dict(loss_func=lambda p, y: p.mean()), "the loss differs"),
    "dropout": (*(dict(model=partial(mlp, nn.Dropout(p))) for p in (0.1, 0.5)), "`p` of the layer `1` is 0.1 there"),
    "activation": (*(dict(model=partial(mlp, act)) for act in (ACT, nn.GELU())), "is ReLU there, and GELU here"),
    "layer used again": (*(dict(model=lambda n=n: nn.Sequential(*mlp(ACT), *[ACT] * n)) for n in (0, 1)), "is new"),
    "function in a layer": (*(dict(model=partial(mlp, Lambda(f))) for f in (torch.sin, torch.cos)), "`func`"),
    "forward": (dict(model=scaled()), dict(model=scaled(sign="+")), "the layer `1` differs in its code"),
    "global variable": (dict(model=scaled()), dict(model=scaled(3)), "the layer `1` differs in its code"),
    "unsaved buffer": (*(dict(model=partial(mlp, Shifted(by))) for by in (1, 2)), "differs in its `shift`"),
    "precision": ({}, dict(model=lambda: mlp().bfloat16()), "precision"),
    "transform": (*(dict(dls=dict(after_batch=Transform(f))) for f in (lambda x: x + 1, lambda x: x + 2)), "transform"),
    "MixUp": ({}, dict(cbs=MixUp()), "the callback `MixUp` is new"),
    "alpha": (dict(cbs=MixUp(0.4)), dict(cbs=MixUp(0.2)), "the callback `MixUp` differs"),
    "GradientClip": (dict(cbs=GradientClip(1.0)), dict(cbs=GradientClip(2.0)), "`max_norm`"),
    "tracker": (*(dict(cbs=EarlyStoppingCallback(comp=f)) for f in (np.less, np.less_equal)), "`comp`"),
    "momentum": ({}, dict(opt_func=partial(Adam, mom=0.5)), "`mom` of the optimizer is 0.9 there, and 0.5 here"),
    "betas": (
        *(dict(opt_func=partial(OptimWrapper, opt=torch.optim.Adam, betas=(0.9, b))) for b in (0.9, 0.99)),
        "of the optimizer is 0.9 there, and 0.99 here",
    ),
    "Lookahead": (*(dict(opt_func=partial(lambda *a, k, **o: Lookahead(SGD(*a, **o), k), k=k)) for k in (5, 6)), "`k`"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named(name):
    before, after, words = CHANGES[name]
    assert words in "; ".join(differences(learner(**before), learner(**after)))
    assert not differences(learner(**after), learner(2, **after, seed=1))


def test_the_order_of_rows_counts_only_if_they_are_not_shuffled():
    data = [torch.cat([column[:200].flip(0), column[200:]]) for column in digits()]
    assert not differences(learner(), learner(dls=dict(data=data)))
    assert differences(learner(dls=dict(shuffle=False)), learner(dls=dict(shuffle=False, data=data)))


class Pairs(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.x, self.y = (column[list(rows)] for column in digits())

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


SETS = {
    "Subset": lambda rows: Subset(TensorDataset(*digits()), rows),
    "the user's class": Pairs,
    "a list": lambda rows: list(Pairs(rows)),
}


@pytest.mark.parametrize("kind", SETS)
def test_a_fold_is_told_from_a_split_with_no_seed(kind):
    def split_by(valid):
        sets = map(SETS[kind], (sorted(set(range(150)) - set(valid)), list(valid)))
        return Learner(DataLoaders(*(TorchLoader(s, 8, shuffle=True) for s in sets)), mlp(), F.cross_entropy)

    def needs_seed(*learners):
        assert differences(*learners)
        splits = (datasets.describe_split(*experiment.Experiment(learn, noop).items()) for learn in learners)
        return datasets.is_drawn_anew(*splits)

    assert not differences(split_by(range(50)), split_by(range(50)))
    assert not needs_seed(split_by(range(50)), split_by(range(50, 100)))
    assert needs_seed(*(split_by(random.Random(seed).sample(range(150), 50)) for seed in (0, 1)))


class Wrapped:
    def __init__(self, dl):
        self.dl = dl

    def __iter__(self):
        return iter(self.dl)


def arrow(rows):
    import datasets

    return datasets.Dataset.from_dict({"x": list(range(100))}).select(rows).with_format("torch")


@pytest.mark.parametrize(
    "load", [lambda rows: Wrapped(TorchLoader(Pairs(rows), 8)), lambda rows: TorchLoader(arrow(rows))]
)
def test_the_rows_of_a_wrapped_loader_and_of_an_arrow_table(load):
    def make(step):
        return Learner(DataLoaders(load(range(0, 20 * step, step)), load(range(10))), mlp(), F.cross_entropy)

    assert not differences(make(2), make(2))
    assert "the training data differs" in "; ".join(differences(make(2), make(3)))


def write_images(root):
    for i in range(80):
        (path := Path(root, ("train", "valid")[i >= 70], "ab"[i % 2], f"{i}.png")).parent.mkdir(
            exist_ok=True, parents=True
        )
        Image.new("RGB", (12, 12), (i, 0, 0)).save(path)


def images(root="data", max_rotate=10.0):
    tfms = [*aug_transforms(size=8, min_scale=0.7, max_rotate=max_rotate), RandomErasing(), Normalize()]
    dls = ImageDataLoaders.from_folder(root, bs=4, item_tfms=RandomResizedCrop(10), batch_tfms=tfms, num_workers=0)
    return Learner(dls, nn.Sequential(ConvLayer(3, 4), create_head(4, 2)))


def table(labels="pq"):
    columns = dict(user=list("xyzw") * 10, label=list(labels) * 20, score=[*range(39), None])
    return pd.DataFrame(columns | dict(text=[f"a b c rare{i}" for i in range(40)], valid=[False] * 32 + [True] * 8))


def tabular(labels="pq"):
    procs = [Categorify, FillMissing, Normalize]
    dls = TabularDataLoaders.from_df(table(labels), ".", procs, ["user"], ["score"], "label", valid_idx=[0, 1], bs=4)
    return tabular_learner(dls)


def collab(labels="pq"):
    return collab_learner(CollabDataLoaders.from_df(table(labels).fillna(0), seed=0, bs=4))


def texts(labels="pq"):
    tokenizer = Tokenizer.from_df("text", tok=BaseTokenizer(), n_workers=0)
    options = dict(text_col="text", label_col="label", valid_col="valid", bs=4, num_workers=0)
    dls = TextDataLoaders.from_df(table(labels), tok_tfm=tokenizer, **options)
    return classifier(dls, AWD_LSTM, pretrained=False, config=awd_lstm_clas_config | dict(emb_sz=8, n_hid=8))


@pytest.mark.parametrize("make", [tabular, collab, texts])
def test_fastais_applications(make):
    (used := make()).dls.one_batch()
    used.get_preds()
    assert not differences(make(), used)
    assert "the training data differs" in "; ".join(differences(make(), make("qp")))


def test_image_files_are_known_in_any_folder_without_being_read(monkeypatch):
    write_images("data")
    shutil.copytree("data", "another/place")
    first, moved, rotated = images(), images(Path("another/place").resolve()), images(max_rotate=20.0)
    moved.dls.one_batch()
    moved.get_preds()
    with monkeypatch.context() as patch:
        read = []
        for module, name in (Image, "open"), (os, "pread"):
            patch.setattr(module, name, lambda *args, **kwargs: read.append(args))
        assert not differences(first, moved) and not read
    assert "the transform `Flip`" in "; ".join(differences(first, rotated))
    saved = described(first)
    Path("data/train/a/0.png").rename("data/train/b/0.png")
    assert experiment.differing(saved, described(images())) == [("the training data", datasets.ITEMS)]


def test_what_a_unets_hooks_hold_is_no_setting():
    def make():
        encoder = nn.Sequential(ConvLayer(3, 4), ConvLayer(4, 4, stride=2), ConvLayer(4, 4, stride=2))
        return learner(model=lambda: DynamicUnet(encoder, 2, (8, 8)))

    assert not differences(make(), make())


def lora():
    import transformers as hf
    from peft import LoraConfig, get_peft_model

    from fastai_xla.hf.learner import hf_learner

    items = [dict(input_ids=ids, labels=ids) for ids in torch.arange(32).view(4, 8).repeat(4, 1).tolist()]
    dls = DataLoaders(*(TorchLoader(items, 4, train, collate_fn=hf.default_data_collator) for train in (True, False)))
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    return hf_learner(dls, get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"])))


def test_a_table_of_file_names_and_a_label_function():
    write_images("data")
    shutil.copytree("data", "copy")

    def make(root, labels):
        names = [str(path.relative_to(root)) for path in sorted(get_image_files(root))]
        block = DataBlock(
            (ImageBlock, CategoryBlock),
            get_x=ColReader("name", pref=Path(root)),
            get_y=lambda row: labels[Path(row["name"]).name],
            splitter=RandomSplitter(seed=0),
        )
        return Learner(block.dataloaders(pd.DataFrame({"name": names}), bs=4), mlp())

    labels = {f"{i}.png": i % 2 for i in range(80)}
    assert not differences(make("data", labels), make("copy", labels))
    assert differences(make("data", labels), make("data", labels | {"7.png": 0}))


@pytest.mark.parametrize(
    "body, watches",
    [
        ("print(self.epoch, self.loss.item(), self.opt.hypers[0]['lr'])", True),
        ("self.seen = [*self.recorder.values, len(self.yb[0])]", True),
        ("open('log', 'a').write(str(self.smooth_loss))", True),
        ("self.learn.loss_grad *= 2", False),
        ("self.learn.xb = (self.x + 1,)", False),
        ("self.x.mul_(2)", False),
        ("self.x[0] = 0", False),
        ("self.opt.set_hyper('lr', 0)", False),
        ("self.model.eval()", False),
        ("torch.manual_seed(0)", False),
        ("raise CancelBatchException", False),
    ],
)
def test_a_callback_that_only_watches(body, watches):
    cb = cell(f"class Own(Callback):\n def after_batch(self): {body}", "Own")()
    assert effects.only_watches(cb) == watches
    assert bool(differences(learner(), learner(cbs=[cb, CSVLogger(), ShowGraphCallback()]))) != watches


def in_a_kernel(number):
    "Described with that `number` for the seed and for the cell."
    write_images(f"data{number}")
    learners = (
        learner(model=scaled(number=number), seed=number, cbs=MixUp()),
        images(f"data{number}"),
        tabular(),
        texts(),
    )
    return [described(learn) for learn in learners]


@full
def test_another_kernel_gives_the_same_description():
    source = "from test_identity import *\nPath('found').write_text(json.dumps(in_a_kernel(7)))"
    run_script(source, PYTHONHASHSEED="7")
    assert json.loads(Path("found").read_text()) == in_a_kernel(1)
