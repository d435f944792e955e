"""Time the product beside the modes of the baseline trainer, on this machine's best device.

    python tests/benchmarks/engine.py BASELINE.py                     per step, on every case
    python tests/benchmarks/engine.py BASELINE.py --cases reference   per step, on some
    python tests/benchmarks/engine.py BASELINE.py --command CORPUS    a whole command, with cold caches

Each contender has a process of its own, is warmed up, and is timed while the others sleep.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time

from dropout_decay import Protocol, load_study
from dropout_decay.model.devices.engine import choose_engine
from dropout_decay.model.devices.timing import measure_cost, seconds_per_call
from dropout_decay.search.runs.cell import GptCell
from dropout_decay.studies.config.overrides import resolve

REFERENCE, QUICK = Protocol(), load_study("quick").protocol
SMALL_BLOCKS = {"block96": QUICK.replace(block_size=96), "block512": QUICK.replace(block_size=512, batch_size=2)}
# For each kind of device and case: the protocol, and the numbers of runs to train at once.
CASES = {
    "cuda": {
        "reference": (REFERENCE, (1, 5, 33)),
        "18x8x256": (REFERENCE.replace(model="18x8x256"), (1, 24)),
        "8x8x384": (REFERENCE.replace(model="8x8x384"), (1, 24)),
        "block96": (REFERENCE.replace(block_size=96), (1, 24)),
        "block512": (REFERENCE.replace(block_size=512, batch_size=4), (1, 24)),
        "vocab5003": (REFERENCE.replace(vocab_size=5003), (1, 24)),
    },
    "cpu": {
        "quick": (QUICK, (1, 5, 8, 16)),
        **{f"quick-{name}": (protocol, (8,)) for name, protocol in SMALL_BLOCKS.items()},
        "quick-vocab1003": (QUICK.replace(vocab_size=1003), (8,)),
        "reference": (REFERENCE, (1,)),
        "18x8x256": (REFERENCE.replace(model="18x8x256"), (1,)),
        "8x8x384": (REFERENCE.replace(model="8x8x384"), (1,)),
    },
}
CASES["mps"] = CASES["cpu"]
MODES = {"cuda": ["eager", "graphed", "captured"], "cpu": ["eager", "compiled"], "mps": ["eager"]}
DOZEN_RATES = [0.0, 0.1, 0.2, 0.3]
REPEATS = 3


def baseline_trainer(path, protocol, device, mode="eager", seed=1):
    baseline = runpy.run_path(path)
    flags = {
        "mode": mode,
        "device": device,
        "seed": seed,
        "model": protocol.model,
        "lr": protocol.lr,
        "vocab": protocol.vocab_size,
        "block": protocol.block_size,
        "batch": protocol.batch_size,
        "eval-batches": protocol.eval_batches,
    }
    return baseline["Trainer"](baseline["parse"]([f"--{flag}={value}" for flag, value in flags.items()]))


def baseline_run(trainer, protocol, splits, rates):
    """Each stage's validation loss."""
    losses = []
    for cap, rate in zip(protocol.stream_token_caps, rates, strict=True):
        for _ in range(protocol.stage_steps):
            trainer.step(splits.train[:cap], rate)
        losses.append(trainer.evaluate(splits.val[: protocol.val_tokens // 2]))
    return losses


def wait_for_turn():
    print("ready", flush=True)
    sys.stdin.readline()


def contend(args, engine):
    case, contender = args.contend
    protocol, run_counts = CASES[engine.kind][case]
    if contender == "product":
        wait_for_turn()
        seconds = {
            f"{n} at once": [measure_cost(protocol, n, engine, REPEATS * args.seconds).step_seconds] for n in run_counts
        }
    else:
        trainer = baseline_trainer(args.baseline, protocol, engine.kind, contender)
        trainer.seconds_per_step(5)
        wait_for_turn()
        steps = max(1, round(args.seconds / seconds_per_call(trainer.seconds_per_step, args.seconds / 4)))
        seconds = {contender: [trainer.seconds_per_step(steps) for _ in range(REPEATS)]}
    print(json.dumps({name: 1e3 * statistics.median(repeats) for name, repeats in seconds.items()}))


def time_steps(args, engine):
    cases = args.cases or list(CASES[engine.kind])
    modes = MODES[engine.kind] if args.modes is None else args.modes
    # With cores to spare, every contender compiles at once.
    has_spare_cores = engine.kind == "cuda" and os.cpu_count() > 8
    for group in [cases] if has_spare_cores else [[case] for case in cases]:
        workers = {}
        for case in group:
            for contender in [*modes, "product"]:
                command = [sys.executable, __file__, *sys.argv[1:], "--contend", case, contender]
                workers[case, contender] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
                if not has_spare_cores:
                    workers[case, contender].stdout.buffer.peek()
        for worker in workers.values():
            worker.stdout.readline()
        for case in group:
            milliseconds = {}
            for contender in [*modes, "product"]:
                milliseconds |= json.loads(workers[case, contender].communicate("go\n")[0] or "{}")
            speedups = {
                name: {mode: round(milliseconds[mode] / ours, 2) for mode in modes if mode in milliseconds}
                for name, ours in milliseconds.items()
                if name not in modes
            }
            rounded = {name: round(value, 3) for name, value in milliseconds.items()}
            print(json.dumps({"case": case, "ms_per_run_step": rounded, "speedup": speedups}), flush=True)


def train_baseline_dozen(args, engine):
    study = resolve("run", "quick", corpus=args.command).study
    splits = GptCell.prepare(study.open_corpus(), QUICK, args.baseline_dozen).corpus.splits
    for seed in study.run.seeds:
        for rate in DOZEN_RATES:
            trainer = baseline_trainer(args.baseline, QUICK, engine.kind, seed=seed)
            baseline_run(trainer, QUICK, splits, [rate] * QUICK.n_stages)


def time_command(args, engine):
    """On CUDA, the 33 runs of the WikiText experiment. Elsewhere a dozen quick runs, then the baseline's."""

    def seconds(command, **environment):
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, command)], check=True, env=os.environ | environment)
        return round(time.perf_counter() - start, 1)

    study = ["wikitext103"] if engine.kind == "cuda" else ["quick", "--dropout-rates", *DOZEN_RATES]
    with tempfile.TemporaryDirectory() as scratch:
        places = ["--cache-dir", f"{scratch}/tokens", "--output-dir", args.output_dir or f"{scratch}/out"]
        command = ["-m", "dropout_decay", "run", *study, "--corpus", args.command, "--device", engine.device, *places]
        result = {"product_seconds": seconds(command, TRITON_CACHE_DIR=f"{scratch}/triton")}
        if engine.kind != "cuda":
            # The baseline finds its tokens built, and starts only once.
            result["eager_seconds"] = seconds([__file__, *sys.argv[1:], "--baseline-dozen", f"{scratch}/tokens"])
            result["speedup"] = round(result["eager_seconds"] / result["product_seconds"], 2)
    print(json.dumps(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--modes", nargs="*")
    parser.add_argument("--seconds", type=float, default=1.0, help="a third of the time for which each is timed")
    parser.add_argument("--command", metavar="CORPUS")
    parser.add_argument("--output-dir", help="keep the command's results here")
    parser.add_argument("--contend", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--baseline-dozen", help=argparse.SUPPRESS)
    args = parser.parse_args()
    task = train_baseline_dozen if args.baseline_dozen else time_command if args.command else time_steps
    (contend if args.contend else task)(args, choose_engine(args.device))


if __name__ == "__main__":
    main()
