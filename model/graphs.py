"""Replaying a function as one CUDA graph, so that the host launches nothing else."""

from collections.abc import Callable

import torch


class CapturedCall:
    """Stands for a function of tensors that stay in place. Every call has its effect exactly once."""

    def __init__(self) -> None:
        self.warmed_up = False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[], None]) -> None:
        if not self.warmed_up:
            # Kernels compile on their first launch, which a capture does not allow.
            function()
            self.warmed_up = True
            return
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                function()
            self.graph = graph
        self.graph.replay()


def direct_call(function: Callable[[], None]) -> None:
    function()
