"""Find dropout schedules for language models trained on a growing corpus."""
