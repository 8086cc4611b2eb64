"""Exact solutions of regularized MDPs."""

from sb3_rac.tabular.examples import gridworld, random_mdp, ruinous_mdp
from sb3_rac.tabular.mdp import Mdp, MdpEnv, read_env
from sb3_rac.tabular.solver import Solution, evaluate, solve

__all__ = ["Mdp", "MdpEnv", "Solution", "evaluate", "gridworld", "random_mdp", "read_env", "ruinous_mdp", "solve"]
