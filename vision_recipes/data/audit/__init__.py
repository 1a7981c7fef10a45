"""`vision-recipes audit`: find wrong labels, duplicates and odd images, with no training run."""
