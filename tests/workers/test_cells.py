"""Whatever is written in a cell or in a bare script works."""

import jupyter_client
import nbclient
import nbformat
from helpers import *

CELLS = [
    """
    from helpers import *
    from dataclasses import dataclass
    environ, seen, scale = dict(os.environ), [], 0.5
    """,
    """
    class Pixels(TensorBase): pass

    class Load(Transform):
        def __init__(self, x): self.x = x
        def encodes(self, i): return Pixels(self.x[i])

    class Shift(Transform):
        def encodes(self, x: Pixels): return x - scale
        def decodes(self, x: Pixels): return x + scale

    @IntToFloatTensor
    def encodes(self, x: Pixels): return x * 2

    class Net(Module):
        def __init__(self): self.body = mlp(Lambda(lambda x: x * scale))
        def forward(self, x): return self.body(x)

    class Note(Callback):
        def __init__(self, into): self.into = into
        def after_epoch(self): self.into.append(self.described())

    @dataclass
    class Epoch:
        number: int

    @patch
    def described(self: Learner): return Epoch(self.epoch)

    def make(bs):
        set_seed(0)
        x, y = digits()
        sets = Datasets(range(300), [[Load(x)], [lambda i: y[i]]], splits=[range(200), range(200, 300)])
        dls = sets.dataloaders(bs=bs, after_batch=[IntToFloatTensor(), Shift()], num_workers=0)
        return Learner(dls, Net(), lambda p, t: F.cross_entropy(p, t), metrics=lambda p, t: (p.argmax(1) == t).sum())
    """,
    """
    plain = make(32)
    plain.dls.valid.bs = 16
    plain.fit_one_cycle(2)
    """,
    """
    learn = make(16)
    learn.xla_fit_one_cycle(2, cbs=Note(seen), num_cores=2)
    """,
    """
    assert_same_training(learn, plain)
    assert seen == [Epoch(0), Epoch(1)] and type(seen[0]) is Epoch and type(learn.model) is Net
    assert dict(os.environ) == environ and "torch_xla" not in sys.modules
    """,
    """
    class Net(Module):  # the cell is edited, and the workers are warm
        def __init__(self): self.body = mlp()
        def forward(self, x): return -self.body(x)

    scale = 0.25
    learn = make(16)
    assert_close(learn.xla_get_preds(num_cores=2), learn.get_preds())
    """,
    """
    learn.xla_fit(2, cbs=ShowGraphCallback(), num_cores=2)
    learn.xla_report()
    """,
    """
    learn.xla_lr_find(num_it=30, num_cores=2)
    """,
]


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


@full
def test_a_notebook(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in CELLS])
    client = nbclient.NotebookClient(notebook, kernel_name="python3")
    # As in a notebook that someone is watching: nbclient's kernel client says that no one can answer `input`.
    client.on_notebook_start = lambda notebook: setattr(client.kc, "allow_stdin", True)
    client.execute()
    fit, graph, finder = (notebook.cells[i] for i in (3, -2, -1))
    assert fit.outputs[0].text.startswith("Running on 2 XLA:CPU replicas")
    (table,) = [html for html in shown(fit, "text/html") if "train_loss" in html]
    assert table.count("<tr") == 3 and not [out for out in fit.outputs if out.get("name") == "stderr"]
    assert shown(graph, "image/png") and "Change first" in shown(graph, "text/html")[-1]
    assert shown(finder, "image/png") and "SuggestedLRs" in str(shown(finder, "text/plain"))


@full
def test_the_kernels_interrupt_and_its_shutdown():
    manager, kernel = jupyter_client.manager.start_new_kernel(kernel_name="python3")

    def run(source):
        reply = kernel.execute(source, reply=True, timeout=120)["content"]
        assert reply["status"] == "ok", reply

    try:
        run("from helpers import *; os.environ['STARTED_BY'] = f'kernel {os.getpid()}'")
        run("learn, plain = learner(2), learner(); plain.fit(1)")
        run("stall = Callback(before_epoch=lambda cb: cb.epoch and (Path('stalled').touch(), time.sleep(600)))")
        kernel.execute("learn.xla_fit(3, cbs=stall, num_cores=2)", stop_on_error=False)
        wait_until(Path("stalled").exists)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=10)["content"]["ename"] == "KeyboardInterrupt"
        run("assert not descendants(); assert_same_training(learn, plain)")
        run("learn.xla_fit(1, num_cores=2); assert len(learn.recorder.values) == 1")
        workers = psutil.Process(manager.provisioner.pid).children(recursive=True)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    assert workers
    wait_until(lambda: not any(is_running(worker.pid) for worker in workers), seconds=10)


@pytest.mark.parametrize("method", ["fork", *in_full("spawn")])
@full
def test_a_script_with_no_main_guard(method):
    out = run_script(f"""
        from helpers import *

        print("the script starts")

        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) * 2

        both(2, "fit", 1, make=lambda cores: learner(cores, lambda: Net(64, 10)), options=dict(start_method={method!r}))
    """)
    assert out.count("the script starts") == 1


def test_importing_changes_nothing():
    run_script("""
        import os, sys
        import fastai.vision.all, fastai.text.all, torch

        def surface():
            modules = [m for name, m in sys.modules.items() if name.startswith(("fastai.", "torch.nn", "torch.optim"))]
            found = {(m.__name__, name): value for m in modules for name, value in vars(m).items()}
            classes = [c for c in found.values() if isinstance(c, type)]
            return found | {(c, name): value for c in classes for name, value in vars(c).items()}

        before, environ = surface(), dict(os.environ)
        import fastai_xla.all
        after = surface()
        assert all(after[key] is value for key, value in before.items())
        added = {name for owner, name in after.keys() - before.keys() if isinstance(owner, type)}
        assert all("xla" in name for name in added), added
        assert dict(os.environ) == environ and "torch_xla" not in sys.modules
    """)
