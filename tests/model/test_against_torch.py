"""The stacked trainer against an ordinary torch.nn model under autograd and torch.optim.AdamW."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dropout_decay.model.gpt.kernels.plain import host_noise
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.randomness import batch_starts, dropout_keys
from tests.support import FLOAT32, SMALL, random_splits

CAP = 900


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)


class Ordinary(nn.Module):
    """The protocol's model, with rotary pairs split into halves as is usual."""

    def __init__(self, protocol):
        super().__init__()
        self.shape = shape = protocol.shape
        self.embed = nn.Embedding(protocol.vocab_size, shape.width)
        self.layers = nn.ModuleList(Layer(shape.width) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, protocol.vocab_size, bias=False)
        self.norm, self.head_norm = (
            nn.RMSNorm(size, eps=1e-6, elementwise_affine=False) for size in (shape.width, shape.head_size)
        )

    def layout_of(self, stack, member):
        """One member's weights, under this model's names."""
        state, shape = stack.export(member), self.shape
        columns = torch.arange(3 * shape.width).view(3, shape.heads, shape.head_size)
        columns[:2] = torch.cat([columns[:2, :, 0::2], columns[:2, :, 1::2]], -1)
        state["weight.qkv"] = state["weight.qkv"][..., columns.flatten()]
        return {"embed.weight": state["weight.embed"][0], "head.weight": state["weight.head"][0].T} | {
            f"layers.{layer}.{kind}.weight": state[f"weight.{kind}"][layer].T
            for layer in range(shape.layers)
            for kind in ("qkv", "out", "up", "down")
        }

    def rotated(self, heads):
        length, size = heads.shape[-2:]
        angle = torch.arange(length)[:, None] / 10_000 ** (torch.arange(0, size, 2) / size)
        left, right = heads[..., : size // 2], heads[..., size // 2 :]
        turned = [left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()]
        return self.head_norm(torch.cat(turned, -1))

    def forward(self, windows, drop=lambda values: values):
        x = drop(self.norm(self.embed(windows[:, :-1])))
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        for layer in self.layers:
            parts = layer.qkv(self.norm(x)).split(self.shape.width, -1)
            q, k, v = (part.unflatten(-1, (self.shape.heads, -1)).transpose(1, 2) for part in parts)
            scores = self.rotated(q) @ self.rotated(k).mT / self.shape.head_size**0.5
            mixed = drop(scores.masked_fill(future, -torch.inf).softmax(-1)) @ v
            x = x + drop(layer.out(mixed.transpose(1, 2).reshape(x.shape)))
            x = x + drop(layer.down(layer.up(self.norm(x)).relu() ** 2))
        logits = torch.tanh(self.head(self.norm(x)) / 15) * 15
        return F.cross_entropy(logits.transpose(1, 2), windows[:, 1:])


def dropout_like_the_trainers(rates, key):
    """Sites are numbered in the order in which a forward pass meets them."""
    sites, (embedding, attention, residual) = iter(range(1000)), rates

    def drop(values):
        site = next(sites)
        rate = embedding if site == 0 else attention if values.ndim == 4 else residual
        noise = host_noise(key, site, (values[..., 0].numel(), values.shape[-1]), values.device)
        return values * (noise.view_as(values) >= (rate - 0.5) * 65536) / (1 - rate)

    return drop


@pytest.mark.parametrize("rates", [[(0, 0, 0), (0, 0, 0)], [(0.125, 0.125, 0.125), (0.5, 0.25, 0.0625)]])
@pytest.mark.parametrize("clip", [0.0, 0.5, 100.0])
def test_losses_and_updates_match(rates, clip):
    protocol, seeds, lrs, decays = SMALL.replace(grad_clip=clip), (1, 2), (3e-4, 1e-3), (0.1, 5.0)
    tokens = torch.from_numpy(random_splits().train.astype(np.int64))
    stack = Stack(protocol, seeds, tokens, FLOAT32)
    models = [Ordinary(protocol) for _ in seeds]
    initial = [model.layout_of(stack, member) for member, model in enumerate(models)]
    for model, weights in zip(models, initial, strict=True):
        model.load_state_dict(weights)
    n_steps = protocol.stage_steps + 3  # more than one upload of the plan
    list(stack.train(n_steps, CAP, dropout=np.array(rates).T[:, None], lr=lrs, weight_decay=decays))

    offsets, probe = torch.arange(protocol.block_size + 1), torch.tensor([[5, 100, 333]])
    for member, model in enumerate(models):
        optimizer = torch.optim.AdamW(model.parameters(), lrs[member], (0.9, 0.95), weight_decay=decays[member])
        starts = batch_starts(seeds, range(n_steps), protocol.batch_size, CAP - protocol.block_size)[:, member]
        for batch, key in zip(starts, dropout_keys(seeds, range(n_steps))[:, member].tolist(), strict=True):
            optimizer.zero_grad()
            windows = tokens[torch.from_numpy(batch)[:, None] + offsets]
            model(windows, dropout_like_the_trainers(rates[member], key)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        # By norm, since AdamW magnifies rounding in the rare gradient that is near its epsilon.
        for name, ours in model.layout_of(stack, member).items():
            expected = model.get_parameter(name)
            assert (ours - expected).norm() < 3e-4 * (expected - initial[member][name]).norm(), name
        expected = model(tokens[probe[0][:, None] + offsets]).item()
        assert stack.evaluate(probe)[member].item() == pytest.approx(expected, abs=2e-5)


def test_size_and_initialisation_follow_the_protocol():
    protocol = SMALL.replace(model="8x4x64")
    weights = Stack(protocol, [1], torch.zeros(CAP, dtype=torch.int32), FLOAT32).master
    assert sum(kind.numel() for kind in weights) == protocol.params
    assert [kind.std().item() for kind in weights] == pytest.approx([0.02, 0.02, 0.005, 0.02, 0.005, 0.02], rel=0.03)
