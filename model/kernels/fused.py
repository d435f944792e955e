"""The kernels in Triton, for CUDA GPUs with bf16."""

import torch
from torch import Tensor

from dropout_decay.model.kernels import fused_adamw, fused_loss, fused_mlp, fused_norm
from dropout_decay.model.kernels.fused_attention import Attention
from dropout_decay.model.kernels.interface import Kernels, Normed, Saved, Site
from dropout_decay.model.protocol import Protocol


class FusedKernels(Kernels):
    # cuBLAS is several times slower on rows that are not aligned.
    vocab_multiple = 64

    add_norm_backward = staticmethod(fused_norm.add_norm_backward)
    expand_backward = staticmethod(fused_mlp.expand_backward)
    squared_norms = staticmethod(fused_adamw.squared_norms)
    adamw = staticmethod(fused_adamw.adamw)

    def __init__(self, protocol: Protocol, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(protocol, device, dtype)
        self.attention = Attention(self.heads, self.rotations)

    def add_norm(self, stream: Tensor, branch: Tensor, site: Site | None) -> Normed:
        return fused_norm.add_norm(stream, branch, site, self.dtype)

    def attend(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        return self.attention.forward(qkv, site)

    def attend_backward(self, d_mixed: Tensor, saved: Saved, site: Site) -> Tensor:
        return self.attention.backward(d_mixed, saved, site)

    def expand(self, normed: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        hidden = fused_mlp.expand(normed, up)
        return hidden, hidden

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return fused_loss.losses(logits, targets, self.vocab)

    def losses_backward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return fused_loss.losses_backward(logits, targets, self.vocab)
