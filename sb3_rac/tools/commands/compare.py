"""Train every combination of envs, regularizers, λ, peers and seeds through the zoo. Rerun it to resume."""

import argparse
import contextlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import torch
import yaml
from tqdm import tqdm

from sb3_rac import zoo
from sb3_rac.parsing import parse_automatic, suggest_choice
from sb3_rac.regularizers import make_regularizer
from sb3_rac.tools.code_digest import compute_code_digest
from sb3_rac.tools.commands.arguments import build_unique_dict, make_integer_parser, parse_key_value, resolve_env_id
from sb3_rac.tools.comparison.jobs import CURVE_FILE, Job, run_job, write_text
from sb3_rac.tools.comparison.masked_peers import MASKABLE_PPO, is_masked, make_yaml_entry

_KEYS_PASSED_TO_EVAL = {"policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "monitor_kwargs", "normalize"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", "--envs", nargs="+", required=True, help="Gymnasium ids")
    parser.add_argument(
        "--regularizer",
        "--regularizers",
        nargs="*",
        default=["tsallis"],
        metavar="SPEC",
        help="default: tsallis; none for peers alone",
    )
    parser.add_argument(
        "--ent-coef", "--ent-coefs", nargs="+", default=[None], metavar="λ", help="numbers or auto; default: the YAML's"
    )
    parser.add_argument(
        "--peer",
        "--peers",
        nargs="+",
        default=[],
        metavar="ALGO",
        help="zoo algorithms, with the zoo's settings; or maskable_ppo",
    )
    parser.add_argument("--seeds", type=make_integer_parser(1), default=3, help="the number of seeds; default: 3")
    parser.add_argument("--first-seed", type=make_integer_parser(0), default=0, help="default: 0")
    parser.add_argument("--steps", "-n", type=make_integer_parser(1), help="of each run; default: the YAML's")
    parser.add_argument(
        "--eval-freq", type=make_integer_parser(1), help="steps between evaluations; default: a twentieth of the run"
    )
    parser.add_argument("--eval-episodes", type=make_integer_parser(1), default=10, help="default: 10")
    parser.add_argument("--conf", type=Path, default=zoo.HYPERPARAMS, help="RAC's YAML file; default: the packaged rac.yml")
    parser.add_argument(
        "--params", nargs="+", type=parse_key_value, default=[], metavar="KEY:VALUE", help="replace RAC's YAML values"
    )
    parser.add_argument(
        "--n-jobs", "--jobs", type=make_integer_parser(1), default=-1, help="runs at a time; default: one per core"
    )
    parser.add_argument("--device", type=_parse_device, default="auto", help="cpu, cuda, cuda:1, ...; default: auto")
    parser.add_argument("--dask", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="default: runs")


def run_command(args: argparse.Namespace) -> None:
    from sb3_rac.tools.comparison import report  # importing pandas and scipy.stats would slow the other commands

    jobs, root = _make_jobs(args), args.out.resolve()
    report.read_results(root)  # refuses an unrelated results.csv before training starts

    def get_curve_path(job: Job) -> Path:
        return job.get_directory(root) / CURVE_FILE

    pending_jobs = [job for job in jobs if not get_curve_path(job).exists()]
    failure_count = 0
    with _use_backend(args.dask), tqdm(total=len(jobs), initial=len(jobs) - len(pending_jobs), unit="run") as progress:
        parallel = joblib.Parallel(args.n_jobs, return_as="generator_unordered", batch_size=1)
        for job, result in parallel(joblib.delayed(run_job)(job, root) for job in pending_jobs):
            if isinstance(result, str):
                failure_count += 1
                progress.write(f"{job.env}, {job.label}, seed {job.seed} failed with {result}", file=sys.stderr)
            else:
                write_text(get_curve_path(job), json.dumps(result))  # a remote worker wrote to its own disk
            progress.update()

    curves = [(job, json.loads(get_curve_path(job).read_text())) for job in jobs if get_curve_path(job).exists()]
    if curves:
        print(f"{report.update_report(root, curves)}\n\nWrote results.csv, summary.md and the curves to {args.out}")
    if failure_count:
        raise ValueError(f"{failure_count} of {len(jobs)} runs failed. Rerun the command to retry them.")


def _make_jobs(args: argparse.Namespace) -> list[Job]:
    from rl_zoo3.utils import ALGOS

    envs = dict.fromkeys(map(resolve_env_id, args.env))
    regularizers = dict.fromkeys(str(make_regularizer(spec)) for spec in args.regularizer)
    ent_coefs = dict.fromkeys(None if value is None else _normalize_ent_coef(value) for value in args.ent_coef)
    peers = dict.fromkeys(re.sub(r"^maskable.?ppo$", MASKABLE_PPO, name.strip().lower()) for name in args.peer)
    known = sorted(ALGOS.keys() - {"rac"} | {MASKABLE_PPO})
    for name in peers.keys() - known:
        raise ValueError(f"Unknown peer {name!r}. {suggest_choice(name, known)}")
    for env in envs if peers else ():
        has_masks = is_masked(env)
        for name in peers:
            if has_masks and name != MASKABLE_PPO:
                raise ValueError(f"{env} has action masks, which {name} would ignore. Use --peer {MASKABLE_PPO}.")
            if not has_masks and name == MASKABLE_PPO:
                raise ValueError(f"{env} has no action masks for {MASKABLE_PPO}. Use --peer ppo.")
    if not regularizers and not peers:
        raise ValueError("There is nothing to compare: give a --regularizer or a --peer.")
    if not regularizers and args.given_options & {"params", "ent_coef", "conf"}:
        raise ValueError("--params, --ent-coef and --conf apply only to RAC, but --regularizer is empty.")
    params = build_unique_dict(args.params)
    if args.steps and "n_timesteps" in params:
        raise ValueError("Give either --steps or n_timesteps in --params, not both.")
    for name in params.keys() & {"regularizer", "ent_coef"}:
        raise ValueError(f"Give {name} with its own option, not in --params.")
    for name in params.keys() & _KEYS_PASSED_TO_EVAL:
        if isinstance(params[name], str):
            raise ValueError(
                f"--params never evaluates text: write {name} as a literal, like {{net_arch: [64]}}, or use --conf."
            )

    jobs, code_digest = [], compute_code_digest(*args.gym_packages)
    for seed, env in itertools.product(range(args.first_seed, args.first_seed + args.seeds), envs):
        common: dict[str, Any] = dict(
            seed=seed,
            steps=args.steps,
            eval_freq=args.eval_freq,
            eval_episodes=args.eval_episodes,
            gym_packages=args.gym_packages,
            code_digest=code_digest,
            device=args.device,
        )
        for regularizer, ent_coef in itertools.product(regularizers, ent_coefs):
            jobs.append(
                Job(env, "rac", regularizer, ent_coef, params=params, yaml_text=_read_yaml_entry(args.conf, env), **common)
            )
        jobs += [
            Job(env, peer, None, None, params={}, yaml_text=_make_peer_yaml(peer, env, args.conf), **common) for peer in peers
        ]
    return jobs


def _make_peer_yaml(peer: str, env: str, conf: Path) -> str | None:
    """None selects the zoo's own file. MaskablePPO has none, and takes as many steps as RAC."""
    if peer != MASKABLE_PPO:
        return None
    return yaml.safe_dump({env: make_yaml_entry(env, yaml.safe_load(_read_yaml_entry(conf, env))[env]["n_timesteps"])})


def _parse_device(text: str) -> str:
    name = text.strip().lower()
    try:
        return name if name == "auto" else str(torch.device(name))
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or another torch device, but got {text!r}") from None


def _normalize_ent_coef(text: str) -> str:
    is_automatic, number = parse_automatic("--ent-coef", text)
    return "_".join(["auto"] * is_automatic + ([] if number is None else [f"{number:.12g}"]))


def _read_yaml_entry(conf: Path, env: str) -> str:
    """Return only the entry that the zoo selects for `env`, so that editing another entry does not invalidate its runs."""
    from rl_zoo3.exp_manager import ExperimentManager

    try:
        entries = yaml.safe_load(conf.read_text())
    except yaml.YAMLError as error:
        raise ValueError(f"{conf} is not valid YAML: {error}") from error
    name = "atari" if ExperimentManager.is_atari(env) else "default"
    if not isinstance(entries, dict) or not entries.keys() & {env, name}:
        raise ValueError(f"{conf} has no entry {env!r} or {name!r}.")
    return yaml.safe_dump({env: entries.get(env, entries.get(name))})


@contextlib.contextmanager
def _use_backend(dask_address: str | None) -> Iterator[None]:
    if dask_address is None:
        with joblib.parallel_config("threading"):  # each job is a process already
            yield
        return
    from dask.distributed import Client

    with Client(dask_address), joblib.parallel_config("dask"):
        yield
