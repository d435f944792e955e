import random

import numpy as np

from dropout_decay.data.difficulty import SAMPLE_BYTES, measure_difficulty
from dropout_decay.data.tokens.tokenizer import Tokenizer
from tests.support import made_up_text

TEXT = made_up_text(0, paragraphs=1500)


def difficulty(text, vocab_size=300):
    tokenizer = Tokenizer.train([text[:5000]], vocab_size)
    return measure_difficulty(tokenizer, np.array(tokenizer.encode(text)))


def test_less_predictable_text_is_harder():
    assert difficulty(TEXT) < difficulty("".join(random.Random(0).sample(TEXT, len(TEXT))))


def test_neither_the_vocabulary_nor_later_text_counts():
    assert difficulty(TEXT, 256) == difficulty(TEXT, 400) == difficulty(TEXT[:SAMPLE_BYTES] + "later " * 200_000)
