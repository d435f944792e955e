"""Whole jobs: run, calibrate and holdout, with their settings and statistics."""
