"""Write a saved model's policy as an ONNX graph."""

import argparse
import sys
from pathlib import Path

from sb3_rac.export import export_onnx
from sb3_rac.tools.commands.arguments import add_model_arguments
from sb3_rac.tools.saved_run import SavedRun, require_statistics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, help="the .onnx file to write")


def run_command(args: argparse.Namespace) -> None:
    output = args.output if args.output.suffix else Path(f"{args.output}.onnx")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"The output must end in .onnx, so that no model is overwritten, but is {output}.")
    saved = SavedRun.open(args.model, args.vec_normalize)
    require_statistics(saved.model.trained_on, saved.normalizer)
    print(f"Tracing the policy of {args.model} ...", file=sys.stderr)
    export_onnx(saved.model, output, saved.normalizer)
    print(f"Wrote {output}")
