"""Replay storage, and the batches that the update reads."""
