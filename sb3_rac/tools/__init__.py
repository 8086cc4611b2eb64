"""The command-line tools, and the code that only they need."""
