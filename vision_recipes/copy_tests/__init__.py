"""The tests that `vision-recipes copy` puts in a copy. They run there, not here."""
