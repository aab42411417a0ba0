"""`hf_learner` under plain fastai, against transformers called by hand."""

from hf_jobs import *
from sklearn.metrics import f1_score


def by_hand(learn, kind):
    "The logits and the label of every token that counts, from one text at a time, with no padding."
    logits, labels = [], []
    for item in learn.dls.valid.dataset:
        batch = {name: tensor([value]) for name, value in item.items()}
        with torch.no_grad():
            scores, y = learn.model.eval()(**batch).logits, batch["labels"]
        if kind in ("causal", "lora"):
            scores, y = scores[:, :-1], y[:, 1:]
        logits.append(scores[y != -100])
        labels.append(y[y != -100])
    return torch.cat(logits), torch.cat(labels)


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_a_loop_by_hand_does_and_scores_tokens(kind):
    metrics = [accuracy, error_rate, Perplexity(), F1Score(average="macro"), partial(top_k_accuracy, k=2)]
    learn, other = job(kind, opt_func=SGD, metrics=metrics), job(kind)
    set_seed(1)
    learn.fit(1, 0.1)
    set_seed(1)
    opt = torch.optim.SGD(other.model.train().parameters(), 0.1)
    for batch in other.dls.train:
        other.model(**batch).loss.backward()
        opt.step()
        opt.zero_grad()
    assert_same_weights(learn, other, 1e-6)

    logits, labels = by_hand(learn, kind)
    loss, right = F.cross_entropy(logits, labels), accuracy(logits, labels)
    f1 = f1_score(labels, logits.argmax(-1), average="macro")
    wanted = [loss, right, 1 - right, loss.exp(), f1, top_k_accuracy(logits, labels, 2)]
    assert_close(numbers([learn.recorder.values[-1][1:]]), numbers([wanted]))
    assert learn.recorder.metric_names[3:-1] == ["accuracy", "error_rate", "perplexity", "f1_score", "top_k_accuracy"]

    probabilities, targets, decoded, losses = learn.get_preds(with_decoded=True, with_loss=True)
    counts = targets != -100
    assert_close(
        (probabilities[counts], targets[counts], decoded[counts]), (logits.softmax(-1), labels, logits.argmax(-1))
    )
    assert_close((losses * counts.view(len(losses), -1).sum(1)).sum() / counts.sum(), loss)


@pytest.mark.parametrize("kind", ["classes", "causal", "seq2seq"])
def test_a_loss_func_and_a_metric_get_aligned_logits_and_labels(kind):
    def doubled(logits, labels):
        return 2 * F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    own, given = job(kind), job(kind, loss_func=doubled, metrics=doubled, dls=dict(valid_bs=19))
    assert_close(numbers([given.validate()]), numbers([[2 * own.validate()[0]] * 2]))


def test_a_batch_with_no_label_leaves_the_validation_loss_a_number():
    learn = job("causal", dls=dict(valid_bs=1))
    items = learn.dls.valid.dataset
    before = learn.validate()
    items.append({**items[0], "labels": [-100] * len(items[0]["labels"])})
    assert learn.validate() == before


@pytest.mark.parametrize("labels, activation", [(0.5, noop), ([0.0, 1.0], torch.sigmoid)])
def test_regression_and_several_labels_get_their_own_activation(labels, activation):
    learn = job("classes", model=partial(bert, hf.BertForSequenceClassification, num_labels=np.size(labels)))
    for item in learn.dls.valid.dataset:
        item["labels"] = labels
    preds, _, losses = learn.get_preds(with_loss=True)
    assert_close(preds[:4], activation(learn.model(**first(learn.dls.valid)).logits))
    assert losses.mean().item() == pytest.approx(learn.validate()[0], rel=1e-5)


def test_fastais_own_loader_and_items_with_no_labels():
    learn = job("causal")
    items, collate = learn.dls.valid.dataset, learn.dls.valid.collate_fn
    other = hf_learner(
        DataLoaders(*[DataLoader(items, 4, create_batch=collate, shuffle=s) for s in (1, 0)]), learn.model
    )
    assert len(learn.model._forward_pre_hooks) == 1 and other.validate() == learn.validate()
    unlabelled = [{name: value for name, value in item.items() if name != "labels"} for item in items]
    preds, targets = other.get_preds(dl=TorchLoader(unlabelled, 4, collate_fn=hf.DataCollatorWithPadding(tokenizer())))
    assert targets is None
    assert_close(preds, other.get_preds(0)[0])


LOAD_ALONE = """
import sys
sys.modules["fastai_xla"] = sys.modules["torch_xla"] = None  # importing them now fails
import torch
from fastai.learner import load_learner

learn, (items, preds, scores) = load_learner("export.pkl"), torch.load("wanted.pt", weights_only=False)
dl = learn.dls.valid.new(items)
torch.testing.assert_close(learn.get_preds(dl=dl), preds)
assert list(learn.validate(dl=dl)) == scores
learn.export("again.pkl")
assert list(load_learner("again.pkl").validate(dl=dl)) == scores
"""


@pytest.mark.full
def test_its_files_load_without_this_library():
    learn = job("causal", metrics=[accuracy, F1Score(average="macro")])
    learn.fit(1)
    dls = learn.dls
    learn.export()
    assert learn.dls is dls and b"CodeType" not in Path("export.pkl").read_bytes()  # which ties it to one Python
    llama().load_state_dict(torch.load(learn.save("weights", with_opt=False)))
    torch.save((dls.valid.dataset, learn.get_preds(), list(learn.validate())), "wanted.pt")
    run_script(LOAD_ALONE)


def test_mistakes_are_named():
    learn = job("classes")
    with pytest.raises(TypeError, match="`dls` is a DataLoader"):
        hf_learner(learn.dls.train, learn.model)
    with pytest.raises(TypeError, match="a model with a head"):
        hf_learner(learn.dls, bert(hf.BertModel), loss_func=CrossEntropyLossFlat()).validate()
    with pytest.raises(TypeError, match="Give the loader a `collate_fn`"):
        hf_learner(loaders(), learn.model).fit(1)
    for item in learn.dls.train.dataset:
        del item["labels"]
    with pytest.raises(ValueError, match="input_ids, attention_mask, and no labels"):
        learn.fit(1)
