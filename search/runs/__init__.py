"""The memoised function from a cell, a schedule and a seed to losses. It knows nothing of Optuna."""
