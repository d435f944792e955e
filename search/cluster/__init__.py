"""Sharing a job's runs among worker processes."""
