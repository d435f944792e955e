"""Real models at test size, and a measure of what they drop."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

VOCAB, BLOCK, WIDTH = 50, 24, 16
TOKENS = torch.randint(VOCAB, (64, BLOCK), generator=torch.Generator().manual_seed(0))
# Masks in one forward pass, by model: on attention weights, and elsewhere.
N_MASKS = {"encoder": (2, 6), "gpt2": (2, 5), "llama": (2, 0), "falcon": (2, 2)}
MODELS = ["encoder", "gpt2-eager", "gpt2-sdpa", "llama-eager", "llama-sdpa"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.encoder(self.embed(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def build(name):
    torch.manual_seed(0)
    if name == "encoder":
        return Encoder()
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, attention = name.split("-")
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "llama":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 1}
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


def assert_model_drops(name, masks, rate):
    n_attention = sum(mask.shape[-2:] == (BLOCK, BLOCK) for mask in masks)
    assert rate == 0 or (n_attention, len(masks) - n_attention) == N_MASKS[name.split("-")[0]]
    assert_drops(masks, rate)


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))
