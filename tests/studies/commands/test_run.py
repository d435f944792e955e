import shutil
import statistics

import pandas as pd
import pytest
from filelock import FileLock

from dropout_decay import load_study, prepare, run
from dropout_decay.model.kept import load_model
from dropout_decay.search.fit.tables import read_results
from tests.support import strict_json

SHRUNK = "--stream-token-caps 250 500 1000 --stage-steps 4 --batch-size 4 --block-size 16 --vocab-size 300"
SHRUNK += " --val-tokens 2000 --eval-batches 2 --train-eval-batches 2 --trace-eval-batches 1 --log-every 2"
PUBLISHED_FLAGS = f"""--mode locked_stream --models small=1x2x16 1x2x32 --seeds 1 2 3 {SHRUNK} --lr 0.003
    --weight-decay 0.1 --grad-clip 1.0 --dropout-rates 0.02 0.14 --anchor-decays decay:250=0.300,500=0.180,1000=0.020"""


def test_the_published_flags_with_a_corpus_and_then_with_the_published_cache(cli, workspace, tmp_path):
    glob = ["--corpus-glob", workspace / "fir*.txt", "--cache-dir", "ours", "--output-dir", "a"]
    built = strict_json(cli("run", *PUBLISHED_FLAGS.split(), *glob, "--json"))
    assert {(of["model"], of["schedule"], of["seed"]) for of in built["runs"]} == {
        (model, schedule, seed)
        for model in ("small", "1x2x32")
        for schedule in ("static_0.02", "static_0.14", "decay")
        for seed in (1, 2, 3)
    }
    assert built["runs"][-1]["dropout"] == [0.3, 0.18, 0.02]
    assert (built["stages_trained"], built["stages_reused"]) == (54, 0)

    (tmp_path / "theirs").mkdir()
    for file in tmp_path.glob("ours/*/token*-v300*"):
        shutil.copy(file, tmp_path / "theirs")
    cached = ["--use-cached-data", "--cache-dir", "theirs", "--output-dir", "b"]
    again = strict_json(cli("run", *PUBLISHED_FLAGS.split(), *cached, "--json"))
    assert [of["val_loss"][-1] for of in again["runs"]] == pytest.approx(
        [of["val_loss"][-1] for of in built["runs"]], abs=1e-3
    )


def test_static_rates_may_be_given_with_no_value(cli, tiny):
    out = cli("run", tiny, "--dropout-rates", "--anchor-decays", "a:200=0.2,400=0.1,1600=0", "--seeds", 1, "--json")
    assert [(of["schedule"], of["wins"]) for of in strict_json(out)["summary"]] == [("a", None)]


def test_the_summary_and_both_tables_follow_from_the_runs(tiny, tmp_path):
    report = run(tiny, dropout_rates=[0, 0.2, 0.9], schedules={"=1+1": [0.4, 0.2, 0]}, output_dir=tmp_path)
    by_name = {of.schedule: [one for one in report.runs if one.schedule == of.schedule] for of in report.summary}
    finals = {name: [one.val_loss[-1] for one in runs] for name, runs in by_name.items()}
    best = min(list(finals)[:3], key=lambda name: sum(finals[name]))
    assert [of.schedule for of in report.summary if of.is_best_static] == [best]
    decay, runs = report.summary[-1], by_name["=1+1"]
    assert decay.final_loss == pytest.approx(statistics.mean(finals["=1+1"]))
    assert decay.final_loss_sd == pytest.approx(statistics.stdev(finals["=1+1"]))
    assert decay.trajectory_loss == pytest.approx(sum(sum(one.val_loss) for one in runs) / 9)
    assert decay.gap == pytest.approx(sum(one.val_loss[-1] - one.train_loss[-1] for one in runs) / 3)
    assert decay.wins == sum(ours < theirs for ours, theirs in zip(finals["=1+1"], finals[best], strict=True))

    parquet, csv = (read_results(tmp_path / f"results.{suffix}") for suffix in ("parquet", "csv"))
    assert parquet.val_loss.tolist() == csv.val_loss.tolist() == [x for one in report.runs for x in one.val_loss]
    assert parquet.sampled_tokens.tolist()[:3] == [1280, 2560, 3840]
    assert (parquet.schedule.iloc[-1], csv.schedule.iloc[-1]) == ("=1+1", "'=1+1")
    assert pd.read_parquet(tmp_path / "trace.parquet").step.tolist()[:6] == [10, 20, 30, 40, 50, 60]
    assert run(tmp_path / "run.resolved.toml", output_dir=tmp_path).summary == report.summary


def test_bits_per_byte_count_the_bytes_of_the_text(tiny, tmp_path):
    (summary,) = run(tiny, dropout_rates=[0], seeds=[1], vocab_size=257, stage_steps=1, output_dir=tmp_path).summary
    assert prepare(tiny, vocab_size=257).vocab_size == 257
    # With one merge nearly every token is a byte, and an untrained model needs about 8 bits for each.
    assert 0.9 < summary.bits_per_byte / (summary.final_loss / 0.693147) <= 1


def test_a_folder_reuses_its_runs_and_loses_none(tiny, tmp_path):
    run(tiny, dropout_rates=[0.1], seeds=[1, 2], output_dir=tmp_path)
    more = run(tiny, dropout_rates=[0.1, 0.2], seeds=[1], output_dir=tmp_path)
    assert (more.stages_trained, more.stages_reused) == (3, 3)
    assert run(tiny, dropout_rates=[0.1], seeds=[1], lr=0.02, output_dir=tmp_path).stages_reused == 0
    table = pd.read_parquet(tmp_path / "results.parquet")
    assert len(table.groupby(["cell", "run", "seed"])) == 4


def test_a_best_static_rate_at_the_edge_is_noted(tiny, tmp_path):
    assert "at the edge" in run(tiny, dropout_rates=[0.8, 0.9], seeds=[1], output_dir=tmp_path).notes[0]


def test_diverged_runs_are_null_in_json_and_named_in_the_table(cli, tiny):
    flags = ["run", tiny, "--lr", 1e30, "--seeds", 1, 2, "--stage-steps", 3]
    assert strict_json(cli(*flags, "--json"))["runs"][0]["val_loss"][-1] is None
    assert "diverged" in cli(*flags)


@pytest.mark.parametrize(
    ("name", "n_runs"),
    {
        "model-size": 21,
        "deep-narrow": 24,
        "wide": 24,
        "wikitext103": 33,
        "tinystories": 39,
        "tinystories-low": 48,
    }.items(),
)
def test_a_published_preset_runs_on_another_corpus_beside_its_figures(cli, workspace, name, n_runs):
    settings = load_study(name).run
    assert (len(settings.dropout_rates) + len(settings.schedules)) * len(settings.seeds) == n_runs
    flags = [*SHRUNK.split(), "--stream-token-caps", 100, 200, 300, 400, 500, "--stage-steps", 1]
    out = cli("run", name, "--corpus", workspace / "first.txt", "--models", "1x2x16", "--seeds", 1, *flags)
    assert all(f"{loss.mean:.4f}" in out for loss in settings.published.losses.values())


def test_a_folder_is_not_shared_with_another_job_engine_or_program(cli, tiny, tmp_path):
    flags = ["run", tiny, "--seeds", 1, "--dropout-rates", 0, "--stage-steps", 1, "--output-dir"]
    cli(*flags, "ours", "--precision", "float32")
    assert "cannot be paired" in cli(*flags, "ours", "--precision", "bfloat16", status=2)
    assert strict_json(cli(*flags, "ours", "--json"))["stages_trained"] == 0
    with FileLock(tmp_path / "ours/.lock"):
        assert "Another job is using" in cli(*flags, "ours", status=2)
    (tmp_path / "results.csv").write_text("mine")
    assert "results.csv is not from a job" in cli(*flags, ".", status=2)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_kept_weights_are_the_runs_own_and_an_edited_schedule_gets_new_ones(tiny, tmp_path):
    settings = {"seeds": [1], "stage_steps": 3, "dropout_rates": [0.1], "output_dir": tmp_path, "device": "cpu"}
    for n_files, (last_rate, n_trained) in enumerate([(0.1, 6), (0.0, 1)], 2):
        report = run(tiny, schedules={"../mine": [0.3, 0.2, last_rate]}, keep_weights=True, **settings)
        kept = [load_model(path) for path in tmp_path.glob("weights/*/*")]
        assert (len(kept), report.stages_trained) == (n_files, n_trained)
        assert {(of.dropout, of.val_loss) for of in report.runs} <= {
            (of.run.schedule.dropout, of.losses.val) for of in kept
        }
    assert run(tiny, keep_weights=True, **settings).stages_trained == 0


def test_models_on_a_corpus_with_a_long_name_each_keep_their_weights(workspace, tiny, tmp_path):
    (corpus := tmp_path / f"{'long' * 20}.txt").write_text((workspace / "first.txt").read_text())
    settings = {"dropout_rates": [0.1], "seeds": [1], "stage_steps": 1, "output_dir": tmp_path / "out"}
    run(tiny, corpus=corpus, models=["1x2x16", "1x2x32"], keep_weights=True, **settings)
    assert {load_model(path).protocol.model for path in tmp_path.glob("out/weights/*/*")} == {"1x2x16", "1x2x32"}
