"""A kept model reading text, through the trainer's own forward pass: on the CPU, in float32, without dropout."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dropout_decay.base.errors import InputError
from dropout_decay.model.gpt import passes
from dropout_decay.model.gpt.kernels.interface import LOGIT_CAP, Normed, Saved, Site
from dropout_decay.model.gpt.kernels.plain import PlainKernels, host_noise
from dropout_decay.model.inspection.text import Token, describe, printable
from dropout_decay.model.kept import KeptModel
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import SUFFIX, WEIGHTS_FOLDER

MOST_RUNS = 2
_MOST_LISTED = 40


def _files_at(path: Path) -> list[Path]:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no run at {printable(str(path))[:200]}. Give the text first, in quotes, "
            "and then one or two weights files or folders."
        ) from error
    if not path.is_dir():
        if path.suffix.lower() != SUFFIX:
            raise InputError(f"{path} is not a run. Give a {SUFFIX} file from --keep-weights, or its folder.")
        return [path]
    folder = path / WEIGHTS_FOLDER if (path / WEIGHTS_FOLDER).is_dir() else path
    search = folder.rglob if WEIGHTS_FOLDER in folder.resolve().parts else folder.glob
    # A hidden file is one that is still being written.
    if files := sorted(file for file in search(f"*{SUFFIX}") if not file.name.startswith(".")):
        return files
    raise InputError(
        f"{path} holds no kept weights. Repeat its `run` or `holdout` with --keep-weights. After `calibrate`, use "
        "`holdout DIR --study DIR/study.resolved.toml --output-dir DIR --keep-weights`."
    )


def find_runs(paths: Sequence[Path]) -> list[Path]:
    files = [file for path in paths for file in _files_at(path)]
    if not files:
        raise InputError("No run was given. Give one or two weights files or folders.")
    if len(files) > MOST_RUNS:
        listing = "".join(f"\n  {printable(shlex.quote(str(file)))}" for file in files[:_MOST_LISTED])
        rest = f"\n  and {len(files) - _MOST_LISTED} more" if len(files) > _MOST_LISTED else ""
        raise InputError(f"That is {len(files)} runs. Choose one, or two to see side by side, by path:{listing}{rest}")
    return files


BATCH_TOKENS = 2048


class _WatchedKernels(PlainKernels):
    """For sequences of one length. They keep what passes through them, and change none of it."""

    def __init__(self, protocol: Protocol, length: int) -> None:
        super().__init__(protocol.replace(block_size=length), torch.device("cpu"), torch.float32, host_noise)
        self.normed: list[Tensor] = []
        self.attention: list[Tensor] = []

    def add_norm(self, stream: Tensor, branch: Tensor, site: Site | None) -> Normed:
        normed = super().add_norm(stream, branch, site)
        self.normed.append(normed.values)
        return normed

    def attend(self, qkv: Tensor, site: Site | None) -> tuple[Tensor, Saved]:
        mixed, saved = super().attend(qkv, site)
        self.attention += saved
        return mixed, saved

    def capped(self, logits: Tensor) -> Tensor:
        return LOGIT_CAP * (2 * self._gates_and_odds(logits)[0] - 1)


class Reading(NamedTuple):
    logits: Tensor  # [batch, length, vocabulary], capped
    attention: list[Tensor]  # by layer: [batch, heads, length, length]
    vectors: list[Tensor]  # the normalised stream after the embedding and after each layer: [batch, length, width]


class Window(NamedTuple):
    """Positions `start` to `stop` of a sequence. Those before `first_new` are only there as context."""

    sequence: int
    start: int
    first_new: int
    stop: int


def _windows(sequence: int, length: int, block: int) -> Iterator[Window]:
    """Each position is new in one window, where it has all its context or at least half a block of it."""
    done = 0
    while done < length:
        stop = min(length, done + (max(1, block // 2) if done else block))
        yield Window(sequence, max(0, stop - block), done, stop)
        done = stop


class Reader:
    def __init__(self, model: KeptModel) -> None:
        self.model = model
        self.block = model.protocol.block_size
        self.spellings = model.tokenizer.spellings()
        self._require_finite(*model.weights)

    def _require_finite(self, *tensors: Tensor) -> None:
        # A sum is finite only if every term is, and is far quicker than asking each.
        if not all(tensor.sum().isfinite() for tensor in tensors):
            raise InputError(
                f"The run in {self.model.path} diverged: its numbers are not finite. "
                "Choose another run, or train with a lower --lr."
            )

    def tokens(self, text: str) -> list[Token]:
        return describe(self.model.tokenizer.encode(text), self.spellings)

    def read(self, batch: Sequence[Sequence[int]], *, predicts: bool = True) -> Reading:
        """Sequences of one length, at most a block. Unless it `predicts`, the logits are empty."""
        inputs = torch.tensor(batch)
        kernels = _WatchedKernels(self.model.protocol, inputs.shape[1])
        weights = self.model.weights
        if not predicts:
            weights = weights._replace(head=weights.head[..., :0])
        logits = kernels.capped(passes.predict(kernels, weights, inputs.view(1, -1)))
        self._require_finite(logits, kernels.normed[-1])
        return Reading(
            torch.unflatten(logits[0], 0, inputs.shape),
            [torch.unflatten(layer, 0, (len(inputs), -1)) for layer in kernels.attention],
            # The embedding takes two norms, and so does each layer.
            [torch.unflatten(normed[0], 0, inputs.shape) for normed in kernels.normed[1::2]],
        )

    def read_all(
        self, sequences: Sequence[Sequence[int]], *, predicts: bool = True
    ) -> Iterator[tuple[list[Window], Reading]]:
        """Sequences of any length, in batches of windows. Those of one sequence come in order."""
        by_length: dict[int, list[Window]] = defaultdict(list)
        for number, sequence in enumerate(sequences):
            by_length[min(len(sequence), self.block)] += _windows(number, len(sequence), self.block)
        for length, windows in by_length.items():
            size = max(1, BATCH_TOKENS // max(1, length))
            for first in range(0, len(windows), size):
                batch = windows[first : first + size]
                yield batch, self.read([sequences[of.sequence][of.start : of.stop] for of in batch], predicts=predicts)
