"""The commands that get data ready: `prepare`, `audit`, `revise` and `sample-data`."""
