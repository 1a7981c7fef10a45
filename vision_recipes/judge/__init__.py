"""Judging runs from their folders: `report`, `compare` and `plot`."""
