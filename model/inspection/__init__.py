"""Looking inside a finished run's model."""
