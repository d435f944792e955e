"""The expanding prefix, for a `DataLoader`."""

import random
import sys
from collections.abc import Iterable, Iterator, Sized

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each, whole


class ExpandingPrefixSampler:
    """Stage i draws uniformly, with replacement, from the first `prefix_sizes[i]` examples. One pass is the whole run.

        DataLoader(dataset, batch_size=16, sampler=ExpandingPrefixSampler([100, 200], stage_steps=50, batch_size=16))

    A step's draws depend only on the seed and the step, so workers may fetch ahead and `seek` resumes exactly.
    `batch_size` is the loader's, and `accumulation_steps` of its batches make one optimizer step.
    """

    def __init__(
        self,
        prefix_sizes: Iterable[int],
        *,
        stage_steps: Counts,
        batch_size: int,
        accumulation_steps: int = 1,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        sizes = one_or_each("prefix_sizes", prefix_sizes)
        self.prefix_sizes = (sizes,) if isinstance(sizes, int) else sizes
        self._timeline = Timeline(stage_steps, len(self.prefix_sizes))
        self._per_step = whole("batch_size", batch_size) * whole("accumulation_steps", accumulation_steps)
        self._seed = whole("seed", seed, least=0)
        self._num_replicas, self._rank = _checked_ranks(num_replicas, rank)
        self._first_step = 0

    @property
    def n_steps(self) -> int:
        """Optimizer steps in the whole run."""
        return self._timeline.n_steps

    def seek(self, step: int) -> None:
        """Start the next pass after `step` optimizer steps, such as a scheduler's `steps_taken`.

        The sampler cannot record this itself, since a loader reads ahead of the training.
        """
        self._first_step = whole("step", step, least=0)

    def check_fits(self, dataset: object) -> None:
        if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"An expanding prefix needs a dataset with a length and an index, not {type(dataset).__name__}."
            )
        if max(self.prefix_sizes) > len(dataset):
            raise InputError(
                f"The largest prefix is {max(self.prefix_sizes):,}, but the dataset has {len(dataset):,} examples. "
                "prefix_sizes count examples, not tokens."
            )

    def indices(self, steps: Iterable[int]) -> Iterator[int]:
        """This rank's examples for these steps. Steps past the end draw from the last prefix."""
        for step in steps:
            prefix = range(self.prefix_sizes[self._timeline.stage_at(step)])
            # Ranks share out one draw, so that a step sees the same examples however many there are.
            drawn = random.Random(f"{self._seed}/{step}").choices(prefix, k=self._per_step * self._num_replicas)
            yield from drawn[self._rank :: self._num_replicas]

    def __iter__(self) -> Iterator[int]:
        return self.indices(range(self._first_step, self.n_steps))

    def __len__(self) -> int:
        return max(self.n_steps - self._first_step, 0) * self._per_step


def _checked_ranks(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas is None and rank is None:
        distributed = sys.modules.get("torch.distributed")
        is_running = distributed and distributed.is_available() and distributed.is_initialized()
        # Either guess would silently change the stages' lengths for somebody.
        if distributed and is_running and distributed.get_world_size() > 1:
            raise InputError(
                "In a distributed run, pass this process's rank and num_replicas. If Accelerate shares out the "
                "loader's batches, pass rank=0, num_replicas=1 and the batch size of all processes together."
            )
        return 1, 0
    num_replicas, rank = whole("num_replicas", num_replicas), whole("rank", rank, least=0)
    if rank >= num_replicas:
        raise InputError(f"rank counts from 0 and must be below num_replicas ({num_replicas}), not {rank}.")
    return num_replicas, rank
