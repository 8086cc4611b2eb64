"""Writes the saved files of one format version, with the outputs that they must reproduce.

    python tests/formats/make.py tests/formats/v2
    python3.11 tests/formats/make.py tests/formats/v1 --bytecode

Run it with the release that writes that version. Existing files are never overwritten. `--bytecode` writes the cases
that hold pickled code, and needs a Python version other than those that run the tests.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers import (
    BOX,
    IMAGE,
    VECTOR,
    GoalEnv,
    MaskedEnv,
    RandomObservationEnv,
    SquareRootRegularizer,
    allow_all,
    make_small_model,
)

from sb3_rac.regularizers import Cos, Sum
from sb3_rac.wrappers import ObserveActionMask

SUFFIXES = dict(model=".zip", checkpoint="-checkpoint.zip", replay=".pkl", policy="-policy.pth", actor="-actor.pth")
ATTRIBUTES = [
    "num_timesteps",
    "_n_updates",
    "_episode_num",
    "_total_timesteps",
    "buffer_size",
    "learning_starts",
    "batch_size",
    "tau",
    "gamma",
    "n_steps",
    "gradient_steps",
    "target_update_interval",
    "target_entropy",
    "policy_delay",
    "pessimism",
    "quiet_actor_target",
    "actor_widening",
    "exploration_eps",
    "action_resolution",
    "use_sde",
    "is_sparse",
]


@dataclass(frozen=True)
class Case:
    make_env: Callable
    settings: dict = field(default_factory=dict)
    policy_kwargs: dict = field(default_factory=dict)
    kinds: str = "model"  # keys of SUFFIXES
    step_count: int = 36


def make_image_env(side):
    return RandomObservationEnv(observation_space=spaces.Box(0, 255, (side, side, 1), np.uint8))


def make_stacked_env():
    return VecFrameStack(make_vec_env(partial(make_image_env, 8), 2), 3)


def make_normalized_env():
    return VecNormalize(make_vec_env(partial(RandomObservationEnv, BOX, spaces.Box(50, 90, (3,))), 2))


make_box_env = partial(RandomObservationEnv, BOX)
DICT = spaces.Dict(vector=VECTOR, index=spaces.Discrete(4), indices=spaces.MultiDiscrete([2, 3]))
FIXED_DIMENSION = spaces.Box(np.array([[0.0, 2], [-3, 1]]), np.array([[0.3, 2], [5, 9]]), dtype=np.float64)
# SGD has no state, which halves the size of a convolutional network's file.
CONVOLUTIONAL = dict(optimizer_class=torch.optim.SGD, features_extractor_kwargs=dict(features_dim=4))
ALL_REPLAY_KINDS = "model replay checkpoint"

CASES = {
    # Box actions
    "bounded": Case(partial(RandomObservationEnv, FIXED_DIMENSION), {}, dict(net_arch=[4, 3]), "model policy actor"),
    "gaussian": Case(make_box_env, dict(regularizer="shannon", ent_coef=0.2), dict(n_critics=1, layer_norm=False)),
    "gsde": Case(make_box_env, dict(use_sde=True, sde_sample_freq=4), {}, "checkpoint actor"),
    "action-noise": Case(
        partial(make_vec_env, make_box_env, 2),
        dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3)), regularizer="cos(1.2)"),
        dict(net_arch=[], distribution="gaussian"),
        "checkpoint",
    ),
    "prelu": Case(
        make_box_env,
        dict(
            action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.1)),
            regularizer=SquareRootRegularizer(),
            learning_rate=LinearSchedule(1e-2, 1e-3, 1),
        ),
        dict(activation_fn=torch.nn.PReLU, optimizer_class=torch.optim.AdamW, optimizer_kwargs=dict(weight_decay=0.1)),
    ),
    # Finite actions
    "discrete-start": Case(
        partial(RandomObservationEnv, spaces.Discrete(4, start=-2), spaces.Discrete(5), reward=lambda action: 40.0 * action),
        dict(regularizer="exp(q=2, k=1)", fast_update=False, train_freq=(1, "episode"), gradient_steps=-1),
        dict(n_critics=3, net_arch=dict(pi=[3], qf=[4, 4])),
    ),
    "joint": Case(
        partial(RandomObservationEnv, spaces.MultiDiscrete([[2, 3]], start=[[4, -1]])),
        dict(policy="AutoPolicy", regularizer="min(cos, tsallis(q=1.5, k=1))", ent_coef="auto_0.3"),
        dict(dueling=True, optimizer_class=torch.optim.RMSprop),
    ),
    "factored": Case(
        partial(MaskedEnv, spaces.MultiDiscrete([2, 4])),
        dict(regularizer="tsallis(1.5)", target_entropy="auto_0.3", pessimism=0.5, policy_delay=2),
        dict(factored=True, dueling=0.3),
        "checkpoint policy actor",
    ),
    "multi-binary": Case(
        partial(MaskedEnv, spaces.MultiBinary(2)),
        dict(regularizer=Sum((0.3, Cos()), (1, SquareRootRegularizer())), ent_coef=0.1),
        dict(net_arch=[]),
        "model policy",
    ),
    "categorical": Case(make_box_env, {}, dict(n_atoms=11), "checkpoint policy actor"),
    # Structured actions
    "conditional-mask": Case(
        partial(MaskedEnv, spaces.MultiDiscrete([4, 4])), dict(conditional_mask=allow_all), kinds="checkpoint policy actor"
    ),
    "binned": Case(make_box_env, dict(action_resolution=0.5), dict(distribution="binned"), "model replay"),
    # Extractors
    "cnn": Case(partial(RandomObservationEnv, observation_space=IMAGE), dict(policy="CnnPolicy"), CONVOLUTIONAL),
    "compact-cnn": Case(partial(make_image_env, 23), dict(policy="CompactCnnPolicy"), CONVOLUTIONAL),
    "dict": Case(
        partial(make_vec_env, partial(MaskedEnv, observation_space=DICT), 3, wrapper_class=ObserveActionMask),
        dict(policy="MultiInputPolicy", regularizer="0.5*shannon + tsallis", buffer_size=24),
        dict(share_features_extractor=True),
        ALL_REPLAY_KINDS,
    ),
    # Replay. The default buffer is partly filled in "gsde", and has wrapped around in "dict" and "frame-stack".
    "partly-filled": Case(partial(RandomObservationEnv, length=7, terminates=True), kinds="model replay"),
    "frame-stack": Case(make_stacked_env, dict(policy="AutoPolicy", buffer_size=20), dict(net_arch=[2]), "checkpoint"),
    "normalized": Case(make_normalized_env, kinds="checkpoint"),
    "sb3-replay": Case(make_box_env, dict(replay_buffer_class=ReplayBuffer), kinds=ALL_REPLAY_KINDS, step_count=40),
    "sb3-n-step": Case(
        RandomObservationEnv, dict(replay_buffer_class=NStepReplayBuffer, n_steps=3), kinds="checkpoint", step_count=40
    ),
    "sb3-dict": Case(MaskedEnv, dict(replay_buffer_class=DictReplayBuffer, buffer_size=25), kinds="checkpoint", step_count=40),
    "her": Case(
        GoalEnv,
        dict(policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(n_sampled_goal=2)),
        kinds=ALL_REPLAY_KINDS,
        step_count=40,
    ),
}

# cloudpickle saves these by value. The tests run the same source to get replacements for `custom_objects`.
USER_SCRIPT = """
import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from sb3_rac.regularizers import Regularizer

schedule = lambda progress_remaining: 1e-3 * (1 + progress_remaining)

class CubicRegularizer(Regularizer):
    def phi(self, p):
        return 1 - p**3

class TanhExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.linear = torch.nn.Linear(observation_space.shape[0], 4)

    def forward(self, observations):
        return self.linear(observations).tanh()

class UniformNoise(ActionNoise):
    def __call__(self):
        return np.random.uniform(-0.1, 0.1, 2)
"""


def make_bytecode_cases():
    script = {"__name__": "__main__"}
    exec(compile(USER_SCRIPT, "train.py", "exec"), script)
    return {
        "schedule": Case(RandomObservationEnv, dict(learning_rate=script["schedule"]), kinds="model checkpoint"),
        "regularizer": Case(RandomObservationEnv, dict(regularizer=script["CubicRegularizer"]())),
        "extractor": Case(RandomObservationEnv, {}, dict(features_extractor_class=script["TanhExtractor"])),
        "action-noise": Case(make_box_env, dict(action_noise=script["UniformNoise"]())),
    }


def make_model(case):
    policy_kwargs = dict(net_arch=[4]) | case.policy_kwargs
    return make_small_model(case.make_env(), policy_kwargs=policy_kwargs, **dict(buffer_size=50, batch_size=8) | case.settings)


def flatten_arrays(name, value):
    """The entries of an .npz file for an array, or for a dict of arrays."""
    return {f"{name}/{key}": array for key, array in value.items()} if isinstance(value, dict) else {name: value}


def read_observations(arrays):
    by_key = {name.removeprefix("input/"): array for name, array in arrays.items() if name.startswith("input/")}
    return by_key or arrays["input"]


def collect_observations(env):
    batches = [env.reset() for _ in range(4)]
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def compute_network_outputs(model, observations, actions):
    """`actions` are the inputs of the critics with a Box action space."""
    outputs = {"action": model.predict(observations, deterministic=True)[0], "ent_coef": model.ent_coef_tensor.item()}
    features = observations
    if isinstance(features, dict):
        features = {key: torch.as_tensor(array) for key, array in features.items() if key != "action_mask"}
        features = features.get("obs", features)
    else:
        features = torch.as_tensor(features)
    if isinstance(model.action_space, spaces.Box):
        outputs["q_values"] = model.q_values(observations, actions)
        action_size = np.sum(model.action_space.low < model.action_space.high)
        critic_inputs = features, torch.linspace(-1, 1, len(actions) * action_size).view(len(actions), -1)
    else:
        outputs |= {"q_values": model.q_values(observations), "probabilities": model.action_probabilities(observations)}
        critic_inputs = (features,)
    with torch.no_grad():
        for name in ("critic", "critic_target"):
            outputs[name] = torch.stack(tuple(getattr(model, name)(*critic_inputs))).numpy()
    return outputs


def summarize_optimizers(model):
    """Sums over all parameters, which do not depend on how the parameters are split into tensors."""
    summary = {}
    optimizers = dict(actor=model.actor.optimizer, critic=model.critic.optimizer, ent_coef=model.ent_coef_optimizer)
    for name, optimizer in optimizers.items():
        states = {} if optimizer is None else optimizer.state
        for key in {key for state in states.values() for key in state}:
            if key == "step":
                summary[f"optimizer/{name}/step"] = np.unique([float(state[key]) for state in states.values()])
                continue
            # The product with the parameter detects a moment that is transposed, or attached to another parameter.
            pairs = [(state[key].double(), parameter.detach().double()) for parameter, state in states.items()]
            summary[f"optimizer/{name}/{key}"] = np.sum([(m.sum().item(), (m * p).sum().item()) for m, p in pairs], axis=0)
    return summary


def get_settings(model):
    settings = {f"attribute/{name}": float(getattr(model, name)) for name in ATTRIBUTES}
    settings["attribute/phi"] = model.regularizer.phi(torch.linspace(0.1, 1, 5, dtype=torch.float64)).numpy()
    settings["attribute/has_action_noise"] = model.action_noise is not None
    return settings


def get_replay_contents(model):
    buffer, contents = model.replay_buffer, {}
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        contents |= {key: array[: buffer.size()] for key, array in flatten_arrays(name, getattr(buffer, name)).items()}
    contents |= {"pos": buffer.pos, "full": buffer.full}
    if not isinstance(buffer, HerReplayBuffer):  # whose samples have random goals
        # The batch is large enough to contain every transition, so its distinct rows do not depend on the random state.
        samples, columns = buffer.sample(3000), []
        for name in ("observations", "actions", "next_observations", "dones", "rewards", "discounts"):
            if (value := getattr(samples, name)) is not None:
                for _, tensor in sorted(flatten_arrays(name, value).items()):
                    columns.append(tensor.reshape(3000, -1).double().numpy().sum(axis=1))
        contents["samples"] = np.unique(np.stack(columns, axis=1), axis=0)
    return {f"replay/{name}": value for name, value in contents.items()}


def get_normalization_statistics(model):
    if (normalizer := model.get_vec_normalize_env()) is None:
        return {}
    return {
        f"statistics/{name}/{moment}": np.copy(getattr(getattr(normalizer, name), moment))
        for name in ("obs_rms", "ret_rms")
        for moment in ("mean", "var", "count")
    }


def write_case(stem, case):
    model, kinds = make_model(case).learn(case.step_count), case.kinds.split()
    save_functions = dict(
        model=model.save,
        checkpoint=model.save_checkpoint,
        replay=model.save_replay_buffer,
        policy=model.policy.save,
        actor=model.actor.save,
    )
    for kind in kinds:
        save_functions[kind](f"{stem}{SUFFIXES[kind]}")
    arrays = get_settings(model) | summarize_optimizers(model) | get_normalization_statistics(model)
    if {"replay", "checkpoint"} & set(kinds):
        arrays |= get_replay_contents(model)
    observations = collect_observations(model.get_env())
    actions = model.predict(observations)[0]
    arrays |= flatten_arrays("input", observations) | {"input_actions": actions}
    arrays |= flatten_arrays("output", compute_network_outputs(model, observations, actions))
    np.savez_compressed(f"{stem}.npz", **arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--bytecode", action="store_true", help="write only the cases that hold pickled code")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    prefix = f"python{sys.version_info.major}{sys.version_info.minor}-" if arguments.bytecode else ""
    for name, case in (make_bytecode_cases() if arguments.bytecode else CASES).items():
        stem = arguments.output_directory / f"{prefix}{name}"
        if not any(Path(f"{stem}{suffix}").exists() for suffix in (".npz", *SUFFIXES.values())):
            write_case(stem, case)


if __name__ == "__main__":
    main()
