#!/usr/bin/env bash
# The tests that need a CUDA device, and then the GPU timings.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest -n 8 tests/test_devices.py
python benchmarks/speed.py gpu-wide gpu-atari
