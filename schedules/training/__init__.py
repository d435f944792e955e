"""Following a schedule in a training loop of the user's own."""
