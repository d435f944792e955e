"""One run as an ordinary eager float32 PyTorch loop: the yardstick that `doctor` times."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dropout_decay.model.kernels.interface import ADAM_BETAS, LOGIT_CAP, NORM_EPSILON, rotary_table
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.weights import initial_weights


def _norm(values: Tensor) -> Tensor:
    return F.rms_norm(values, values.shape[-1:], eps=NORM_EPSILON)


class PlainLoop:
    def __init__(self, protocol: Protocol, device: torch.device, rate: float) -> None:
        self.protocol, self.rate = protocol, rate
        kinds = initial_weights(protocol, [1], device)
        self.kinds = [[layer[0].clone().requires_grad_() for layer in kind] for kind in kinds]
        self.weights = [weight for kind in self.kinds for weight in kind]
        self.optimizer = torch.optim.AdamW(self.weights, protocol.lr, ADAM_BETAS, weight_decay=protocol.weight_decay)
        self.cos, self.sin = rotary_table(protocol).to(device).unbind(-1)

    def _rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return _norm(torch.cat([first * self.cos - second * self.sin, first * self.sin + second * self.cos], -1))

    def step(self, windows: Tensor) -> None:
        (embed,), *by_kind, (head,) = self.kinds
        stream = F.dropout(_norm(F.embedding(windows[:, :-1], embed)), self.rate)
        for qkv, out, up, down in zip(*by_kind, strict=True):
            heads = (_norm(stream) @ qkv).unflatten(-1, (-1, self.protocol.shape.head_size)).transpose(1, 2)
            query, key, value = heads.chunk(3, 1)
            mixed = F.scaled_dot_product_attention(
                self._rotate(query), self._rotate(key), value, dropout_p=self.rate, is_causal=True
            )
            stream = stream + F.dropout(mixed.transpose(1, 2).flatten(2) @ out, self.rate)
            stream = stream + F.dropout((_norm(stream) @ up).relu().square() @ down, self.rate)
        logits = LOGIT_CAP * torch.tanh(_norm(stream) @ head / LOGIT_CAP)
        torch.autograd.backward(F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))
        torch.nn.utils.clip_grad_norm_(self.weights, self.protocol.grad_clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
