"""With `shard=True`, a decoding step moves activations and no weight, and updates its cache in place."""

from peft import LoraConfig, get_peft_model
from tiny_models import *

COLLECTIVES = r"(?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?"


def entries(line):
    "Of the result of one operation of an HLO program."
    result = re.split(rf" {COLLECTIVES}\(", line)[0]
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\w\d*\[([\d,]*)\]", result)]


def wide_llama():
    model = llama(hidden_size=256, intermediate_size=600, num_hidden_layers=1, vocab_size=403, tie_word_embeddings=True)
    return get_peft_model(model, LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear"))


def wide_gpt2():
    sizes = dict(n_embd=256, n_layer=1, n_head=4, initializer_range=0.3, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **TOKENS | dict(vocab_size=403)))


@on("8 spmd")
@pytest.mark.parametrize("family", [wide_llama, *in_full(wide_gpt2)])
def test_a_step_moves_no_weight(cores, programs, family):
    learn, arguments = lm_learner(make(family)), prompts() | dict(max_new_tokens=10, eos_token_id=None)
    before, wanted = set(programs.iterdir()), learn.model.lm.generate(**arguments)
    assert_close(learn.xla_generate(**arguments, num_cores=cores, shard=True), wanted)
    assert not learn.xla_report().notes
    texts = [path.read_text() for path in sorted(set(programs.glob("*after_optimizations.txt")) - before)]
    (step,) = [text for text in texts if "input_output_alias" in text.partition("\n")[0]]
    assert len(texts) <= 3 and step.partition("\n")[0].count("-alias)") == 2  # the keys and the values
    moved = [size for line in step.splitlines() if re.search(rf" {COLLECTIVES}\(", line) for size in entries(line)]
    # The smallest full-rank weight has 128 × 256 entries, and the widest activation 8 × 1,024.
    assert moved and max(moved) <= 8 * 1024 and sum(moved) < sum(p.numel() for p in learn.model.parameters()) / 8
