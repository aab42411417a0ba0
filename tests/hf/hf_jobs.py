"""Tiny Hugging Face models, with texts of mixed lengths and the collators that people use for them."""

import transformers as hf
from helpers import *
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader as TorchLoader

from fastai_xla.hf.learner import hf_learner

WORDS, ROWS = 40, 8  # the second is the global batch size
steady_adam = partial(Adam, eps=1e-3)  # or a gradient of rounding errors makes a whole step
SIZES = dict(vocab_size=WORDS, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)


def tokenizer(**kwargs):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(WORDS - 5))]
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, **kwargs)


def bert(cls, **kwargs):
    return cls(hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SIZES | kwargs))


def llama(**kwargs):
    return hf.LlamaForCausalLM(hf.LlamaConfig(pad_token_id=0, **SIZES | kwargs))


def lora():
    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def t5():
    sizes = dict(vocab_size=WORDS, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes))


def words(count):
    return [random.randrange(5, WORDS) for _ in range(count)]


def answered(ids):
    "A prompt, which has no labels, and its answer."
    return [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]


KINDS = {  # the model, the collator, and an item's labels
    "classes": (
        partial(bert, hf.BertForSequenceClassification),
        hf.DataCollatorWithPadding,
        lambda ids: ids[0] % 2,
    ),
    "tokens": (
        partial(bert, hf.BertForTokenClassification, num_labels=3),
        hf.DataCollatorForTokenClassification,
        lambda ids: [-100] + [i % 3 for i in ids[1:]],
    ),
    "causal": (llama, hf.DataCollatorForSeq2Seq, answered),
    "lora": (lora, hf.DataCollatorForSeq2Seq, answered),
    "seq2seq": (t5, hf.DataCollatorForSeq2Seq, lambda ids: words(random.randint(2, 20))),
}


def loaders_of(kind, cores=1, steps=3, valid=19, longest=12, valid_bs=4, **padding):
    _, collator, labels = KINDS[kind]
    texts = [words(3 + int((longest - 3) * random.random() ** 3)) for _ in range(steps * ROWS + valid)]
    items = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels(ids)} for ids in texts]
    collate = collator(tokenizer(padding_side=padding.pop("side", "right")), **padding)
    return DataLoaders(
        TorchLoader(items[valid:], ROWS // cores, shuffle=True, drop_last=True, collate_fn=collate),
        TorchLoader(items[:valid], valid_bs, collate_fn=collate),
    )


def job(kind, cores=1, dls=None, model=None, **kwargs):
    "The same learner each time. `dls` holds the options of `loaders_of`."
    set_seed(0)
    loaders, model = loaders_of(kind, cores, **(dls or {})), (model or KINDS[kind][0])()
    return hf_learner(loaders, model, **{"lr": 1e-2, "opt_func": steady_adam, **kwargs})
