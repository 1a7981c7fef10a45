"""The `vision-recipes` command. No example depends on it."""
