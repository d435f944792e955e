"""Kill a calibration at seeded random moments, and compare it bit for bit with an undisturbed one.

python tests/benchmarks/kills.py [--kills 20] [--seed 0] [-- STUDY and flags, by default quick]
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from dropout_decay import status
from tests.search.cluster.support import Command, outcome, runs_finished, trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("job", nargs="*", default=["quick"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), random.Random(args.seed)

        def start(name):
            places = ["--device", "cpu", "--output-dir", name, "--cache-dir", f"{name}-cache"]
            return Command(folder / f"{name}.log", "calibrate", *args.job, *places)

        began = time.monotonic()
        start("calm").finish(seconds=None)
        seconds, n_runs, landed = time.monotonic() - began, runs_finished(status(folder / "calm")), []
        # Each kill waits for its share of the runs and then for a random time, so that they spread over the whole job.
        for least in sorted(rng.randrange(n_runs * 5 // 6) for _ in range(args.kills)):
            job, kill = start("killed"), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            job.when(
                folder / "killed",
                lambda found, least=least: (
                    (found.state == "running" and runs_finished(found) >= least) or time.sleep(0.1)
                ),
                seconds=3600,
            )
            time.sleep(rng.uniform(0, seconds / args.kills / 2))
            job.send_signal(kill)
            assert job.wait() != 0, "the job ended before its last kill"
            landed.append([kill.name, runs_finished(status(folder / "killed"))])
        start("killed").finish(seconds=None)
        found = [[outcome(folder / name), trials(f"sqlite:///{folder / name}/study.db")] for name in ("calm", "killed")]
        print(
            json.dumps({"kills": landed, "runs": n_runs, "seconds": round(seconds), "same_bits": found[0] == found[1]})
        )


if __name__ == "__main__":
    main()
