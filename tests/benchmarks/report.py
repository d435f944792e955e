"""What a large study costs to report on, and to annotate for the dashboard. Its losses are planted, not trained.

python tests/benchmarks/report.py [--trials 2000] [--annotations]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import optuna
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay.search.trials.notes import NOTED_TRIALS, describe_trial, draw_leaders
from tests.studies.report.planted import PROTOCOL, plant, planted_losses, random_trials

BATCH = 4
REPORT = (
    "import pathlib, sys; from dropout_decay.studies.commands.report import write_report; "
    "write_report(pathlib.Path(sys.argv[1]))"
)


def time_report(folder, schedules):
    plant(folder, schedules, seeds=[1], role="search")
    began, before = time.perf_counter(), psutil.Process().cpu_times()
    subprocess.run([sys.executable, "-c", REPORT, folder], check=True)
    seconds, after = time.perf_counter() - began, psutil.Process().cpu_times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    size = (folder / "report.html").stat().st_size / 1e6
    print(f"report of {len(schedules):,} trials, with start-up: {seconds:.2f} s, {cpu:.2f} s of CPU, {size:.1f} MB")


def time_annotations(folder, schedules):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study, describing, drawing = optuna.create_study(storage=f"sqlite:///{folder / 'planted.db'}"), [], []
    for number, schedule in enumerate(schedules, 1):
        trial, losses = study.ask(), planted_losses(schedule, 1)
        trial.set_user_attr("dropout", schedule.dropout)
        finished = study.tell(trial, losses.final)
        began = time.process_time()
        describe_trial(trial, finished, {"cell": PROTOCOL.stream_token_caps})
        describing.append(time.process_time() - began)
        if number % BATCH == 0:
            study.get_trials(deepcopy=False)  # a search has read them already
            began = time.process_time()
            draw_leaders(study)
            drawing.append(time.process_time() - began)
    n_batches = NOTED_TRIALS // BATCH
    for name, trials, batches in [
        ("first", describing[:NOTED_TRIALS], drawing[:n_batches]),
        ("last", describing[-NOTED_TRIALS:], drawing[-n_batches:]),
    ]:
        print(
            f"{name} {len(trials)} trials: {1e3 * fmean(trials):.1f} ms of CPU each, {1e3 * fmean(batches):.1f} a batch"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--annotations", action="store_true", help="also time the dashboard's notes and figure")
    parser.add_argument("--output-dir", type=Path, help="keep the folder here, to look at its report")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_report(flags.output_dir or Path(scratch), random_trials(flags.trials))
        if flags.annotations:
            time_annotations(Path(scratch), random_trials(flags.trials))


if __name__ == "__main__":
    main()
