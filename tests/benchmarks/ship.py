"""Write a shipped recipe: its formula, the runs that `fit NAME` reads, and the holdouts that it is released with.

    python tests/benchmarks/ship.py tuned --searches FOLDER...
    python tests/benchmarks/ship.py tuned --holdouts LINES.jsonl...

A folder may be an earlier recipe's holdout, whose controls' searches then count as trials. Its claims do not.
The lines are what formulas.py prints. A released name's values must never change.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import pandas as pd

from dropout_decay import load_formula, load_results
from dropout_decay.schedules.formula.frozen import SHIPPED_FOLDER
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CorpusRow

_KEPT = ["cell", "corpus", "model", "role", "run", "seed", "stage", "params", "unique_tokens", "sampled_tokens"]
_KEPT += ["tokens_per_step", "dropout", "lr", "warmup", "cooldown", "weight_decay", "val_loss", "difficulty"]
_KEPT += ["corpus_fingerprint", "corpus_identity", "protocol_fingerprint", "format_version"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--searches", nargs="+", type=Path)
    parser.add_argument("--holdouts", nargs="+", type=Path)
    arguments = parser.parse_args()
    path = SHIPPED_FOLDER / f"{arguments.name}.json"
    if arguments.searches:
        tables = [load_results(folder).runs[_KEPT] for folder in arguments.searches]
        # A cell that was searched in two folders has two runs of each number.
        table = pd.concat(of.assign(run=of.run + 1000 * number) for number, of in enumerate(tables))
        table = table[(table.warmup > 0) & ~table.seed.between(1001, 2000)]
        table.assign(role="search").to_parquet(path.with_suffix(".parquet"), index=False, compression="zstd")
        corpora = {row.record.name: row.record for of in arguments.searches[::-1] for row in Ledger(of).all(CorpusRow)}
        load_formula(path).replace(corpora=tuple(corpora.values())).save(path)  # where the fit finds them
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
