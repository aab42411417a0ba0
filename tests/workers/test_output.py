"""A terminal and an interactive notebook get bars. A log gets the table and the notes alone."""

import fastai.callback.progress
from helpers import *
from jupyter_client.manager import start_new_kernel

from fastai_xla.workers.bars import is_watched

ROW = r"\d +(\d\.\d{6} +){3}\d\d:\d\d *"
HEAD = "epoch +train_loss +valid_loss +accuracy +time *"


@on(2)
def test_a_log_gets_the_table_alone(cores, capsys):
    learn, stock = learner(cores), fastai.callback.progress.master_bar
    learn.xla_fit(2, num_cores=cores)
    learn.xla_get_preds(num_cores=cores)
    printed = capsys.readouterr()
    assert re.fullmatch(f"Running on [^\r\n]*\n{HEAD}\n{ROW}\n{ROW}\nRunning on [^\r\n]*\n", printed.out), printed.out
    assert "\r" not in printed.err and fastai.callback.progress.master_bar is stock


@on(2)
def test_tta_prints_no_table(cores, capsys):
    x, y = digits()
    dl = TfmdDL(Datasets(range(BS), [lambda i: x[i], lambda i: y[i]]), bs=BS // cores)
    preds, _ = learner(cores).xla_tta(dl=dl, n=1, num_cores=cores)
    assert len(preds) == BS and re.fullmatch("Running on .*\n", capsys.readouterr().out)


@on(2)
def test_a_terminal_gets_bars(cores, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    learner(cores).xla_fit(1, num_cores=cores)
    assert re.search(r"\rEpoch 1/1 : \|█+\| 100.00%", terminal.getvalue())
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert not is_watched()


@full
def test_a_log_of_to_xla_gets_the_table_alone():
    "`run_script` would turn a carriage return into a line of its own."
    printed = run_script("""
        from helpers import *

        learn = learner().to_xla()
        learn.fit(2)
        learn.validate()
        learn.get_preds()
        x, y = digits()
        learn.tta(dl=TfmdDL(Datasets(range(BS), [lambda i: x[i], lambda i: y[i]]), bs=BS), n=1)
    """)
    assert re.fullmatch(f"Running on .*\n{HEAD}\n{ROW}\n{ROW}\n", printed), printed


@full
def test_a_stream_has_a_bar_under_to_xla():
    run_script("""
        from helpers import *

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return zip(*digits())

        learn = learner()
        learn.dls.train = DataLoader(Stream(), bs=BS)
        sys.stdout = terminal = io.StringIO()
        terminal.isatty = lambda: True
        learn.to_xla(steps_per_epoch=5).fit(1)
        assert "100.00% [5/5" in terminal.getvalue() and len(learn.recorder.losses) == 5, terminal.getvalue()
    """)


def test_a_kernel_has_bars_only_if_someone_is_there():
    "Front ends allow `input`. nbclient, which runs notebooks for nbconvert and papermill, does not."
    cell = """if True:
        from fastai_xla.workers.progress import Display

        shown = Display()
        shown.new_bar(0, 0, "master", 1, None, True)
        shown.move_bar(0, 0, 0, 1, "")
        shown.new_bar(0, 1, "child", 2, 0, False)
        shown.move_bar(0, 1, 0, 2, "")
        shown.call_bar(0, 0, "write", (["epoch", "accuracy"],), {"table": True})
        shown.call_bar(0, 0, "update_graph", ([[[0, 1], [1, 0]]], (0, 1), (0, 1)), {})
        shown.call_bar(0, 0, "on_iter_end", (), {})
    """

    def run(allow_stdin):
        messages = []
        reply = client.execute_interactive(cell, allow_stdin=allow_stdin, output_hook=messages.append, timeout=200)
        assert reply["content"]["status"] == "ok", reply["content"]
        contents = [message["content"] for message in messages]
        return "".join(c["text"] for c in contents if c.get("name") == "stdout"), str([c.get("data") for c in contents])

    kernel, client = start_new_kernel()
    try:
        (log, drawn), (printed, bars) = run(allow_stdin=False), run(allow_stdin=True)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert log == "epoch     accuracy\n" and "<progress" not in drawn and "Figure" in drawn
    assert not printed and "<progress" in bars and "accuracy" in bars
