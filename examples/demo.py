"""Train a small convolutional network on scikit-learn's digits, on 8 cores: a TPU's, or XLA:CPU replicas."""

from fastai.vision.all import *
from sklearn.datasets import load_digits

from fastai_xla.all import *

set_seed(0)
digits = load_digits()
pixels = (digits.images * 255 / 16).astype(np.uint8)
block = DataBlock(
    (ImageBlock(PILImageBW), CategoryBlock),
    get_x=lambda i: pixels[i],
    get_y=lambda i: digits.target[i],
    splitter=RandomSplitter(seed=0),
)
dls = block.dataloaders(range(len(pixels)), bs=16)  # for each core
model = nn.Sequential(ConvLayer(1, 16), ConvLayer(16, 32, stride=2), Flatten(), nn.Linear(32 * 4 * 4, 10))

learn = Learner(dls, model, metrics=accuracy)
learn.xla_fit_one_cycle(5, 1e-2, num_cores=8)
print(learn.xla_report())
with learn.no_bar():
    print(f"The returned learner's accuracy, in plain fastai: {learn.validate()[1]:.4f}")
