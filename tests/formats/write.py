"""Write this version's files of every stored format as an archive, which later versions must open.

Run it when a format's version rises: python -m tests.formats.write tests/formats/v3.zip
Never write an existing archive again.
"""

import argparse
import contextlib
import json
import shutil
import sqlite3
import tempfile
import zipfile
from pathlib import Path

import torch

from dropout_decay import DropoutScheduler, calibrate, inspect_tokens, run
from tests.support import TINY_STUDY, made_up_text

ENGINE = {"device": "cpu", "precision": "float32", "cache_dir": "cache"}
KEPT = {"models": ["1x1x4"], "seeds": [1], "stage_steps": 2}


def small_scheduler():
    return DropoutScheduler(torch.nn.Sequential(torch.nn.Dropout()), [0.3, 0.1], stage_steps=2)


def write_files():
    for seed, name in enumerate(("first", "second")):
        Path(f"{name}.txt").write_text(made_up_text(seed, paragraphs=60))
    Path("tiny.toml").write_text(TINY_STUDY)
    report = calibrate("tiny.toml", output_dir="calibration", cache_gib=0, **ENGINE)
    shutil.rmtree("cache/stages")
    kept = run("tiny.toml", schedules={"mine": [0.3, 0.2, 0.1]}, output_dir="run", keep_weights=True, **KEPT, **ENGINE)
    scheduler = small_scheduler()
    scheduler.seek(3)
    torch.save(scheduler.state_dict(), "scheduler.pt")
    facts = {
        "coefficients": report.fit.fitted.coefficients,
        "gains": [comparison.gain for comparison in report.comparisons],
        "kept_losses": kept.runs[0].val_loss,
        "token_loss": inspect_tokens("some text to read", "run").runs[0].mean_loss,
    }
    Path("facts.json").write_text(json.dumps(facts))


def leave_no_trace_of(folder):
    for path in [*Path().glob("*/**/*.toml")]:
        path.write_text(path.read_text().replace(str(folder), ".."))
    for path in Path().glob("*/activity.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"process": "host:1"}))
    for path in Path().glob("*/runs.db"):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("UPDATE command SET study = replace(study, ?, '..')", [str(folder)])
            database.commit()
            database.execute("VACUUM")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    with (
        zipfile.ZipFile(parser.parse_args().archive, "x", zipfile.ZIP_LZMA) as archive,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        write_files()
        leave_no_trace_of(folder)
        for path in sorted(Path().rglob("[!.]*")):
            if path.is_file() and path.name != "report.html":
                archive.write(path)
