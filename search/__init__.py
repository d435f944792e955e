"""Optuna studies, the record of finished runs, and the fit of a formula to them."""
