import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dropout_decay import DropoutScheduler, ExpandingPrefixSampler
from tests.schedules.training.support import assert_model_drops, build


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # They meet in a file. The trainers read the rest to learn that the processes are already started.
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.schedules.training.two_ranks", folder],
            cwd=Path(__file__).parents[3],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in "01"]


@pytest.mark.parametrize(
    ("loop", "model", "accumulation"),
    [("plain", "encoder", 1), ("lightning", "encoder", 2), ("huggingface", "gpt2", 2)],
)
def test_both_ranks_follow_the_schedule_and_share_out_the_prefix(ranks, loop, model, accumulation):
    first, second = (rank[loop] for rank in ranks)
    rates = [rate for rate in (0.2, 0.6, 0.05, 0.15) for _ in range(accumulation)]
    for seen in (first, second):
        for masks, rate in zip(seen["drawn"], rates, strict=True):
            assert_model_drops(model, masks, rate)
    by_step = torch.cat([torch.tensor(seen["indices"]).view(4, 8) for seen in (first, second)], 1)
    expected = torch.tensor(list(ExpandingPrefixSampler([4, 64], stage_steps=2, batch_size=16))).view(4, 16)
    assert torch.equal(by_step.sort().values, expected.sort().values)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def test_lightning_resumes_each_ranks_own_masks(ranks):
    first, second = (rank["lightning"] for rank in ranks)
    assert not torch.equal(first["drawn"][-1][0], second["drawn"][-1][0])
    torch.testing.assert_close(first["resumed"], first["weights"], rtol=0, atol=0)


def test_ddp_and_both_kinds_of_fsdp_change_neither_the_count_nor_the_names(ranks):
    model = build("gpt2-sdpa")
    expected = model.num_parameters(), list(DropoutScheduler(model, [0.1], 1).controlled)
    assert ranks[0]["counts"] == ranks[1]["counts"] == [expected] * 4


def test_the_sites_are_found_under_both_kinds_of_fsdp(ranks):
    first, second = ranks[0]["sharded"]
    assert_model_drops("llama", first, 0.3)
    assert_model_drops("llama", second, 0.3)


def test_the_sampler_does_not_guess_who_shares_out_the_batches(ranks):
    assert "rank and num_replicas" in ranks[0]["refusal"]


def test_a_ramp_does_not_recompile_under_ddp(ranks):
    graphs = ranks[0]["graphs"]
    assert 0 < graphs[0] == graphs[-1] < 8
