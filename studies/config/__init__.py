"""What was asked for: the study, its flags, and where it runs."""
