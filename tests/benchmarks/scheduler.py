"""The CPU time of `DropoutScheduler.step`, on a small and a large module tree.

python tests/benchmarks/scheduler.py
"""

import gc
import time

from torch import nn

from dropout_decay import DropoutScheduler
from dropout_decay.schedules.schedule import Schedule

N_STEPS = 5000


def main():
    DropoutScheduler(nn.Dropout(), [0.1], 1)  # pays for the imports
    for n_layers in (2, 1000):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), n_layers)
        for ramp in (0, 1):
            gc.collect()
            start = time.process_time()
            scheduler = DropoutScheduler(model, Schedule("test", (0.3, 0.2, 0.1), ramp), N_STEPS // 3)
            built = time.process_time()
            for _ in range(N_STEPS):
                scheduler.step()
            each = (time.process_time() - built) / N_STEPS
            print(
                f"{len(list(model.modules()))} modules, {len(scheduler.controlled)} rates, ramp {ramp}: "
                f"{1e3 * (built - start):.1f} ms to build, {1e6 * each:.1f} µs a step"
            )


if __name__ == "__main__":
    main()
