"""`vision-recipes revise`: write the next version of a data set. See command.py."""
