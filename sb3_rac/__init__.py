"""Regularized Actor-Critic for Stable-Baselines3."""

import gymnasium

from sb3_rac.rac import RAC
from sb3_rac.serialization.checkpoints import Checkpoint

__version__ = "0.1.0"
__all__ = ["RAC", "Checkpoint"]

for _name, _example in {"RandomMDP": "random", "GridWorld": "grid", "RuinousMDP": "ruinous"}.items():
    gymnasium.register(
        f"sb3_rac/{_name}-v0", "sb3_rac.tabular.examples:make_env", max_episode_steps=100, kwargs={"example": _example}
    )
gymnasium.register("sb3_rac/Dispatch-v0", "sb3_rac.envs:DispatchEnv", max_episode_steps=20)
