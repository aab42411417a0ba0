"""A pod slice: two hosts of two processes each, running the same script."""

import process_layout
from helpers import *

HOST = """
import process_layout
from helpers import *
from fastai_xla.workers import pool

pool.LAUNCHER = process_layout.LAUNCHER


def make(cores, seed=0, **dls):
    Path(f"on-{cores}").mkdir(exist_ok=True)
    options = dict(metrics=[accuracy, F1Score(average="macro")], cbs=[SaveModelCallback(), CSVLogger()])
    return learner(cores, dls=dict(valid=699, **dls), path=f"on-{cores}", seed=seed, **options)


host, plain = int(os.environ[process_layout.HOST]), make(1)
plain.fit_one_cycle(2)
learn = make(4, seed=host)  # as in a script with no `set_seed`
with warnings.catch_warnings():
    warnings.filterwarnings("error", "The hosts")
    learn.xla_fit_one_cycle(2, num_cores=4)
assert_same_training(learn, plain)
assert_close(learn.xla_get_preds(num_cores=4), learn.get_preds())
with pytest.warns(UserWarning, match="hosts' datasets differ"):
    make(4, train=200 + host).xla_validate(num_cores=4)
print("first core:", learn.xla_run(lambda learn: rank(), num_cores=4))
"""


@full
def test_each_host_gets_the_trained_learner_and_one_writes(tmp_path):
    command, hosts = script(HOST, tmp_path / "host.py"), []
    for host in "01":
        Path(host).mkdir()  # the hosts share no disk
        layout = {process_layout.STORE: str(tmp_path / "gloo"), process_layout.HOST: host, process_layout.HOSTS: "2"}
        with open(f"{host}.log", "w") as log:
            hosts.append(subprocess.Popen(command, cwd=host, env=os.environ | layout, stdout=log, stderr=log))
    try:
        wait_until(lambda: any(host.poll() for host in hosts) or all(host.poll() == 0 for host in hosts), 240)
    finally:
        for host in hosts:
            host.kill()
    logs = [Path(f"{host}.log").read_text() for host in "01"]
    assert [host.wait() for host in hosts] == [0, 0], "\n".join(log[-3000:] for log in logs)
    assert "first core: 0" in logs[0] and "first core: 2" in logs[1]
    written = [str(path) for path in sorted(Path().glob("*/on-4/**/*.*"))]
    assert written == ["0/on-4/history.csv", "0/on-4/models/model.pth"]
