from types import SimpleNamespace

import numpy as np
import pytest

from dropout_decay.data.tokens.splitting import Splits
from dropout_decay.data.tokens.tokenizer import Tokenizer
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.kept import save_model
from dropout_decay.model.run import Losses, Run
from dropout_decay.model.training import load_tokens
from dropout_decay.schedules.schedule import Schedule
from tests.support import FLOAT32, SMALL, made_up_text


def _train(folder, protocol, rates, tokenizer_size):
    text = made_up_text(0, paragraphs=60)
    tokenizer = Tokenizer.train([text], tokenizer_size)
    ids = np.array(tokenizer.encode(text))
    tokens = load_tokens(protocol, Splits(ids[: -protocol.val_tokens], ids[-protocol.val_tokens :]), FLOAT32)
    stack = Stack(protocol, [1] * len(rates), tokens, FLOAT32)
    list(
        stack.train(
            protocol.stage_steps, protocol.stream_token_caps[0], dropout=rates, lr=protocol.lr, weight_decay=0.1
        )
    )
    runs = [Run(Schedule.static(rate, 1), 1) for rate in rates]
    paths = [folder / "weights" / "cell" / f"{run.schedule.name}-seed1.safetensors" for run in runs]

    def save(path, member=0, state=None, run=None, corpus="made-up"):
        losses = Losses((4.5,), (4.0,), 4.6, ())
        save_model(path, state or stack.export(member), protocol, tokenizer, run or runs[member], losses, corpus)
        return path

    for member, path in enumerate(paths):
        save(path, member)
    return SimpleNamespace(folder=folder, paths=paths, stack=stack, tokenizer=tokenizer, text=text, save=save)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two runs of one stack, with a block of 16."""
    protocol = SMALL.replace(
        model="2x2x32", stream_token_caps=(3000,), stage_steps=120, batch_size=8, block_size=16, vocab_size=400, lr=1e-2
    )
    return _train(tmp_path_factory.mktemp("pair"), protocol, [0.0, 0.2], 400)


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """A barely trained run of another shape and block, whose tokenizer has fewer tokens than it has outputs."""
    protocol = SMALL.replace(model="3x3x24", stream_token_caps=(3000,), stage_steps=2, block_size=9, vocab_size=600)
    return _train(tmp_path_factory.mktemp("odd"), protocol, [0.1], 270)


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    """A barely trained run with the pair's tokenizer and a block of 6."""
    protocol = SMALL.replace(model="2x2x32", stream_token_caps=(3000,), stage_steps=2, block_size=6, vocab_size=400)
    return _train(tmp_path_factory.mktemp("short"), protocol, [0.1], 400)
