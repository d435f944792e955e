"""Byte-level BPE."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]

MIN_VOCAB_SIZE = 256
MAX_VOCAB_SIZE = 1 << 20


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
        self.vocab_size: int = backend.get_vocab_size()
        """Below the size asked for if the text ran out of pairs to merge."""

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
    def from_json(cls, text: str) -> Self:
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(str(error)) from error
        # Training needs no decoder, so a file from elsewhere may have been saved without one.
        if backend.decoder is None:
            backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        """The text, with a blank line for each special token: those mark where documents end."""
        text: str = self._backend.decode(np.asarray(tokens).tolist(), skip_special_tokens=False)
        for added in self._backend.get_added_tokens_decoder().values():
            if added.special:
                text = text.replace(added.content, "\n\n")
        return text

    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of UTF-8 each token stands for."""
        lengths = np.zeros(self.vocab_size, dtype=np.int64)
        # A byte-level vocabulary spells each byte as one character.
        for token, index in self._backend.get_vocab().items():
            lengths[index] = len(token)
        for index, added in self._backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def spellings(self) -> list[bytes]:
        """The bytes of each token, which may be only a part of a character. A special token spells its name."""
        byte_of = _byte_of_letter()
        added = {index: token.content.encode() for index, token in self._backend.get_added_tokens_decoder().items()}
        return [
            added.get(index) or bytes(byte_of[letter] for letter in self._backend.id_to_token(index))
            for index in range(self.vocab_size)
        ]
