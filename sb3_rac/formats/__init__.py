"""File formats: atomic writes, unpickling, and migrations from earlier format versions."""
