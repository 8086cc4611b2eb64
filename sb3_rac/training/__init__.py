"""The update, and the executors that run it."""
