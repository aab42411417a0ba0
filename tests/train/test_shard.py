"""`shard=True` trains as plain fastai does, and no core holds more than its share."""

import transformers as hf
from helpers import *
from peft import LoraConfig, PeftModel, get_peft_model

from fastai_xla import faults
from fastai_xla.tpu.hardware import Hardware
from fastai_xla.tpu.variables import worker_env

CORES, WORDS, LENGTH = 8, 203, 6  # the cores do not divide the vocabulary
SHARD = dict(shard=True)
ON_CORES = dict(num_cores=CORES, shard=True)
steady_adam = partial(Adam, eps=1e-3)  # or a gradient of rounding errors makes a whole step
pytestmark = pytest.mark.usefixtures("programs")  # so that they share their workers


def bytes_by_core(tensors):
    "Inside a call, what the device itself has of `tensors` on each core."
    import torch_xla

    from fastai_xla.util.trees import plain

    torch_xla.sync(wait=True)
    parts = torch_xla._XLAC._get_local_shards([plain(t) for t in tensors])
    return [sum(each[core][0].nbytes for each in parts) for core in range(CORES)]


def bytes_moved(way):
    "Inside a call, torch_xla's total for the process, over all cores."
    import torch_xla.debug.metrics as met

    return (met.metric_data(way) or [0, 0])[1]


def largest_share(tensors):
    return max(bytes_by_core(tensors)) / sum(t.nbytes for t in tensors)


def shares(learn):
    "The largest core's share of the weights, the optimizer's state and any gradients."
    from fastai_xla.adapters.optimizers import state_tensors

    learn._xla_step.replayer.write_back()
    weights = list(learn.model.parameters())
    state = state_tensors(learn.opt)
    with torch._C.DisableTorchFunction():  # or asking for a zeroed gradient would make it
        groups = weights, state, [p.grad for p in weights if p.grad is not None]
        return [largest_share(group) for group in groups if group]


class Shares(Callback):
    "Looks at the device after every step."

    run_valid, seen = False, ()

    def after_batch(self):
        self.seen = (*self.seen, shares(self.learn))

    def assert_split(self, steps):
        assert len(self.seen) == steps and max(map(max, self.seen)) <= 1.15 / CORES, self.seen


def assert_replayed(learn, at_least):
    report = learn.xla_report()
    assert report.cores == CORES and report.replayed >= at_least and "through the host" not in str(report), report


class Odd(Module):
    "Sizes that the cores do not divide, a tied weight, a convolution and BatchNorm."

    def __init__(self):
        self.conv = nn.Sequential(nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 15, 3, bias=False), nn.BatchNorm2d(15))
        self.up, self.a, self.b = nn.Linear(60, 203), nn.Linear(203, 203), nn.Linear(203, 203)
        self.b.weight = self.a.weight
        self.head = nn.Sequential(nn.Linear(203, 17), nn.Linear(17, 17), nn.Linear(17, 10))  # 17 rows fill six cores

    def forward(self, x):
        return self.head(self.b(self.a(self.up(self.conv(x).flatten(1)).tanh()).tanh()))


def odd(cores=1, opt_func=steady_adam, **kwargs):
    return learner(cores, Odd, opt_func=opt_func, lr=1e-3, **kwargs)


class Logits(Module):
    def __init__(self, lm):
        self.lm = lm

    def forward(self, ids):
        return self.lm(input_ids=ids, use_cache=False).logits


def llama(layers=1, width=64, dtype=torch.float32):
    sizes = dict(hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=2)
    return pretrained(hf.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, **sizes), dtype)


def gpt2():
    no_dropout = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    return pretrained(hf.GPT2Config(vocab_size=WORDS, n_positions=8, n_embd=96, n_layer=1, n_head=2, **no_dropout))


def mixtral(dtype=torch.float32, width=64):
    sizes = dict(hidden_size=width, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
    return pretrained(hf.MixtralConfig(vocab_size=WORDS, num_key_value_heads=1, num_local_experts=4, **sizes), dtype)


def pretrained(config, dtype=torch.float32):
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("pretrained")
    return hf.AutoModelForCausalLM.from_pretrained("pretrained", dtype=dtype)


def lora(checkpointed=False, **kwargs):
    lm = llama(**kwargs)
    if checkpointed:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is not in every release
            lm.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(lm, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


def language_learner(cores=1, lm=lora, steps=4):
    ids = torch.randint(WORDS, (steps * BS + BS // 8, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    dls = dict(data=(ids[:, :-1], ids[:, 1:]), train=steps * BS, valid=BS // 8)
    return learner(cores, lambda: Logits(lm()), dls, opt_func=steady_adam)


def test_any_model_trains_as_in_plain_fastai_and_stays_split():
    def make(cores):
        return odd(cores, cbs=[GradientAccumulation(2 * BS), GradientClip(0.5)])

    learn = both(CORES, "fit_one_cycle", 2, make=make, options=SHARD)
    assert_replayed(learn, 40)
    assert learn.model.a.weight is learn.model.b.weight and learn.dls.train.bs == BS // CORES
    learn.xla_fit(1, cbs=(seen := Shares()), **ON_CORES)
    seen.assert_split(steps=6)
    assert {len(step) for step in seen.seen} == {2, 3}  # every other step leaves its gradients


def test_zeroed_gradients_that_a_callback_asks_for_are_split():
    class Asking(Shares):
        def after_batch(self):
            assert all(p.grad is not None for p in self.model.parameters())
            self.learn._xla_step.replica.sync()
            super().after_batch()

    odd(CORES).xla_fit(1, cbs=(seen := Asking()), **ON_CORES)
    seen.assert_split(steps=6)
    assert {len(step) for step in seen.seen} == {3}


def test_pytorchs_optimizer_stays_split_through_a_load():
    def fit_load_fit(learn):
        learn.fit(1)
        learn.save("saved")
        learn.fit(1)
        before = learn.model.a.weight.is_cpu or bytes_moved("OutboundData")
        learn.load("saved")
        after_load = learn.model.a.weight.is_cpu or (shares(learn), bytes_moved("OutboundData") - before)
        learn.fit(1)
        return after_load

    make = partial(odd, opt_func=partial(OptimWrapper, opt=torch.optim.AdamW, eps=1e-3))
    fit_load_fit(plain := make(1))
    learn = make(CORES, cbs=(seen := Shares()))
    held, sent = learn.xla_run(fit_load_fit, **ON_CORES)
    once = sum(t.nbytes for t in learn.model.state_dict().values()) + 2 * sum(p.nbytes for p in params(learn.model))
    assert max(held) <= 1.15 / CORES and once <= sent <= 1.15 * once
    seen.assert_split(steps=18)
    assert_same_training(learn, plain)


def test_fine_tune_with_trackers_and_its_files():
    def make(cores):
        def splitter(model):
            return [params(model.conv) + params(model.up), params(model)[5:]]

        return odd(cores, splitter=splitter, cbs=[SaveModelCallback(fname=f"best{cores}"), EarlyStoppingCallback()])

    learn = both(CORES, "fine_tune", 1, make=make, options=SHARD)
    assert_close(torch.load(f"models/best{CORES}.pth"), torch.load("models/best1.pth"), **WEIGHTS)
    learn.dls.new_empty = partial(DataLoaders, DataLoader([]), DataLoader([]))  # which a `TensorDataset` lacks
    learn.xla_run(lambda learn: learn.export("inside.pkl"), **ON_CORES)
    assert b"xla" not in Path("inside.pkl").read_bytes()
    assert_same_weights(load_learner("inside.pkl"), learn, atol=0)


@pytest.mark.parametrize("sizes", [(16, 37), *in_full((3, 7), (8, 1))])
def test_predictions_at_the_loaders_own_batch_size(sizes):
    bs, valid = sizes
    learn = odd(CORES, dls=dict(valid=valid), metrics=[accuracy, F1Score(average="macro"), lambda p, y: p.std()])
    learn.dls.valid.bs = bs
    assert_close(learn.xla_get_preds(with_loss=True, **ON_CORES), learn.get_preds(with_loss=True), **WEIGHTS)
    assert_close(tensor(learn.xla_validate(**ON_CORES)), tensor(learn.validate()), **WEIGHTS)


@pytest.mark.parametrize("lm", [gpt2, partial(lora, True), *in_full(llama, lora)])
def test_a_language_model_trains_and_saves_itself(lm):
    learn = both(CORES, "fit", 1, make=partial(language_learner, lm=lm), options=SHARD)
    learn.xla_run(lambda learn: learn.model.lm.save_pretrained("saved"), **ON_CORES)
    loaded = hf.AutoModelForCausalLM.from_pretrained("pretrained" if isinstance(learn.model.lm, PeftModel) else "saved")
    loaded = PeftModel.from_pretrained(loaded, "saved") if isinstance(learn.model.lm, PeftModel) else loaded
    assert_close(loaded.state_dict(), learn.model.lm.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("lm, adapters", [(lora, {torch.float32}), (mixtral, set())], ids=["lora", "experts"])
@full
def test_bfloat16(lm, adapters, weights):
    plain, learn = language_learner(lm=lm), language_learner(CORES, partial(lm, dtype=weights)).to_bf16()
    plain.fit(2)
    learn.xla_fit(2, **ON_CORES)
    assert_close(
        numbers([learn.recorder.losses]), numbers([plain.recorder.losses]), rtol=0, atol=2**-5
    )  # one step at 5
    assert {p.dtype for p in learn.model.parameters()} == {weights, *adapters}
    assert_replayed(learn, 6)


@full
def test_checkpointed_experts_with_biases_and_whole_weights():
    def gpt_oss():
        sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, head_dim=16)
        experts = dict(num_local_experts=3, num_experts_per_tok=2, num_key_value_heads=1)
        lm = pretrained(hf.GptOssConfig(vocab_size=WORDS, **sizes, **experts))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            lm.gradient_checkpointing_enable({"use_reentrant": False})
        return lm

    both(CORES, "fit", 1, make=partial(language_learner, lm=gpt_oss), options=dict(spmd=True))


def test_a_mixture_of_experts():
    learn = both(CORES, "fit", 2, make=partial(language_learner, lm=mixtral), options=SHARD)
    assert_replayed(learn, 6)
    learn.xla_fit(1, cbs=(seen := Shares()), **ON_CORES)
    seen.assert_split(steps=4)


def compiled_step(learn, programs):
    "Train for an epoch. Returns the step's program on one core, and the bytes that it takes there."
    earlier = set(programs.iterdir())
    learn.xla_fit(1, cbs=Callback(before_validate=lambda cb: throw(CancelValidException)), **ON_CORES)
    new = sorted(set(programs.iterdir()) - earlier)
    texts = [path.read_text() for path in new if path.name.endswith("after_optimizations.txt")]
    reports = [path.read_text() for path in new if path.name.endswith("memory-usage-report.txt")]
    return max(texts, key=len), max(int(re.search(r"Total bytes(?: used)?: (\d+)", report)[1]) for report in reports)


def gathered(step):
    "The shape of each all-gather's result."
    return [tuple(map(int, shape.split(","))) for shape in re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", step)]


def test_no_core_holds_the_model_or_all_rows(programs):
    learn = language_learner(CORES, partial(lora, layers=6, width=256), steps=1)
    step, memory = compiled_step(learn, programs)
    assert f"[{BS // CORES * LENGTH},{WORDS}]" in step  # a core's own logits
    of_all_rows = set(re.findall(rf"f32\[(?:{BS},{LENGTH}|{BS * LENGTH}),([\d,]+)\]", step))
    assert of_all_rows <= {str(256 // CORES)}  # each core looks up its own columns of the embedding
    assert memory < 0.5 * sum(p.nbytes for p in learn.model.parameters())
    assert 6 * 7 <= len(gathered(step)) <= 6 * 14 + 4 and not any(8 in shape for shape in gathered(step))  # no adapter


def test_a_weight_can_be_gathered_while_the_layer_before_runs():
    def waits_for(learn):
        "Which of four inputs each of four weights depends on."
        replica = learn._xla_step.replica
        inputs = replica.upload([torch.zeros(CORES, 20 + i) for i in range(4)])
        with replica.mesh.step():
            weights = [replica.mesh.operands(x, torch.ones(32, 32).to(x.device))[1] for x in inputs]
        taken = [replica.graphs.graph_inputs([weight]) for weight in weights]
        return [{t.shape[1] - 20 for t in each if t.shape[:1] == (CORES,)} for each in taken]

    assert odd(CORES).xla_run(waits_for, **ON_CORES) == [{0}, {0}, {0, 1}, {1, 2}]


def test_each_core_routes_its_own_tokens(programs):
    step, _ = compiled_step(language_learner(CORES, partial(mixtral, width=96), steps=1), programs)
    tokens = BS * LENGTH
    assert not re.findall(
        rf"f32\[(?:{tokens}|{tokens},2|{2 * tokens}|{CORES},{2 * tokens // CORES}),(?:96|128|256)\]", step
    )
    assert f"f32[8,{2 * tokens // CORES // 4},256]" in step  # a core's eight tiles


def test_long_texts_and_a_large_vocabulary(programs):
    from test_long_texts import BLOCK, LENGTH, WORDS

    def make(cores):
        sizes = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
        set_seed(0)
        model = Logits(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, **sizes)))
        nn.init.normal_(model.lm.lm_head.weight)
        ids = torch.randint(WORDS, (CORES, LENGTH + 1))
        dls = DataLoaders(*[DataLoader(TensorDataset(ids[:, :-1], ids[:, 1:]), bs=CORES // cores)] * 2)
        return Learner(dls, model, CrossEntropyLossFlat(), opt_func=SGD, lr=0.1)

    plain, learn = make(1), make(CORES)
    plain.fit(1, cbs=Callback(before_validate=lambda cb: throw(CancelValidException)))
    step, _ = compiled_step(learn, programs)
    assert_same_weights(learn, plain)
    largest = max(math.prod(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", step))
    assert largest == BLOCK  # of one core's logits


def test_the_upload_sends_each_core_its_share_alone():
    def look(learn):
        return bytes_moved("OutboundData"), largest_share(params(learn.model))

    learn = odd(CORES)
    before, _ = learner(CORES).xla_run(look, **ON_CORES)  # which leaves none of the other's weights on the cores
    after, held = learn.xla_run(look, **ON_CORES)
    assert held <= 1.15 / CORES and 1 <= (after - before) / sum(p.nbytes for p in params(learn.model)) <= 1.15


def shared_bytes(learn):
    return os.fstat(learn._xla_step.replica.link.arena).st_blocks * 512


def test_the_shared_memory_gives_up_the_weights_and_keeps_what_is_still_in_use():
    def look(learn):
        return shared_bytes(learn), learn.rows.sum(), learn.column.sum()

    learn = learner(
        CORES, lambda: mlp(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in "ab"), nn.Linear(1024, 16))
    )
    weight = learn.model[2].weight.detach()
    learn.rows, learn.column = np.ones(2**15), weight.numpy()[:, 0]
    for _ in range(2):
        shared, rows, column = learn.xla_run(look, **ON_CORES)
        assert weight.nbytes < shared < 1.5 * weight.nbytes and (rows, column) == (2**15, learn.column.sum())


@pytest.mark.parametrize("in_host_memory", [True, False])
def test_only_a_chips_frozen_weights_wait_in_the_shared_memory(in_host_memory):
    def say(learn, value):
        learn._xla_step.replica.in_host_memory = value

    learn = learner(
        CORES,
        lambda: mlp(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in "ab"), nn.Linear(1024, 16)),
        dls=dict(train=BS),
    )
    frozen = learn.model[2].weight.requires_grad_(False).nbytes
    learn.fit(1)  # so that the optimizer's state travels too
    learn.xla_run(say, in_host_memory, **ON_CORES)
    shared = learn.xla_run(shared_bytes, **ON_CORES)
    learn.xla_run(say, True, **ON_CORES)
    assert shared // frozen == (0 if in_host_memory else 1)  # the other matrix, and each of its averages, is as large


def test_frozen_weights_are_not_read_back():
    def bytes_read(learn):
        return bytes_moved("InboundData")

    learn = language_learner(CORES)
    before = learn.xla_run(bytes_read, **ON_CORES)
    learn.xla_fit(1, **ON_CORES)
    trained = sum(p.nbytes for p in learn.model.parameters() if p.requires_grad)
    assert (
        trained < learn.xla_run(bytes_read, **ON_CORES) - before < 12 * trained
    )  # with Adam's state, three times over
    assert sum(p.nbytes for p in learn.model.parameters()) > 24 * trained


def throw(error):
    raise error


def test_a_copy_of_the_model_that_a_callback_keeps():
    from test_learners import Teacher

    both(CORES, "fit", 1, make=partial(learner, cbs=Teacher), options=SHARD)


@full
def test_images_with_augmentation_at_test_time():
    pixels = (digits()[0] * 255).byte().view(-1, 8, 8).numpy()

    def make(cores):
        set_seed(0)
        block = DataBlock(
            (ImageBlock(PILImageBW), CategoryBlock),
            get_x=lambda i: pixels[i],
            get_y=lambda i: i % 2,
            splitter=IndexSplitter(range(11)),
        )
        model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(32 * 36, 2))
        return Learner(block.dataloaders(range(107), bs=BS // cores, num_workers=0), model, opt_func=SGD)

    learn = both(CORES, "fit", 1, make=make, options=SHARD)
    assert_close(learn.xla_tta(n=1, **ON_CORES), learn.tta(n=1), **WEIGHTS)


def test_a_stopped_fit_goes_on_split():
    from sessions import StopAt, assert_same_run

    whole = odd(CORES)
    whole.xla_fit_one_cycle(2, **ON_CORES)
    for stop in ((1, 2), ()):
        learn, seen = odd(CORES), Shares()
        learn.xla_fit_one_cycle(2, cbs=[XLAResume("run", 600, 1e6), StopAt(*stop), seen], **ON_CORES)
        assert (len(learn.recorder.lrs) < 12) == bool(stop)
    seen.assert_split(steps=12)
    assert_same_run(learn, whole)


def test_a_stream_gives_every_core_its_batch():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*(column[:200] for column in digits()), strict=True)

    def make(cores):
        learn = odd(cores)
        learn.dls.train = DataLoader(Rows(), bs=BS // cores, n=200, drop_last=True)
        return learn

    both(CORES, "fit", 1, make=make, options=SHARD)


def test_a_graph_moves_an_input_that_is_split_another_way():
    def run(learn):
        import torch_xla.distributed.spmd as xs

        replica, value = learn._xla_step.replica, torch.arange(1024.0).view(32, 32)
        result = [replica.upload([value])[0] + 1]
        key = replica.graphs.graph_hash(result)
        replica.graphs.compile_graph(result)
        by_columns = value.to(replica.device)
        xs.mark_sharding(by_columns, xs.Mesh(list(range(CORES)), (CORES,)), (None, 0))
        return replica.fetch(replica.graphs.run_graph(key, [by_columns]))[0] - value

    assert odd(CORES).xla_run(run, **ON_CORES).eq(1).all()


def test_bad_requests_are_refused_by_name():
    learn = odd(CORES)
    with pytest.raises(TypeError, match="`shard` is 'yes'"):
        learn.xla_fit(1, shard="yes")
    learn.dls.train = DataLoader(list(learn.dls.train))
    with pytest.raises(TypeError, match="no batch size to multiply"):
        learn.xla_fit(1, **ON_CORES)


def test_a_full_chip_keeps_the_last_epoch_and_names_the_next_remedy():
    def fill(cb):
        if cb.epoch:
            raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")

    plain, learn = odd(), odd(CORES)
    plain.fit(1)
    with pytest.raises(XLAWorkerError, match=r"8 cores holds 0.0 MiB of weights.*order: turn on.*bf16.*LoRA.*`bs`"):
        learn.xla_fit(2, cbs=Callback(before_batch=fill), **ON_CORES)
    assert_same_weights(learn, plain)


def test_one_process_drives_every_chip_of_one_host(monkeypatch):
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")  # as on Kaggle, and right for one process
    env = worker_env(Hardware("TPU", "TPU v5e-8", local_cores=8, hosts=1), 8, spmd=True)
    assert (env["XLA_USE_SPMD"], env["TPU_PROCESS_ADDRESSES"]) == ("1", "local") and "TPU_VISIBLE_CHIPS" not in env
    with pytest.raises(RuntimeError, match="`shard=True`.*pod slice"):
        worker_env(Hardware("TPU", "TPU v5e-16", local_cores=4, hosts=4), 16, spmd=True)


def test_a_full_chip_without_sharding_names_it():
    assert "`shard=True`" in str(faults.raised(0, "RuntimeError", "RESOURCE_EXHAUSTED: hbm"))


@full
def test_a_notebook_switches_between_sharded_and_plain_calls():
    plain, learn = learner(), learner(2)
    for shard in (True, False, True):
        plain.fit(1)
        learn.xla_fit(1, num_cores=2, shard=shard)
    assert_same_training(learn, plain)
    assert len({learn.xla_run(lambda _: os.getpid(), num_cores=2, shard=True) for _ in range(2)}) == 1
