"""The work of sending a call, and of each epoch's answer, grows no faster than the job."""

from helpers import *

from fastai_xla.workers.transfer import answers
from fastai_xla.workers.transfer.arena import Arena, map_slots


def test_reshuffled_buffers_are_each_compared_once_and_not_written_again(monkeypatch):
    arena, reads, pread = Arena(), [], os.pread
    buffers = [memoryview(bytes(300) + (i // 2).to_bytes(4)) for i in range(400)]  # in equal pairs, and alike at first
    arena.store(buffers)
    random.Random(0).shuffle(buffers)
    buffers[7] = memoryview(b"new!" * 76)
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(1) or pread(*args))
    slots = arena.store(buffers)
    assert len(reads) <= 2 * len(buffers) and arena.written == 304
    assert len(set(slots)) == len(buffers) and map_slots(arena.fd, slots) == buffers
    os.close(arena.fd)


class Numbers(Callback):
    "Adds many numbers in each epoch, as a long epoch would, and fails in the last."

    def __init__(self, fails):
        self.given, self.fails = [], fails

    def before_fit(self):
        self.made = self.also = []
        self.edited = [torch.tensor(0.0) for _ in range(40)]

    def after_train(self):
        if self.epoch == self.fails:
            raise ValueError("no room")
        self.given += [self.epoch + i / 7 for i in range(2000)]
        self.made += list(np.arange(2000) / (self.epoch + 1))
        self.edited[3] += 1


@pytest.mark.parametrize("large", [answers.LARGE, *in_full(0)])
def test_an_epochs_answer_has_only_new_numbers_and_a_failure_keeps_them_all(cores, monkeypatch, large):
    def receive(self, answer, receive=answers.Answers.receive):
        sizes.append(sum(memoryview(part).nbytes for part in answer))
        receive(self, answer)

    monkeypatch.setattr(answers.Answers, "receive", receive)
    monkeypatch.setattr(answers, "LARGE", large)
    sizes = []
    plain, learn = (learner(n, dls=dict(train=34 * BS, valid=BS), cbs=Numbers(fails=4)) for n in (1, cores))
    schedules = [ParamScheduler({"lr": SchedCos(1e-2, 0), "mom": SchedLin(0.8, 0.9)}) for _ in range(2)]
    plain.add_cb(Callback(before_epoch=lambda cb: cb.epoch == 4 and stop(CancelFitException)))
    plain.fit(5, cbs=schedules[0])
    with pytest.raises(XLAWorkerError, match="no room"):
        learn.xla_fit(5, cbs=schedules[1], num_cores=cores)
    assert len(sizes) == 4 and sizes[3] - sizes[1] < 2 * 34 * 8, sizes  # two epochs' rows, and not their rates
    assert_same_training(learn, plain)
    assert schedules[1].hps == schedules[0].hps and len(learn.recorder.losses) == 4 * 34
    ours, theirs = learn.numbers, plain.numbers
    assert (ours.given, ours.made, ours.edited) == (theirs.given, theirs.made, theirs.edited) and ours.also is ours.made


def stop(cancel):
    raise cancel
