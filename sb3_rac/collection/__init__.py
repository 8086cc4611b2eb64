"""Acting in the env, validating its outputs and storing them."""
