"""Write a shipped recipe: its formula, the runs that `fit NAME` reads, and the holdouts that it is released with.

    python tests/benchmarks/ship.py tuned --searches FOLDER...
    python tests/benchmarks/ship.py tuned --holdouts LINES.jsonl...

The lines are what formulas.py prints. A released name's values must never change.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from dropout_decay import fit, load_formula, load_results
from dropout_decay.schedules.formula.frozen import SHIPPED_FOLDER

_KEPT = ["cell", "corpus", "model", "role", "run", "seed", "stage", "params", "unique_tokens", "sampled_tokens"]
_KEPT += ["tokens_per_step", "dropout", "lr", "warmup", "cooldown", "weight_decay", "val_loss", "difficulty"]
_KEPT += ["corpus_fingerprint", "corpus_identity", "protocol_fingerprint", "format_version"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--searches", nargs="+", type=Path)
    parser.add_argument("--cells", default="", help="keep only the cells whose names match this regular expression")
    parser.add_argument("--holdouts", nargs="+", type=Path)
    arguments = parser.parse_args()
    path = SHIPPED_FOLDER / f"{arguments.name}.json"
    if arguments.searches:
        tables = [load_results(folder).runs[_KEPT] for folder in arguments.searches]
        # A cell that was searched in two folders has two runs of each number.
        table = pd.concat(of.assign(run=of.run + 1000 * number) for number, of in enumerate(tables))
        table = table[table.cell.str.contains(arguments.cells)]
        table.to_parquet(path.with_suffix(".parquet"), index=False, compression="zstd")
        with tempfile.TemporaryDirectory() as folder:
            load_formula(fit(arguments.searches, Path(folder, "all.json")).formula).save(path)  # for its corpora
            subprocess.run([sys.executable, "-m", "dropout_decay", "fit", arguments.name, "--out", path], check=True)
        for earlier in SHIPPED_FOLDER.glob(f"{arguments.name}.*.json"):
            earlier.unlink()
    if arguments.holdouts:
        rows = [json.loads(line) for file in arguments.holdouts for line in file.read_text().splitlines()]
        comparisons = [
            {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in of.items()
            }
            for row in rows
            for of in row["comparisons"]
            if of["candidate"] == arguments.name
        ]
        load_formula(path).replace(holdouts=comparisons).save(path)


if __name__ == "__main__":
    main()
