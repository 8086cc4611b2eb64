"""Whole `learn()` steps of RAC and its peers, in alternating rounds, each model in a process of its own."""

import multiprocessing
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from contenders import WARM_UP, build_model


@dataclass
class Entry:
    algorithm: str
    options: dict = field(default_factory=dict)
    task: str | None = None

    def __str__(self):
        return " ".join([self.algorithm, *(f"{key}={value}" for key, value in self.options.items())]).replace(
            "regularizer=", ""
        ) + (f" on {self.task}" if self.task else "")


@dataclass
class Comparison:
    task: str
    width: int | None
    batch: int | None
    entries: list[Entry]
    cores: int = 2
    steps: int = 150
    warm_steps: int = 100


def make_entries(*regularizers, **options):
    return [Entry("RAC", {"regularizer": regularizer, **options}) for regularizer in regularizers or ["tsallis"]]


SAC, SBX, DQN = Entry("SB3 SAC"), Entry("SBX SAC"), Entry("SB3 DQN")
SDE = {"use_sde": True}
BFLOAT16 = make_entries(precision="bfloat16") if re.search(r"avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text()) else []
COMPARISONS = {
    "narrow": Comparison("cheetah", 64, 64, [*make_entries(), *make_entries(fast_update=False), SAC, SBX], steps=400),
    "wide": Comparison("cheetah", 256, 256, [*make_entries(), *BFLOAT16, SAC, SBX]),
    "defaults": Comparison("cheetah", None, None, [*make_entries(), SAC, SBX]),
    "gsde": Comparison("cheetah", 256, 256, [*make_entries(**SDE), Entry("SB3 SAC", SDE)]),
    "16-envs": Comparison("cheetah x16", 256, 256, [*make_entries(), SAC], steps=1600),
    "discrete": Comparison("lander", 64, 32, [*make_entries("tsallis", "exp", "cos"), DQN], steps=400),
    "discrete-wide": Comparison("lander", 256, 256, [*make_entries(), DQN]),
    "masks": Comparison("18 actions", 64, 32, [Entry("RAC", task="18 masked"), DQN], steps=400),
    "dict": Comparison("18 dict", 64, 32, [*make_entries(), DQN], steps=400),
    "multidiscrete": Comparison("132 actions", 64, 32, [Entry("RAC", task="12 x 11"), DQN], steps=400),
    "1000-actions": Comparison("1000 actions", 64, 32, [*make_entries("tsallis", "exp"), DQN]),
    "atari": Comparison("atari", None, 32, [*make_entries(), DQN]),
}
CUDA = {"device": "cuda"}
GPU_COMPARISONS = {
    "gpu-wide": Comparison(
        "cheetah", 256, 256, [Entry("RAC", CUDA), Entry("SB3 SAC", CUDA), Entry("SBX SAC", CUDA)], cores=8, steps=300
    ),
    "gpu-atari": Comparison(
        "atari x32",
        None,
        None,
        [*make_entries(**CUDA), *make_entries(precision="bfloat16", **CUDA), *make_entries(fast_update=False, **CUDA)],
        cores=16,
        steps=6400,
        warm_steps=640,
    ),
}


def get_peak_megabytes():
    """Linux only. `ru_maxrss` would include the peak of the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_worker(entry, comparison, pipe):
    import torch

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: comparison.cores])
    torch.set_num_threads(comparison.cores)
    model = build_model(entry.algorithm, entry.task or comparison.task, comparison.width, comparison.batch, entry.options)
    start = time.perf_counter()
    model.learn(WARM_UP + 16)
    first_update = time.perf_counter() - start
    model.learn(comparison.warm_steps, reset_num_timesteps=False)
    pipe.send(first_update)
    while pipe.recv():
        start = time.perf_counter()
        model.learn(comparison.steps, reset_num_timesteps=False)
        pipe.send((time.perf_counter() - start) / comparison.steps * 1000)
    pipe.send(get_peak_megabytes())


def run(name, rounds):
    comparison, context = (COMPARISONS | GPU_COMPARISONS)[name], multiprocessing.get_context("spawn")
    pipes, first_updates = [], []
    for entry in comparison.entries:
        parent_end, child_end = context.Pipe()
        context.Process(target=run_worker, args=(entry, comparison, child_end), daemon=True).start()
        child_end.close()
        pipes.append(parent_end)
        if name in COMPARISONS:  # a GPU's host has the cores to compile for all entries at once
            first_updates.append(parent_end.recv())
    first_updates = first_updates or [pipe.recv() for pipe in pipes]

    def request(pipe, is_continuing):
        pipe.send(is_continuing)
        return pipe.recv()

    times = np.array([[request(pipe, True) for pipe in pipes] for _ in range(rounds)])
    peers = [index for index, entry in enumerate(comparison.entries) if entry.algorithm != "RAC"]
    size = f"width {comparison.width or 'default'}, batch {comparison.batch or 'default'}"
    print(f"\n### {name}: {comparison.task}, {size}, {comparison.cores} core(s)\n")
    columns = ["", "ms a step", *(f"× {comparison.entries[peer].algorithm}" for peer in peers), "first update, s", "peak MB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for index, entry in enumerate(comparison.entries):
        ratios = [format_ratios(times[:, peer] / times[:, index]) if index not in peers else "" for peer in peers]
        cells = [entry, f"{np.median(times[:, index]):.3g}", *ratios, f"{first_updates[index]:.2f}"]
        print(f"| {' | '.join(map(str, cells))} | {request(pipes[index], False):.0f} |", flush=True)


def format_ratios(ratios):
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
