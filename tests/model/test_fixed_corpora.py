import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import Protocol, load_study, run, schedule
from dropout_decay.model.randomness import shuffled_starts


@given(st.integers(1, 9), st.integers(2, 20), st.integers(1, 300), st.integers(0, 40))
def test_an_epoch_takes_each_block_once_wherever_it_is_cut(batch, block, spare, cut):
    cap = block + spare
    n_blocks = max(1, cap // block - 1)
    n_steps = max(41, 2 * n_blocks)
    whole = shuffled_starts([1, 2, 1], range(n_steps), batch, block, cap)
    assert whole.min() >= 0 and whole.max() + block < cap
    for epoch in whole[:, 0].ravel()[: 2 * n_blocks].reshape(2, -1):
        assert set(np.diff(np.sort(epoch))) <= {block}
    assert (whole[:, 0] == whole[:, 2]).all()
    assert (shuffled_starts([2], range(cut, n_steps), batch, block, cap)[:, 0] == whole[cut:, 1]).all()


def test_epochs_set_the_steps_and_either_replaces_the_other():
    protocol = Protocol(stream_token_caps=[204_800] * 2, epochs=15)
    assert (protocol.stage_steps, protocol.shuffles) == (750, True)
    assert protocol.replace(batch_size=32).stage_steps == 375
    assert protocol.replace(stage_steps=750, sampling="epochs").fingerprint == protocol.fingerprint
    assert protocol.replace(stage_steps=[750, 750]).fingerprint == protocol.replace(sampling="replacement").fingerprint
    assert [of.sampled_tokens // 2048 for of in protocol.replace(stage_steps=[3, 4]).stages] == [3, 7]


@pytest.mark.parametrize("sampling", ["replacement", "epochs"])
def test_how_a_fixed_corpus_is_cut_into_stages_changes_no_bit(tiny, tmp_path, sampling):
    def final(caps, steps, *rates):
        knobs = {"lr": 5e-3, "warmup": 0.2, "cooldown": 0.5}
        schedules = {f"s{number}": {"dropout": of, **knobs} for number, of in enumerate(rates)}
        sizes = {"stream_token_caps": caps, "stage_steps": steps, "sampling": sampling}
        study = load_study(tiny).replace(keep_order=True)
        return run(study, schedules=schedules, seeds=[1], output_dir=tmp_path, **sizes).runs[0].val_loss[-1]

    # The second schedule makes the first go on from a checkpoint.
    assert final([400], 20, [0.1]) == final([400] * 3, [3, 12, 5], [0.1] * 3, [0.1, 0.1, 0])


def test_a_formula_of_growing_corpora_says_so_on_a_fixed_one():
    assert any('Use "tuned"' in note for note in schedule("default", stream_token_caps=[50_000], epochs=20).notes)
