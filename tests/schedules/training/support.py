"""Real models at test size, and a measure of what they drop."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

VOCAB, BLOCK, WIDTH = 50, 24, 16
TOKENS = torch.randint(VOCAB, (64, BLOCK), generator=torch.Generator().manual_seed(0))
# Masks in one forward pass, by model: on attention weights, and elsewhere.
N_MASKS = {"encoder": (2, 6), "gpt2": (2, 5), "llama": (2, 0), "falcon": (2, 2)}
# And those that a formula or a Schedule adds.
N_ADDED = {"encoder": 1, "gpt2": 0, "llama": 5, "falcon": 1}
MODELS = ["encoder", "gpt2-eager", "gpt2-sdpa", "llama-eager", "llama-sdpa"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.encoder(self.embed(input_ids)))
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


HOME_MADE = ["nano", "nameless", "softmax"]


class Mixer(nn.Module):
    """As nanoGPT writes attention; with no dropout at all; or that, written out."""

    def __init__(self, style):
        super().__init__()
        self.style, self.a, self.b = style, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        if style == "nano":
            self.dropout, self.resid_dropout = 0.0, nn.Dropout(0.0)

    def forward(self, x):
        q, k, v = (of.unflatten(-1, (2, -1)).transpose(1, 2) for of in self.a(x).chunk(3, -1))
        if self.style == "softmax":
            y = (q @ k.mT).softmax(-1) @ v
        elif self.style == "nano":
            y = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        else:
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = self.b(y.transpose(1, 2).flatten(2))
        return self.resid_dropout(y) if self.style == "nano" else y


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.n1, self.one, self.n2 = nn.LayerNorm(WIDTH), Mixer(style), nn.LayerNorm(WIDTH)
        self.two = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
        if style == "nano":
            self.two.append(nn.Dropout(0.0))

    def forward(self, x):
        x = x + self.one(self.n1(x))
        return x + self.two(self.n2(x))


class Gpt(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.drop = nn.Dropout(0.0) if style == "nano" else None
        self.h, self.head = nn.ModuleList(Block(style) for _ in range(2)), nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels=None):
        x = self.wte(input_ids) + self.wpe(torch.arange(input_ids.size(1)))
        x = self.drop(x) if self.drop else x
        for block in self.h:
            x = block(x)
        logits = self.head(x).flatten(0, 1)
        return {"loss": functional.cross_entropy(logits, (input_ids if labels is None else labels).flatten())}


def build(name):
    torch.manual_seed(0)
    if name == "encoder":
        return Encoder()
    if name in HOME_MADE:
        return Gpt(name)
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, attention = name.split("-")
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind not in ("gpt2", "falcon", "opt", "bloom"):
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": WIDTH // 2, "pad_token_id": 0}
    if kind == "opt":
        sizes |= {"ffn_dim": 32, "word_embed_proj_dim": WIDTH}
    config = AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()
    # GPT-2 would log that it assumes this, which breaks a compiled graph.
    model.loss_type = "ForCausalLM"
    return model


def loss_of(model, tokens=TOKENS[:8]):
    return model(input_ids=tokens, labels=tokens)["loss"]


class Masks(TorchDispatchMode):
    """Collects the masks that are really drawn, beneath every module and fused function. True is dropped."""

    def __init__(self):
        super().__init__()
        self.drawn = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, aten = function(*args, **kwargs or {}), torch.ops.aten
        # A compiled ramp draws its masks by comparing noise with the rate.
        is_compared = function is aten.ge.Tensor and args[0].is_floating_point() and args[1].ndim == 0
        if is_compared or function.overloadpacket is aten.bernoulli_:
            self.drawn.append(result == 0)
        return result

    def take(self):
        drawn, self.drawn = self.drawn, []
        return drawn


def assert_drops(masks, rate):
    """Each mask's share is within 4.5 standard errors."""
    assert bool(masks) or rate == 0
    for mask in masks:
        assert abs(mask.float().mean() - rate) <= 4.5 * (rate * (1 - rate) / mask.numel()) ** 0.5


def assert_model_drops(name, masks, rate, has_added=True):
    kind, n_attention = name.split("-")[0], sum(mask.shape[-2:] == (BLOCK, BLOCK) for mask in masks)
    assert rate == 0 or (n_attention, len(masks) - n_attention - has_added * N_ADDED[kind]) == N_MASKS[kind]
    assert_drops(masks, rate)


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))
