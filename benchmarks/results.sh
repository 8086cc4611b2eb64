#!/usr/bin/env bash
# The runs behind docs/results.md: benchmarks/results.sh NAME .... A rerun of unchanged code resumes.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A RUNS=(
    [mountaincar]="--env MountainCar-v0 --eval-freq 3000"
    [mountaincar-continuous]="--env MountainCarContinuous-v0 --eval-freq 4000"
    [lunarlander]="--env LunarLander-v3 --eval-freq 4000"
    [frozenlake]="--env FrozenLake-v1 --eval-freq 4000 --eval-episodes 200"
    [regularizers]="--env Hopper-v4 HalfCheetah-v4 --regularizer shannon tsallis cos exp --steps 50000 --eval-freq 5000
        --eval-episodes 5"
    [boxing]="--env BoxingNoFrameskip-v4 --regularizer tsallis shannon --seeds 2 --steps 300000 --eval-freq 50000"
    [pong]="--env PongNoFrameskip-v4 --seeds 2 --steps 500000 --eval-freq 50000"
    [atari]="--env AlienNoFrameskip-v4 BoxingNoFrameskip-v4 BreakoutNoFrameskip-v4 SeaquestNoFrameskip-v4
        --regularizer shannon tsallis cos exp --steps 1000000 --eval-freq 100000"
)

names=("$@")
((${#names[@]})) || { echo "usage: $0 NAME ..., of: ${!RUNS[*]}" >&2; exit 2; }
mkdir -p benchmarks/results
# One directory per version of the code and the settings, so that the copied file holds no older rows.
code_digest=$(python -c "from sb3_rac.tools.code_digest import compute_code_digest; print(compute_code_digest())")
for name in "${names[@]}"; do
    settings_digest=$(echo "${RUNS[$name]}" | cat - hyperparams/rac.yml | sha256sum | cut -c1-8)
    output_directory="runs/$name/$code_digest-$settings_digest"
    # shellcheck disable=SC2086
    python -m sb3_rac compare ${RUNS[$name]} --n-jobs "${N_JOBS:-$(nproc)}" --out "$output_directory"
    cp "$output_directory/results.csv" "benchmarks/results/$name.csv"
done
