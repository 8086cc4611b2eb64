"""python -m sb3_rac solve | compare | inspect | export"""

import argparse
import importlib
import sys

import gymnasium as gym

from sb3_rac.tools.commands import compare, export, inspect, solve
from sb3_rac.tools.commands.arguments import ArgumentParser


def make_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(prog="python -m sb3_rac", description="Tools for Regularized Actor-Critic.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (solve, compare, inspect, export):
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules that register your envs")
        command.set_defaults(run=module.run_command)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        for package in args.gym_packages:
            importlib.import_module(package)
        args.run(args)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
