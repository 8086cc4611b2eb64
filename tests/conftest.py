import os

import pytest
import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for child processes; the tests themselves run in parallel


@pytest.fixture(autouse=True)
def quiet_and_seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def without_inductor(monkeypatch):
    """Run the compiled executor's traced graphs as they are. Generating C++ would take half a minute for each."""
    from sb3_rac.training.compiler import TracedFunction

    monkeypatch.setattr(TracedFunction, "compile", lambda self: None)
