"""What the examples share: meters with the run's log, accuracy with the scorecard, and locking.

It owns no loop, flag, model or data set, and it runs on Python 3.8 with torch 2.0.1.
"""
