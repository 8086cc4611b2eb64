"""The exact solver: its growth with the number of states, and pymdptoolbox at λ = 0."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from interfaces import compare_calls
from learn import get_peak_megabytes


def solve_random(n_states, regularizer):
    from sb3_rac.tabular import random_mdp, solve

    mdp, start = random_mdp(n_states, 10, 5), time.perf_counter()
    solution = solve(mdp.P, mdp.R, 0.99, regularizer, 0.1, tol=1e-6)
    seconds, peak = time.perf_counter() - start, get_peak_megabytes()
    return f"{seconds:.1f} s, {peak:.0f} MB, {solution.iterations} iterations"


def run(rounds):
    import mdptoolbox.mdp

    from sb3_rac.tabular import random_mdp, solve

    print("| | 100,000 states | 1,000,000 states |\n|---|---|---|")
    for regularizer in ("tsallis", "cos"):
        cells = []
        for n_states in (10**5, 10**6):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                cells.append(fresh_process.submit(solve_random, n_states, regularizer).result())
        print(f"| {regularizer} | {' | '.join(cells)} |", flush=True)

    mdp, found = random_mdp(2000, 10, 5), {}
    dense = mdp.P.toarray().reshape(2000, 10, 2000)
    by_action = np.ascontiguousarray(dense.transpose(1, 0, 2))

    def theirs():
        found["theirs"] = mdptoolbox.mdp.PolicyIteration(by_action, mdp.R, 0.99)
        found["theirs"].run()

    for name, P in (("dense", dense), ("sparse", mdp.P)):
        cell = compare_calls(lambda P=P: found.update(ours=solve(P, mdp.R, 0.99, ent_coef=0)), theirs, min(rounds, 2))
        difference = np.abs(found["ours"].values - found["theirs"].V).max()
        print(f"\n2,000 states, {name}, against PolicyIteration: {cell}; values differ by {difference:.0e}")
