"""Everything that users call besides `learn()`."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
from contenders import WARM_UP, NoiseEnv, build_model, make_user_regularizer
from learn import format_ratios


def time_call(function, at_least=0.05):
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < at_least:
        function()
        calls += 1
    return (time.perf_counter() - start) / calls


def compare_calls(ours, theirs, rounds, warm_up=True, unit=1):
    """A table cell: our time, theirs, and their ratio over alternating rounds on one thread."""
    from sb3_rac.training.threads import limit_threads

    with limit_threads(1):
        times = np.array([[time_call(each) for each in (ours, theirs)] for _ in range(rounds + warm_up)])[warm_up:]
    ours_ms, theirs_ms = np.median(times, axis=0) * 1000 / unit
    return f"{ours_ms:.3g} ms against {theirs_ms:.3g}: {format_ratios(times[:, 1] / times[:, 0])}"


def time_argmax(rounds):
    import entmax
    import torch

    from sb3_rac.regularizers import make_regularizer

    shapes = [(1, 18), (256, 18), (256, 1000)]
    specs = ["tsallis", "shannon", "tsallis(1.5)", "tsallis(3)", "cos", "exp", "0.3*cos + exp(q=2)", "cos + 0.01*shannon"]
    print(f"| | {' | '.join(f'{rows} × {n}' for rows, n in shapes)} |\n{'|---' * 4}|")
    for spec in [*specs, make_user_regularizer()]:
        peer, regularizer = entmax.sparsemax if spec == "tsallis" else entmax.entmax_bisect, make_regularizer(spec)
        inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(1)) for shape in shapes]
        cells = [compare_calls(partial(regularizer.argmax, z), partial(peer, z), rounds) for z in inputs]
        print(f"| `{spec}` | {' | '.join(cells)} |", flush=True)


def time_floor(rounds):
    """What no implementation of the equal-work update at width 256 can avoid."""
    import torch

    from sb3_rac.training.threads import limit_threads

    product = partial(torch.bmm, torch.randn(2, 256, 256), torch.randn(2, 256, 256), out=torch.empty(2, 256, 256))
    for threads in (1, 2):
        with limit_threads(threads):
            seconds = [time_call(product, at_least=1) for _ in range(rounds + 1)][1:]
        print(f"16 products of 256³ on {threads} thread(s): {np.median(seconds) * 8000:.2f} ms")


def time_predict(rounds):
    print("| | greedy | sampled |\n|---|---|---|")
    cases = [("cheetah", 256, "tsallis", "SB3 SAC"), ("lander", 64, "tsallis", "SB3 DQN"), ("lander", 64, "exp", "SB3 DQN")]
    for task, width, regularizer, peer in cases:
        models = build_model("RAC", task, width, 32, {"regularizer": regularizer}), build_model(peer, task, width, 32, {})
        obs = models[0].env.reset()[0]
        cells = [
            compare_calls(*(partial(m.predict, obs, deterministic=greedy) for m in models), rounds) for greedy in (True, False)
        ]
        print(f"| {task}, {regularizer}, against {peer} | {' | '.join(cells)} |")


def time_replay(rounds):
    print("| | sample | bytes a transition |\n|---|---|---|")
    cases = [
        ("cheetah", 256, 1, "SB3 SAC"),
        ("cheetah", 256, 3, "SB3 SAC"),
        ("18 dict", 256, 1, "SB3 DQN"),
        ("atari", 32, 1, "SB3 DQN"),
    ]
    for task, batch, n_steps, peer in cases:
        options = {"learning_starts": 10**9, "n_steps": n_steps}
        ours, theirs = (build_model(name, task, None, batch, options).learn(3000).replay_buffer for name in ("RAC", peer))
        cell = compare_calls(partial(ours.sample, batch), partial(theirs.sample, batch), rounds)
        print(f"| {task}, batch {batch}, n_steps={n_steps} | {cell} | {ours.nbytes / 3000:.0f} |")


def time_collection(rounds):
    """Acting, stepping and storing for 256 CartPoles, with no updates."""
    import gymnasium as gym
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    from sb3_rac import RAC

    settings = dict(learning_starts=0, gradient_steps=0, device="cpu")
    peer = DQN("MlpPolicy", make_vec_env("CartPole-v1", 256), exploration_fraction=1e-9, **settings)
    envs = {mode: gym.make_vec("CartPole-v1", 256, mode) for mode in ("vector_entry_point", "sync")}
    print("| 20 vector steps, against SB3's DQN on a DummyVecEnv | |\n|---|---|")
    for name, env in (envs | {"DummyVecEnv": make_vec_env("CartPole-v1", 256)}).items():
        calls = [partial(model.learn, 5120, reset_num_timesteps=False) for model in (RAC("MlpPolicy", env, **settings), peer)]
        print(f"| {name} | {compare_calls(*calls, rounds)} |")


def time_dimensions(rounds):
    """The default head against a factored one, each with its defaults, for dimensions of 11 choices."""
    import gymnasium as gym

    from sb3_rac import RAC

    print("| dimensions | a compiled step | sampled `predict` |\n|---|---|---|")
    for count in (4, 12, 40):
        envs = [NoiseEnv(gym.spaces.MultiDiscrete([11] * count)) for _ in range(2)]
        models = [
            RAC("MlpPolicy", env, fast_update=True, device="cpu", policy_kwargs=dict(factored=factored)).learn(WARM_UP)
            for env, factored in zip(envs, (None, True), strict=True)
        ]
        steps = compare_calls(*(partial(model.learn, 50, reset_num_timesteps=False) for model in models), rounds, unit=50)
        predictions = compare_calls(*(partial(model.predict, envs[0].observe()) for model in models), rounds)
        print(f"| {count} | {steps} | {predictions} |", flush=True)


def time_import(rounds):
    from sb3_rac import RAC

    observations, seconds = np.random.default_rng(0).random((10**6 + 1, 17)), []
    for _ in range(rounds):
        model, start = RAC("MlpPolicy", "HalfCheetah-v5"), time.perf_counter()
        model.add_transitions(observations[:-1], observations[1:, :6], observations[1:, 0], observations[1:], np.zeros(10**6))
        seconds.append(time.perf_counter() - start)
    print("add_transitions, a million rows of HalfCheetah's sizes, seconds:", format_ratios(np.array(seconds)))


def time_saving(rounds):
    models = [
        build_model(name, "cheetah", 256, 256, options).learn(WARM_UP + 5)
        for name, options in (("RAC", {"fast_update": False}), ("SB3 SAC", {}))
    ]
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.zip" for index in range(2)]
        print("save:", compare_calls(*(partial(m.save, path) for m, path in zip(models, paths, strict=True)), rounds))
        print("load:", compare_calls(*(partial(type(m).load, path) for m, path in zip(models, paths, strict=True)), rounds))


def time_zoo(rounds):
    def train(algo, directory):
        command = (
            f"-m rl_zoo3.train --algo {algo} --env Pendulum-v1 -n 1000 --eval-freq -1 -f {directory} -conf {directory}/all.yml"
        )
        subprocess.run([sys.executable, *command.split()], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as directory:
        with open(f"{directory}/all.yml", "w") as file:
            file.write("default: {policy: MlpPolicy, n_timesteps: 1}")
        print(
            "defaults, 1,000 steps:",
            compare_calls(partial(train, "rac", directory), partial(train, "sac", directory), 1, False),
        )


def _train_with_others(algorithm, task, barrier, results):
    model = build_model(algorithm, task, None, 32 if task == "atari" else None, {}).learn(WARM_UP + 40)
    barrier.wait()
    start = time.perf_counter()
    model.learn(600, reset_num_timesteps=False)
    results.put((time.perf_counter() - start) / 600 * 1000)


def time_side_by_side(rounds):
    context = multiprocessing.get_context("spawn")
    print("| default settings, ms a step | alone | two at once |\n|---|---|---|")
    for algorithm, task in (("RAC", "cheetah"), ("RAC", "atari")):
        cells = []
        for count in (1, 2):
            barrier, results = context.Barrier(count), context.Queue()
            for _ in range(count):
                context.Process(target=_train_with_others, args=(algorithm, task, barrier, results)).start()
            cells.append(f"{max(results.get() for _ in range(count)):.1f}")
        print(f"| {algorithm}, {task} | {' | '.join(cells)} |", flush=True)


def _time_run(task, width, step_counts, cache_directory, results):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
    from stable_baselines3.common.callbacks import ConvertCallback

    model = build_model("RAC", task, width, width and 32, {"fast_update": "auto", "learning_starts": 100})
    seconds, start = [], time.perf_counter()

    def record(*_):
        if model.num_timesteps in step_counts:
            seconds.append(f"{time.perf_counter() - start:.1f}")
        return True

    model.learn(max(step_counts), ConvertCallback(record))
    results.put(", ".join(seconds))


def time_totals(rounds):
    """Whole runs under fast_update="auto", each in a new process, first with an empty Inductor cache and then with its own."""
    context = multiprocessing.get_context("spawn")
    print("| | steps | seconds, cold cache | seconds, warm cache |\n|---|---|---|---|")
    for task, width, step_counts in [
        ("cartpole", None, [5000]),
        ("pendulum", None, [5000]),
        ("cartpole", 64, [5000, 50_000]),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            cells, results = [], context.Queue()
            for _ in range(2):
                context.Process(target=_time_run, args=(task, width, step_counts, directory, results)).start()
                cells.append(results.get())
        print(f"| {task}, width {width or 'default'} | {step_counts} | {' | '.join(cells)} |", flush=True)
