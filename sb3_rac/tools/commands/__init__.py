"""The commands of `python -m sb3_rac`. Each module has `add_arguments` and `run_command`."""
