"""Train a fastai Learner on every core of a TPU, from a notebook cell

Modules:

- `fastai_xla.all`: `from fastai_xla.all import *` is the whole public interface.
- `fastai_xla.backend.lockstep`: Makes replicas that are threads of one process take turns.
- `fastai_xla.backend.private`: Every private torch_xla call that this library makes.
- `fastai_xla.backend.replica`: The `Replica`: one core's device, collectives and clock. The training code knows torch_xla through it alone.
- `fastai_xla.backend.spawn`: Make a `Replica` on every core, or in this process.
- `fastai_xla.calls`: One call, from the notebook to the workers and back.
- `fastai_xla.check`: Find out whether a learner compiles and fits on a TPU, on a machine that has none.
- `fastai_xla.data.feed`: Load and transform batches outside the training process.
- `fastai_xla.data.indices`: Which items each core reads. Integers only.
- `fastai_xla.data.padding`: Bring batches of text to a few lengths, without changing what the model computes.
- `fastai_xla.data.sources`: Turn a loader into one core's list of batches to load, keeping the loader's own behaviour.
- `fastai_xla.in_process`: `to_xla`: the plain methods run on XLA, with no workers.
- `fastai_xla.install`: Versions that do not match, and the pip command that mends them.
- `fastai_xla.learner`: fastai's methods, on every core.
- `fastai_xla.options`: What the user asks of a call, besides fastai's own arguments.
- `fastai_xla.overrides.batchnorm`: BatchNorm that matches PyTorch's, alone or across cores.
- `fastai_xla.overrides.callbacks`: Which of their handlers can run as they are, and what runs in place of the others.
- `fastai_xla.overrides.functions`: PyTorch's functions that XLA computes otherwise, or cannot run.
- `fastai_xla.overrides.losses`: Each core's share of the loss of the global batch, and checks that XLA would answer with a C++ trace.
- `fastai_xla.overrides.metrics`: The recorder's and `get_preds`' work for each batch, done later, on the host, and for all cores' batches.
- `fastai_xla.overrides.optimizers`: fastai's optimizers as one graph, whatever their hyperparameters.
- `fastai_xla.overrides.text`: fastai's AWD-LSTM classifier, with shapes that do not depend on the data.
- `fastai_xla.overrides.transformers`: Keep transformers from looking for kernels that XLA does not have.
- `fastai_xla.preflight.client`: The process in which `xla_check` traces a learner.
- `fastai_xla.preflight.compiler`: Compile a program for a TPU on a machine that has none.
- `fastai_xla.preflight.replica`: A replica that writes its graphs down in place of running them.
- `fastai_xla.preflight.server`: Take a learner through a few training and validation steps on a `Capturing` replica.
- `fastai_xla.replay.effects`: Watch one step closely: what stops the device, and whether the step's Python matters.
- `fastai_xla.replay.graph`: Trace a step until it is stable, then run its compiled graph on new inputs.
- `fastai_xla.tpu.chips`: Which processes hold the TPU.
- `fastai_xla.tpu.hardware`: What this machine has, and the variables that torch_xla needs to use it.
- `fastai_xla.tpu.variables`: The environment that torch_xla needs to use the hardware.
- `fastai_xla.train.agreement`: Keep every core's copy of the model the same.
- `fastai_xla.train.events`: Run the callbacks so that all cores take the same path, and what writes does so once.
- `fastai_xla.train.loop`: What a `Learner` is dressed in while it is on the device.
- `fastai_xla.train.passes`: One core's way through a loader, in step with the others.
- `fastai_xla.train.placement`: Move a learner's tensors to the device and back, as the same objects.
- `fastai_xla.train.step`: One batch, as one graph: traced through fastai's own `one_batch`, or replayed.
- `fastai_xla.util.channel`: How the notebook, the replicas and the loader processes talk. Nothing here has a port or a file name.
- `fastai_xla.util.memory`: Tell from a failure whether memory ran out, and what to do about it.
- `fastai_xla.util.mixins`: Give one object other methods, and take them away again.
- `fastai_xla.util.objects`: Find what a learner holds, and tell whether it has changed.
- `fastai_xla.util.pickling`: cloudpickle, with tensors sent as raw memory.
- `fastai_xla.util.processes`: Start a fresh interpreter, stop all that it started, and say how a process ended.
- `fastai_xla.util.seeds`: Python's, NumPy's and PyTorch's global generators, handled as one.
- `fastai_xla.util.stats`: What a replica records about a run, and the warnings that follow from it.
- `fastai_xla.workers.arena`: The shared memory in which a call travels.
- `fastai_xla.workers.board`: What each replica is doing, for the notebook to see.
- `fastai_xla.workers.parcel`: Pack a learner whole, and bring what a worker did to it back into the same objects.
- `fastai_xla.workers.pool`: Start the workers, keep them between calls, and watch them during one.
- `fastai_xla.workers.progress`: fastai's bars and the workers' output, shown once, in the notebook.
- `fastai_xla.workers.server`: The launcher's program, and the loop in which each replica serves calls.
- `fastai_xla.workers.stalls`: Tell a core that is stuck from one that is slow.
- `fastai_xla.workers.surroundings`: What a call needs of the notebook's process besides the learner, so that a warm worker behaves as a fresh one."""

__version__ = "0.1.0"
