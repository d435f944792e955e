import math
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError
from dropout_decay.inspecting import inspect_attention, inspect_sample, inspect_tokens
from dropout_decay.model.kept import load_model
from dropout_decay.model.run import Run
from dropout_decay.schedules.schedule import Schedule


def test_a_file_gives_back_its_member_and_facts_without_the_moments(pair, tmp_path):
    run = Run(Schedule('é "x"', (0.3,), ramp=0.5, sites=(1, 2, 0.5), lr=1e-3, weight_decay=(0.2,)), 2**32 - 1)
    kept = load_model(pair.save(tmp_path / "run.safetensors", 1, run=run, corpus="nötes"))
    assert all(torch.equal(mine[:, 0], its[:, 1]) for mine, its in zip(kept.weights, pair.stack.master, strict=True))
    assert (kept.run, kept.protocol, kept.corpus_name, kept.losses.final) == (run, pair.stack.protocol, "nötes", 4.5)
    assert kept.tokenizer.encode(pair.text) == pair.tokenizer.encode(pair.text)
    assert sum(tensor.numel() for tensor in safetensors.torch.load_file(kept.path).values()) == kept.protocol.params
    assert list(tmp_path.iterdir()) == [kept.path]


@given(where=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_any_cut_or_changed_byte_is_refused_by_name(odd, tmp_path_factory, where, cut):
    content, path = bytearray(odd.paths[0].read_bytes()), tmp_path_factory.getbasetemp() / "hurt.safetensors"
    # Cubed, so that the header has its share.
    position = int(where**3 * len(content))
    content[position] ^= 1
    path.write_bytes(content[:position] if cut else content)
    with pytest.raises(InputError, match=r"hurt\.safetensors"):
        load_model(path)


def test_a_newer_file_and_another_programs_are_told_apart(pair, tmp_path):
    path = tmp_path / "run.safetensors"
    path.write_bytes(pair.paths[0].read_bytes().replace(b'"format_version":"1"', b'"format_version":"2"'))
    with pytest.raises(InputError, match="format version 2, but this release reads up to version 1"):
        load_model(path)
    safetensors.torch.save_file(pair.stack.export(0), path)
    with pytest.raises(InputError, match="not written by --keep-weights"):
        load_model(path)


@pytest.mark.parametrize("view", [inspect_tokens, inspect_sample, inspect_attention])
@pytest.mark.parametrize("factor", [math.nan, 1e25])
def test_a_diverged_run_is_kept_but_not_read(pair, tmp_path, view, factor):
    state = pair.stack.export(0)
    state["weight.up"] *= factor
    with pytest.raises(InputError, match=r"wild\.safetensors diverged"):
        view("some text", [pair.paths[0], pair.save(tmp_path / "wild.safetensors", state=state)])


@pytest.mark.parametrize("below", [".", "weights", "weights/cell"])
def test_a_folder_stands_for_its_two_runs(pair, below):
    assert [run.origin.path for run in inspect_tokens("a b", pair.folder / below).runs] == pair.paths


def test_other_folders_say_what_to_do(pair, odd, tmp_path):
    with pytest.raises(InputError, match="--keep-weights"):
        inspect_tokens("a", tmp_path)
    with pytest.raises(InputError, match=r"no run at world\. Give the text first, in quotes"):
        inspect_tokens("hello", ["world", pair.folder])
    with pytest.raises(InputError, match="is not a run"):
        inspect_tokens("a", __file__)
    shutil.copytree(pair.folder, tmp_path / "out")
    shutil.copy(odd.paths[0], tmp_path / "out/weights/.unfinished.safetensors")
    assert len(inspect_tokens("a", tmp_path / "out").runs) == 2
    shutil.copy(odd.paths[0], tmp_path / "out/weights/my third.safetensors")
    with pytest.raises(InputError, match=r"(?s)3 runs. Choose one, or two.*static_0\.2-seed1.*'.*my third"):
        inspect_tokens("a", tmp_path / "out")
