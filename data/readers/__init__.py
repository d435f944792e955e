"""From the files and iterables that users have to documents."""
