"""Run the recipe of the language-model tutorial on a pretrained model, beside plain fastai on the CPU."""

import argparse
import tempfile

import torch
import transformers as hf
from fastai.callback import fp16, schedule  # noqa: F401
from fastai.data.core import DataLoaders
from fastai.learner import ValueMetric
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from peft import LoraConfig, get_peft_model

from fastai_xla.all import XLAResume, hf_learner

PAIRS = "hot cold,up down,day night,wet dry,big small,fast slow,open closed,old new,rich poor,good bad"
WORDS = [pair.split()[::way] for pair in PAIRS.split(",") for way in (1, -1)]
CHATS = [
    [{"role": "user", "content": f"What is the opposite of {word}?"}, {"role": "assistant", "content": opposite}]
    for word, opposite in WORDS
]
TRAIN, VALID, GLOBAL_BS = CHATS[:16], CHATS[16:], 4
SYSTEM = [{"role": "system", "content": "Answer."}]


def make(name, bs, folder):
    "A learner, and a function that gives its answers to the validation set through some `generate`."
    set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    lm = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    lm.gradient_checkpointing_enable()
    lm = get_peft_model(lm, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
    questions = [SYSTEM + chat[:-1] for chat in VALID]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokenizer.padding_side = "right"

    def encode(chat):
        question = tokenizer.apply_chat_template(SYSTEM + chat[:-1], add_generation_prompt=True)["input_ids"]
        item = tokenizer.apply_chat_template(SYSTEM + chat)
        return {**item, "labels": [-100] * len(question) + item["input_ids"][len(question) :]}

    def answers(generate, **options):
        ids = generate(**prompts, max_new_tokens=6, do_sample=False, **options)
        return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

    def right_answers():
        return sum(a == chat[-1]["content"] for a, chat in zip(answers(lm.generate), VALID, strict=True)) / len(VALID)

    def loader(chats, size):
        items = list(map(encode, chats))
        return torch.utils.data.DataLoader(items, size, collate_fn=hf.DataCollatorForSeq2Seq(tokenizer))

    dls = DataLoaders(loader(TRAIN, bs), loader(VALID, GLOBAL_BS))
    return hf_learner(dls, lm, metrics=[accuracy, ValueMetric(right_answers)], path=folder), answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cores", type=int, default=2, choices=[1, 2, 4])
    args = parser.parse_args()
    options = dict(num_cores=args.cores, shard=True)
    with tempfile.TemporaryDirectory() as folder:
        plain, answers = make(args.model, GLOBAL_BS, folder)
        print("Before:", answers(plain.model.generate))
        plain.fit_one_cycle(2, 3e-3)  # `to_bf16` needs a GPU there, and the weights are in bfloat16 already
        print("Plain fastai:", [round(float(x), 3) for x in plain.recorder.losses], answers(plain.model.generate))
        learn, answers = make(args.model, GLOBAL_BS // args.cores, folder)
        learn.to_bf16().xla_fit_one_cycle(2, 3e-3, cbs=XLAResume("chat"), **options)
        print(learn.xla_report(), flush=True)
        print("XLA:", [round(float(x), 3) for x in learn.recorder.losses], answers(learn.xla_generate, **options))
        print(learn.xla_report())


if __name__ == "__main__":
    main()
