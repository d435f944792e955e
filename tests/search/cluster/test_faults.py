import random
import resource
import shutil

import pytest

from dropout_decay import InputError, cache, calibrate, run, status
from tests.search.cluster.support import outcome, runs_finished

SETTINGS = {"seeds": [1], "stage_steps": 4, "device": "cpu"}


def damage(path, rng):
    content = bytearray(path.read_bytes())
    place = rng.randrange(len(content) if rng.random() < 0.5 else min(len(content), 1500))
    if rng.random() < 0.25:
        del content[place:]
    else:
        content[place] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["stages/*/checkpoints/*", "stages/*/losses/*/*", "first-*/*"])
def test_a_cut_or_a_flipped_bit_in_the_cache_changes_no_result(tiny, tmp_path, pattern):
    def train(last_rate, cache_name, out):
        places = {"cache_dir": tmp_path / cache_name, "output_dir": tmp_path / out}
        return run(tiny, schedules={"mine": [0.3, 0.2, last_rate]}, **SETTINGS, **places)

    train(0.1, "sound", "first")
    expected = outcome(train(0.0, "empty", "expected").output_dir)
    for seed in range(8):
        copy, rng = shutil.copytree(tmp_path / "sound", tmp_path / f"cache{seed}"), random.Random(seed)
        for path in sorted(copy.glob(pattern)):
            damage(path, rng)
        assert outcome(train(0.0, copy.name, f"out{seed}").output_dir) == expected


@pytest.fixture
def copy(calibration, tmp_path):
    return shutil.copytree(calibration.output_dir, tmp_path / "copy")


@pytest.mark.parametrize("name", ["formula.json", "holdout.json", "search.json", "activity.json", "results.parquet"])
def test_a_damaged_product_of_a_job_is_made_again(calibration, copy, tiny, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:40])
    assert status(copy).cells
    assert calibrate(tiny, output_dir=copy).stages_trained == 0
    assert outcome(copy) == outcome(calibration.output_dir)


def test_a_damaged_study_database_is_rebuilt_from_the_finished_runs(calibration, copy, tiny):
    (copy / "study.db").write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=r"study.db .*Delete that file"):
        calibrate(tiny, output_dir=copy)
    (copy / "study.db").unlink()
    report = calibrate(tiny, output_dir=copy)
    assert (report.stages_trained, report.studies) == (0, calibration.studies)


def test_a_damaged_ledger_is_named(copy, cli):
    (copy / "runs.db").write_bytes(b"not a database" * 100)
    assert "runs.db" in cli("status", copy, status=2)


@pytest.mark.parametrize("most_kib", [110, 1000])
def test_a_disk_that_takes_no_more_gives_a_message_and_loses_nothing(start, calibration, tiny, tmp_path, most_kib):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_kib * 1024,) * 2)

    out, places = tmp_path / "out", {"output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache"}
    job = start("calibrate", tiny, "--device", "cpu", "--output-dir", "out", "--cache-dir", "cache", preexec_fn=limit)
    assert "error: Cannot " in job.finish(2)
    n_left = runs_finished(status(calibration.output_dir)) - runs_finished(status(out))
    assert calibrate(tiny, **places).stages_trained <= 3 * n_left
    assert outcome(out) == outcome(calibration.output_dir)


def test_status_counts_a_diverged_run(tiny, tmp_path, cli):
    run(
        tiny, schedules={"wild": {"dropout": [0, 0, 0], "lr": 1e30}, "calm": [0, 0, 0]}, output_dir=tmp_path, **SETTINGS
    )
    assert [(cell.runs_finished, cell.runs_diverged) for cell in status(tmp_path).cells] == [(2, 1)]
    assert "The last job finished." in cli("status", tmp_path)


def test_the_cache_is_listed_and_trimmed_without_losing_a_result(tiny, tmp_path, cli):
    settings = SETTINGS | {"dropout_rates": [0.1, 0.2], "cache_dir": tmp_path / "cache"}
    run(tiny, output_dir=tmp_path / "first", **settings)
    checkpoints, losses, tokens = cache(cache_dir=tmp_path / "cache").parts
    assert [(of.kind, of.files) for of in (checkpoints, losses, tokens)] == [
        ("checkpoints", 4),
        ("losses", 6),
        ("tokens", 3),
    ]
    trimmed = cache(cache_dir=tmp_path / "cache", trim=0.3 * checkpoints.bytes / 2**30)
    assert (trimmed.parts[0].files, trimmed.bytes_freed) == (1, checkpoints.bytes - trimmed.parts[0].bytes)
    assert "Freed" in cli("cache", "--cache-dir", "cache", "--trim", 0)
    assert "0 or more" in cli("cache", "--trim", "nan", status=2)
    assert run(tiny, output_dir=tmp_path / "second", **settings).stages_trained == 0
