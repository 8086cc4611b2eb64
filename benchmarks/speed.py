"""RAC against its peers, side by side. Run it on a quiet machine: python benchmarks/speed.py [NAME ...]"""

import argparse

import interfaces
import learn
import solver

OTHERS = {
    "floor": interfaces.time_floor,
    "argmax": interfaces.time_argmax,
    "predict": interfaces.time_predict,
    "replay": interfaces.time_replay,
    "collection": interfaces.time_collection,
    "dimensions": interfaces.time_dimensions,
    "import": interfaces.time_import,
    "saving": interfaces.time_saving,
    "zoo": interfaces.time_zoo,
    "side-by-side": interfaces.time_side_by_side,
    "totals": interfaces.time_totals,
    "solver": solver.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join([*learn.COMPARISONS, *OTHERS])}")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in set(args.names) - {*learn.COMPARISONS, *learn.GPU_COMPARISONS, *OTHERS}:
        parser.error(f"unknown benchmark {name!r}")
    for name in args.names or [*learn.COMPARISONS, *OTHERS]:
        if name in OTHERS:
            print(f"\n### {name}\n")
            OTHERS[name](args.rounds)
        else:
            learn.run(name, args.rounds)
