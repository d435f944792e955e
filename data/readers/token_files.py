"""Files of token ids: NumPy's, nanoGPT's bare ones, and llm.c's with their header."""

from pathlib import Path

lazy import numpy as np

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers.streams import damaged, is_compressed, open_bytes
lazy from dropout_decay.data.tokens.tokenizer import Tokens

TOKEN_FILES = (".bin", ".npy")
# llm.c's header is 256 int32: a magic number, a version and the count. These are its GPT-2 and Llama 3 layouts.
_HEADER_BYTES = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def map_tokens(path: Path) -> Tokens:
    """The file's ids as one flat array, mapped and not read."""
    if is_compressed(path):
        raise InputError(f"{path} is a compressed token file. Unpack it, and give the result.")
    with open_bytes(path) as file:
        head = file.read(_HEADER_BYTES)
    if path.suffix.lower() == ".npy":
        try:
            tokens = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # A damaged header reaches numpy's Python parser, whose errors vary.
            raise damaged(path, error) from error
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
            raise InputError(f"{path} holds {tokens.dtype} of shape {tokens.shape}. Token ids are rows of integers.")
        return tokens.reshape(-1)

    size = path.stat().st_size
    magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    dtype, offset = np.dtype("<u2"), 0
    if any(magic == known for known, _ in _LLM_C_TYPES):
        if (magic, version) not in _LLM_C_TYPES:
            raise InputError(f"{path} has version {version} of llm.c's header, which is unknown. Save it as .npy.")
        dtype, offset = np.dtype(_LLM_C_TYPES[magic, version]), _HEADER_BYTES
        if size != offset + count * dtype.itemsize:
            raise damaged(path, f"its header counts {count:,} tokens, and it has {(size - offset) // dtype.itemsize:,}")
    elif size % 2:
        raise damaged(path, "it ends inside a 16-bit token")
    elif len(head) == _HEADER_BYTES and (ids := np.frombuffer(head, dtype))[1::2].max() < 4 <= ids.max():
        raise InputError(
            f"{path} has no header, so it should hold 16-bit ids, but every second one is nearly 0. "
            "If its ids are wider, save them as .npy, which records their type."
        )
    return np.memmap(path, dtype, mode="r", offset=offset) if size > offset else np.empty(0, dtype)
