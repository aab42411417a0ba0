"""Small Hugging Face models with random weights, large enough that their answers vary, and prompts for them."""

import transformers as hf
from helpers import *

VOCAB = 96
TOKENS = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
CAUSAL = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.3,
    tie_word_embeddings=False,
    max_position_embeddings=256,
    **TOKENS,
)
WINDOW = dict(head_dim=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"])


def llama(**sizes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**CAUSAL | sizes))


def qwen():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(head_dim=8, **CAUSAL))


def gemma():
    return hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**CAUSAL | WINDOW))


def gpt2():
    sizes = dict(n_embd=32, n_layer=2, n_head=4, n_positions=64, initializer_range=0.3, tie_word_embeddings=False)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **TOKENS))


def t5():
    sizes = dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, initializer_factor=2.0)
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TOKENS, decoder_start_token_id=0))
    model.lm_head.weight = nn.Parameter(torch.randn(VOCAB, 32))  # tied, it would repeat one token
    return model


def whisper():
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in WHISPER_SIZES.items()}
    sizes |= dict(d_model=32, num_mel_bins=4, max_source_positions=10, max_target_positions=40, init_std=0.3)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, **TOKENS, decoder_start_token_id=1))
    model.generation_config = hf.GenerationConfig(
        **TOKENS,
        decoder_start_token_id=1,
        is_multilingual=True,
        lang_to_id={"<|en|>": 90, "<|fr|>": 91, "<|de|>": 92},
        task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95,
        suppress_tokens=[5, 6, 7],
        begin_suppress_tokens=[2, *range(10, 50)],
    )
    return model


WHISPER_SIZES = dict(layers=2, attention_heads=4, ffn_dim=48)


def make(family, seed=0, **sizes):
    set_seed(seed)
    return family(**sizes).eval()


def prompts(lengths=(9, 3, 6, 1, 12), side="left", seed=1):
    lengths, width = torch.tensor(lengths)[:, None], max(lengths)
    mask = (torch.arange(width) < lengths).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, VOCAB, mask.shape, generator=torch.Generator().manual_seed(seed))
    return dict(input_ids=ids * mask, attention_mask=mask)


def inputs_for(model):
    if model.main_input_name == "input_features":
        return dict(input_features=3 * torch.randn(5, 4, 20, generator=torch.Generator().manual_seed(1)))
    return prompts(side="right" if model.config.is_encoder_decoder else "left")


class Logits(Module):
    def __init__(self, lm):
        self.lm = lm

    def forward(self, ids):
        return self.lm(input_ids=ids, use_cache=False).logits


def lm_learner(model, bs=4, **kwargs):
    ids = torch.randint(3, VOCAB, (24, 9), generator=torch.Generator().manual_seed(2))
    items = [(row[:-1], row[1:]) for row in ids]
    dls = DataLoaders(DataLoader(items[:16], bs=bs, drop_last=True), DataLoader(items[16:], bs=4))
    return Learner(dls, Logits(model), CrossEntropyLossFlat(), opt_func=SGD, lr=0.1, **kwargs)
