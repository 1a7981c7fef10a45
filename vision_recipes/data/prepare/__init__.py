"""`vision-recipes prepare`: turn labelled images into DEST/<split>/<class>/. See command.py."""
