"""From a results table to a formula, with neither torch nor Optuna."""
