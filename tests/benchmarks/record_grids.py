"""Train every path through a few rates in six small cells, as tables for search.py to replay.

    python tests/benchmarks/record_grids.py CORPORA [NAME...]

CORPORA is a folder of NAME.parquet files. Samplers may be tuned on the grids in `recorded/tuning`, and on no others.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from dropout_decay import load_results, load_study, run

RECORDED = Path(__file__).with_name("recorded")
# The corpus, then its use, model, first cap, steps per stage, number of stages and rates.
GRIDS = {
    "books": ("tuning", "2x2x48", 1500, 70, 4, (0, 0.15, 0.3, 0.5)),
    "sotu": ("tuning", "1x2x64", 2000, 80, 3, (0, 0.08, 0.16, 0.25, 0.35, 0.45, 0.6)),
    "python-docs": ("tuning", "1x2x40", 500, 36, 6, (0, 0.2, 0.45)),
    "wikipedia": ("reported", "2x4x64", 1500, 55, 4, (0, 0.12, 0.3, 0.55)),
    "tinystories_small": ("reported", "1x2x48", 1000, 55, 4, (0, 0.1, 0.22, 0.38, 0.55)),
    "python-code": ("reported", "2x2x40", 2500, 80, 3, (0, 0.06, 0.14, 0.22, 0.32, 0.45, 0.6)),
}
_KEPT = ["cell", "run", "seed", "stage", "params", "unique_tokens", "sampled_tokens", "dropout", "val_loss"]


def record(name, corpora):
    use, model, cap, steps, n_stages, rates = GRIDS[name]
    sizes = {"model": model, "stage_steps": steps, "stream_token_caps": [cap << stage for stage in range(n_stages)]}
    brief = {"eval_batches": 16, "early_eval_batches": 1, "train_eval_batches": 0, "trace_eval_batches": 0}
    study = load_study("quick")
    study = study.replace(cells=(), protocol=study.protocol.replace(**sizes, **brief, vocab_size=512, lr=3e-3))
    paths = {f"path_{number}": of for number, of in enumerate(itertools.product(rates, repeat=n_stages))}
    corpus = name if name.startswith("python-") else corpora / f"{name}.parquet"
    with tempfile.TemporaryDirectory() as folder:
        run(study, corpus=corpus, schedules=paths, dropout_rates=[], formulas=[], seeds=[1], output_dir=folder)
        (RECORDED / use).mkdir(parents=True, exist_ok=True)
        load_results(folder).runs[_KEPT].to_parquet(RECORDED / use / f"{name}.parquet", index=False, compression="zstd")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("names", nargs="*", choices=GRIDS)
    arguments = parser.parse_args()
    for name in arguments.names or GRIDS:
        record(name, arguments.corpora)
