"""A finished run's weights as one safetensors file, with its tokenizer and how it was trained."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import atomic_path, check_format_version, content_hash
from dropout_decay.data.readers.streams import damaged, open_bytes
from dropout_decay.data.tokens.tokenizer import Tokenizer
from dropout_decay.model.gpt.passes import Weights
from dropout_decay.model.gpt.stack import State
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.schedule import Schedule

FORMAT = "dropout-decay weights"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class KeptModel:
    path: Path
    weights: Weights
    """A stack of one, in float32 on the CPU."""
    protocol: Protocol
    tokenizer: Tokenizer
    run: Run
    losses: Losses
    corpus_name: str


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(content_hash([metadata, layout]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_model(
    path: Path, state: State, protocol: Protocol, tokenizer: Tokenizer, run: Run, losses: Losses, corpus_name: str
) -> None:
    """Keep the weights of `state`, which `Stack.export` gave after the last stage, without the optimizer's moments."""
    tensors = {name: state[f"weight.{name}"] for name in Weights._fields}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "corpus": json.dumps(corpus_name),
        "protocol": json.dumps(protocol.model_dump(mode="json")),
        "schedule": json.dumps({"name": run.schedule.name, **run.schedule.definition()}),
        "seed": str(run.seed),
        "losses": losses.to_json(),
        "tokenizer": tokenizer.to_json(),
    }
    metadata["checksum"] = _checksum(tensors, metadata)
    try:
        with atomic_path(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, metadata))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space, or use another folder.") from error


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        # Opened here too, because the library reports every failure to open as a missing file.
        with open_bytes(path), safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} was not written by --keep-weights. Give a file from an output's weights/.")
            version = metadata.get("format_version", "")
            check_format_version(path, int(version) if version.isdecimal() else version, FORMAT_VERSION)
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from error


def load_model(path: Path) -> KeptModel:
    tensors, metadata = _read(path)
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise damaged(path, "its checksum does not match")
    return KeptModel(
        path,
        Weights(**{name: kind[:, None] for name, kind in tensors.items()}),
        Protocol(**json.loads(metadata["protocol"])),
        Tokenizer.from_json(metadata["tokenizer"]),
        Run(Schedule(**json.loads(metadata["schedule"])), int(metadata["seed"])),
        Losses.from_json(metadata["losses"]),
        json.loads(metadata["corpus"]),
    )
