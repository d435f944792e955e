import math

import numpy as np
import pytest

import dropout_decay as dd

TOKENS = np.random.default_rng(0).integers(0, 300, 20_000)


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(tokens)] + [0] * 253, "<i4").tobytes() + tokens.astype(dtype).tobytes()


@pytest.fixture
def bare(tmp_path):
    TOKENS.astype("<u2").tofile(tmp_path / "train.bin")
    return tmp_path / "train.bin"


def test_every_layout_and_sharding_gives_the_same_tokens(tmp_path, prepare, bare):
    (tmp_path / "gpt2.bin").write_bytes(llm_c(TOKENS))
    (tmp_path / "llama.bin").write_bytes(llm_c(TOKENS, 20240801, 7, "<u4"))
    np.save(tmp_path / "flat.npy", TOKENS)
    np.save(tmp_path / "rows.npy", TOKENS.astype(">i4").reshape(-1, 100))
    (tmp_path / "shards").mkdir()
    for number, shard in enumerate(np.split(TOKENS, [777, 9000])):
        (tmp_path / f"shards/shard_{number}.bin").write_bytes(llm_c(shard))
    names = ["gpt2.bin", "llama.bin", "flat.npy", "rows.npy", "shards"]
    assert {prepare(tmp_path / name).fingerprint for name in names} == {prepare(bare).fingerprint}
    splits = prepare(bare, keep_order=True).splits
    assert np.array_equal(splits.val, TOKENS[:2000])
    assert np.array_equal(splits.train, TOKENS[2048:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (llm_c(TOKENS)[:-100], "counts 20,000 tokens, and it has 19,950"),
        (llm_c(TOKENS, version=3), "version 3 of llm.c's header"),
        (llm_c(TOKENS + 50_000), "vocabulary has 300. Give the tokenizer"),
        (TOKENS.astype("<u2").tobytes()[:-1], "ends inside a 16-bit token"),
        (TOKENS.astype("<u4").tobytes(), "save them as .npy"),
        (b"", "holds no text"),
    ],
    ids=range(6),
)
def test_a_bad_file_names_its_cause(tmp_path, prepare, content, cause):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(dd.InputError, match=cause):
        prepare(tmp_path / "a.bin")


def test_ids_without_a_tokenizer_train_but_claim_nothing_about_their_text(bare, tiny, tmp_path):
    settings = {"dropout_rates": [0, 0.9], "seeds": [5, 6], "stage_steps": 2, "output_dir": tmp_path / "out"}
    (cell,) = dd.holdout("default", tiny, corpus=bare, **settings).cells
    assert math.isfinite(cell.loss) and math.isnan(cell.bits_per_byte)
    assert cell.novelty.corpus_is_new is None
    assert dd.prepare(tiny, corpus=bare).difficulty is None
