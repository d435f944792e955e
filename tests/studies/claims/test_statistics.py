import numpy as np
import pytest

from dropout_decay.studies.claims.statistics import paired_gain, planned_looks


def test_intervals_cover_the_truth_and_seldom_name_a_false_winner():
    rng = np.random.default_rng(0)
    levels = rng.normal(4, 0.05, (4000, 1, 5))
    results = [paired_gain(*pair) for pair in (levels + rng.normal(0, 0.002, (4000, 2, 5))).tolist()]
    assert np.mean([of.low < 0 < of.high for of in results]) == pytest.approx(0.95, abs=0.012)
    assert np.mean([of.verdict == "better" for of in results]) < 0.035


@pytest.mark.parametrize(
    ("gains", "verdict", "needed"),
    [
        ([0.1, 0.11, 0.09], "better", None),
        ([-0.1, -0.11, -0.09], "worse", None),
        ([0.0, 0.0], "no effect", None),
        ([0.0, 0.002, 0.004], "no effect", None),
        ([0.14], "too few seeds", 3),
        # Its deviation is 0.02, and 2.45 * 0.02 / sqrt(7) is the first margin below 0.02.
        ([0.0, 0.02, 0.04], "too few seeds", 7),
        ([np.inf, 1.0], "a run diverged", None),
    ],
)
def test_verdicts_and_the_seeds_that_would_settle_them(gains, verdict, needed):
    found = paired_gain(gains, [0.0] * len(gains))
    assert (found.verdict, found.seeds_needed) == (verdict, needed)


@pytest.mark.parametrize(("budget", "looks"), [(2, [2]), (4, [4]), (5, [4, 5]), (16, [4, 8, 16]), (20, [4, 8, 16, 20])])
def test_looks_double_up_to_the_budget(budget, looks):
    assert planned_looks(budget) == looks
