"""What a callback draws, displays and prints appears in a real kernel's cell as under plain `fit`."""

from helpers import *
from jupyter_client.manager import start_new_kernel

SET_UP = """
from helpers import *
from IPython.display import HTML, clear_output
from tqdm.auto import tqdm

plt.rcParams["figure.figsize"] = 2, 1

class Samples(Callback):
    def before_fit(self):
        self.status = display(HTML("<b>starting</b>"), display_id=True)

    def after_epoch(self):
        print("before", self.epoch)
        grid = self.model(torch.ones(4, 64, device=self.model[0].weight.device))
        plt.imshow(grid.detach().cpu())
        plt.show()
        print("between", self.epoch)
        display(pd.DataFrame({"epoch": [self.epoch]}), Image.new("RGB", (3, 5)))
        self.status.update(HTML(f"<b>epoch {self.epoch}</b>"))
        for _ in tqdm(range(2), desc="sampling", mininterval=0):
            pass
        clear_output(wait=True)
        print("after", self.epoch)

    def after_fit(self):
        self.figure, _ = plt.subplots(figsize=(1, 1))  # left open, and sent back

def fit(method, cores, **options):
    learn = learner(cores, cbs=Samples())
    with learn.no_bar(), learn.no_logging():
        getattr(learn, method)(2, **options)
"""


@pytest.fixture
def run_cell(monkeypatch):
    "Runs a cell in a new kernel that someone watches, and returns its messages."
    monkeypatch.delenv("MPLBACKEND", raising=False)
    xla_release()
    kernel, client = start_new_kernel()

    def run(source):
        messages = []
        reply = client.execute_interactive(source, allow_stdin=True, output_hook=messages.append, timeout=200)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return messages

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def events(messages):
    "What the cell shows, in order. The steps of a bar are counted apart, since the kernel buffers each stream."
    found, bars = [], ""
    for kind, content in ((message["msg_type"], message["content"]) for message in messages):
        if kind == "stream" and content["name"] == "stdout":
            found += [line for line in content["text"].splitlines() if not line.startswith("Running on")]
        elif kind == "stream":
            bars += content["text"]
        elif kind.endswith("display_data"):
            data = content["data"]
            found.append((kind, sorted(data), data.get("text/html") or data["text/plain"].partition(" at ")[0]))
        elif kind == "clear_output":
            found.append((kind, content["wait"]))
    return found, re.findall(r"sampling: +(\d+)%", bars)


def test_a_real_kernel(run_cell):
    run_cell(SET_UP)
    wanted, bars = events(run_cell("fit('fit', 1)"))
    assert len(wanted) == 18 and "image/png" in wanted[2][1] and "200x100" in wanted[2][2] and bars.count("50") == 2
    messages = run_cell("fit('xla_fit', 2, num_cores=2, spmd=False)")
    assert events(messages) == (wanted, bars)
    assert len({m["content"]["transient"].get("display_id") for m in messages if "<b>" in str(m["content"])}) == 1
    seconds = [m["header"]["date"] for m in messages if m["msg_type"] == "clear_output"]
    assert seconds[0] < seconds[1]


MAP = """
def job(item):
    plt.plot([0, 1])
    plt.show()
    learner().fit(2)

xla_map(job, ["<i>a</i>", "b"]);
"""


@full
def test_the_jobs_of_a_map_share_one_live_table(run_cell):
    run_cell(SET_UP)
    shown = [(m["msg_type"], m["content"]["data"]) for m in run_cell(MAP) if m["msg_type"].endswith("display_data")]
    kinds, tables = zip(*((kind, data["text/html"]) for kind, data in shown if "text/html" in data), strict=True)
    assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
    assert sum("image/png" in data for _, data in shown) == 2 and "waiting" in tables[0] and "<i>" not in tables[-1]
    assert tables[-1].count(">done<") == 2 and all(name in tables[-1] for name in ("accuracy", "valid_loss", "items/s"))
