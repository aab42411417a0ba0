"""`xla_interpret` gives fastai's interpretation, and the model never runs on the host's CPU."""

from helpers import *


class OnlyOnXLA(nn.Identity):
    def forward(self, x):
        assert x.device.type == "xla" or not Path("armed").exists()
        return x


def image_learner():
    x, y = digits()
    images = (x.view(-1, 8, 8) * 255).byte()
    block = DataBlock(
        (ImageBlock(PILImageBW), CategoryBlock),
        get_x=lambda i: images[i].numpy(),
        get_y=lambda i: int(y[i]),
        splitter=IndexSplitter(range(37)),
    )
    set_seed(0)
    dls = block.dataloaders(list(range(80)), bs=8, num_workers=0)
    return Learner(dls, nn.Sequential(nn.Flatten(), OnlyOnXLA(), nn.Linear(64, 10)))


@on(2, full=[1, "2 spmd"])
def test_it_equals_fastais_with_no_pass_on_the_host(cores, capsys):
    def look(interp):
        interp.plot_top_losses(2)
        titles = [axes.get_title() for axes in plt.gcf().axes]
        plt.close("all")
        capsys.readouterr()
        interp.print_classification_report()
        report = capsys.readouterr().out.partition("precision")[2]
        return titles, report, interp.confusion_matrix().tolist(), interp.top_losses(5)[1].tolist()

    learn = image_learner()
    plain = ClassificationInterpretation.from_learner(learn)
    wanted, of_training = look(plain), Interpretation.from_learner(learn, ds_idx=0).losses
    Path("armed").touch()
    interp = learn.xla_interpret(num_cores=cores)
    assert type(interp) is ClassificationInterpretation and look(interp) == wanted
    assert_close(interp.losses, plain.losses, **WEIGHTS)
    other = learn.xla_interpret(Interpretation, ds_idx=0, num_cores=cores)
    assert type(other) is Interpretation and other.learn.dls is learn.dls
    assert_close(other.losses, of_training, **WEIGHTS)
