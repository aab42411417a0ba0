"""Time `xla_generate` against transformers' `generate` with a static cache, on one XLA:CPU device.

transformers is stopped early, since it compiles for every token, and XLA:CPU may abort before the 128th.
So the ratio of the first calls is a lower bound.
"""

import argparse
import inspect
import time

import torch
import transformers as hf
from fastai.data.core import DataLoaders
from fastai.learner import Learner

import fastai_xla.all  # noqa: F401

ROWS, PROMPT, VOCAB = 8, 32, 512


def thin_llama():
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=16, num_attention_heads=4)
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCAB, eos_token_id=None, pad_token_id=0, **sizes)).eval()


def _compiles():
    import torch_xla.debug.metrics as met

    return met.counter_value("UncachedCompile") or 0


def _transformers_own(learn, arguments, stop_after):
    "Each token ends a graph. Left to itself, `generate` would compile all the tokens so far again for each new one."
    import torch_xla

    class EndGraph(hf.StoppingCriteria):
        def __call__(self, ids, scores):
            torch_xla.sync()
            return torch.full((len(ids),), ids.shape[1] >= PROMPT + stop_after, device=ids.device)

    model, stock = learn.model, inspect.unwrap(hf.GenerationMixin.generate)
    arguments = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in arguments.items()}
    own = dict(cache_implementation="static", disable_compile=True, stopping_criteria=[EndGraph()])
    with torch.no_grad():
        return stock(model, **arguments, **own).cpu()


def _times(learn, arguments, stop_after):
    "For each way, its first call's and its second's seconds and compiles. Also the parts of our second."
    replica, found, answers = learn._xla_step.replica, {}, []
    ways = {
        "ours": lambda: learn.model.generate(**arguments),
        "theirs": lambda: _transformers_own(learn, arguments, stop_after),
    }
    for name, generate in ways.items():
        for call in "first", "warm":
            began, compiles, on_device = time.perf_counter(), _compiles(), replica.stats.seconds["device"]
            answers.append(generate())
            found[name, call] = time.perf_counter() - began, _compiles() - compiles
            found[name, call, "graphs"] = replica.stats.seconds["device"] - on_device
    return found, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--stop-after", type=int, default=24, help="the tokens after which transformers is stopped")
    args = parser.parse_args()
    tokens, fewer = args.tokens, min(args.stop_after, args.tokens)
    learn = Learner(DataLoaders([], []), thin_llama(), loss_func=torch.nn.CrossEntropyLoss())
    ids = torch.randint(1, VOCAB, (ROWS, PROMPT))
    arguments = dict(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
    found, answers = learn.xla_run(_times, arguments, fewer, num_cores=1)
    wanted = learn.model.generate(**arguments)
    print(f"\nThe CPU's tokens: {all(torch.equal(ids, wanted[:, : ids.shape[1]]) for ids in answers)}\n")
    print(f"| | transformers, {fewer} tokens | fastai_xla, {tokens} tokens | Ratio |\n| --- | --- | --- | --- |")
    (theirs, many), (ours, few) = found["theirs", "first"], found["ours", "first"]
    print(f"| The first call | {theirs:.1f} s, {many} compiles | {ours:.1f} s, {few} compiles | {theirs / ours:.0f} |")
    (theirs, many), (ours, few) = found["theirs", "warm"], found["ours", "warm"]
    slow, fast = ROWS * fewer / theirs, ROWS * tokens / ours
    print(f"| Tokens a second | {slow:,.0f}, {many} compiles | {fast:,.0f}, {few} compiles | {fast / slow:.1f} |")
    graphs = found["ours", "warm", "graphs"]
    print(f"\nOf the warm call's {ours:.2f} s, {graphs:.2f} s run the graphs. The rest is once a call, mostly tracing.")


if __name__ == "__main__":
    main()
