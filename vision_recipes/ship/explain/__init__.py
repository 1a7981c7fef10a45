"""`vision-recipes explain`."""
