"""Tokenizers: a byte-level BPE that is trained on the corpus, or the one of a user's own model."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
lazy import huggingface_hub

from dropout_decay.base.errors import InputError

Tokens = NDArray[np.integer[Any]]

MIN_VOCAB_SIZE = 256
MAX_VOCAB_SIZE = 1 << 20
FILE_NAME = "tokenizer.json"
_NO_TEXT = "[token ids without text]"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def _byte_of_letter() -> dict[str, int]:
    """GPT-2's spelling: a byte that prints in Latin-1 is itself, and the others take the letters from U+0100 on."""
    printing = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printing))
    return {chr(byte): byte for byte in printing} | {chr(256 + index): byte for index, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.vocab_size: int = 1 + max(backend.get_vocab().values(), default=-1)
        """Below the size asked for if the text ran out of pairs to merge."""
        self.has_text: bool = getattr(backend.model, "unk_token", None) != _NO_TEXT

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = byte_level(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size, initial_alphabet=byte_level.alphabet(), show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def of_bare_ids(cls, vocab_size: int) -> Self:
        """For a token file whose tokenizer is unknown. Each token is spelled as its number."""
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocab_size)}, _NO_TEXT))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return cls(backend)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(str(error)) from error
        # Training needs no decoder, so a file from elsewhere may have been saved without one.
        if backend.decoder is None and "ByteLevel" in str(backend.pre_tokenizer):
            backend.decoder = tokenizers.decoders.ByteLevel()
        # A model's file may cut each text to its context, pad it, or skip merges at random.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        return cls(backend)

    @classmethod
    def load(cls, source: str) -> Self:
        """From a `tokenizer.json`, the folder that holds one, or a model's name on the Hugging Face Hub."""
        path = Path(source).expanduser()
        path = path / FILE_NAME if path.is_dir() else path
        if not (path.parent.is_absolute() or path.exists() or path.suffix == ".json" or source.startswith(".")):
            try:
                path = Path(huggingface_hub.hf_hub_download(source, FILE_NAME))
            except Exception as error:  # The Hub's HTTP and Xet clients have no base class in common.
                raise InputError(
                    f"--tokenizer {source} is no file or folder, and its {FILE_NAME} cannot be fetched from the Hub "
                    f"({' '.join(str(error).split())}). Check the name, or give the file."
                ) from error
        try:
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot read the tokenizer {path} ({getattr(error, 'strerror', error)}). --tokenizer takes a "
                f"{FILE_NAME}, which `save_pretrained` writes for a fast tokenizer."
            ) from error

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        try:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # as when a word is not in a vocabulary that has no unknown token
            raise InputError(f"The tokenizer cannot encode this text ({error}).") from error

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        """The text, with a blank line for each special token: those mark where documents end."""
        text: str = self._backend.decode(np.asarray(tokens).tolist(), skip_special_tokens=False)
        for added in self._backend.get_added_tokens_decoder().values():
            if added.special:
                text = text.replace(added.content, "\n\n")
        return text

    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of UTF-8 each token stands for."""
        lengths = np.array([len(spelling) for spelling in self._spellings], np.int64)
        lengths[[index for index, added in self._backend.get_added_tokens_decoder().items() if added.special]] = 0
        return lengths

    def spellings(self) -> list[bytes]:
        """The bytes of each token, which may be only a part of a character. A special token spells its name."""
        return self._spellings

    @cached_property
    def _spellings(self) -> list[bytes]:
        names = [self._backend.id_to_token(index) or "" for index in range(self.vocab_size)]
        added = {index: token.content.encode() for index, token in self._backend.get_added_tokens_decoder().items()}
        decoder, byte_of = self._backend.decoder, _byte_of_letter()
        is_byte_level = "ByteLevel" in str(decoder)

        def spell(name: str) -> bytes:
            if is_byte_level and all(letter in byte_of for letter in name):
                return bytes(map(byte_of.__getitem__, name))
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            # After another token, since a decoder drops the space before the first.
            return str(decoder.decode(["a", name])[1:] if decoder else f" {name}").encode()

        return [added.get(index) or spell(name) for index, name in enumerate(names)]
