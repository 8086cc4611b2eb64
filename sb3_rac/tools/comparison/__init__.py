"""Training many combinations through the zoo (`jobs`, `worker`), and summarizing them (`report`)."""
