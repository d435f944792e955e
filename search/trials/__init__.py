"""The search loop, and the only writer of Optuna's storage."""
