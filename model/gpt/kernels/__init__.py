"""The fused operations of a training step, in plain PyTorch and in Triton."""
