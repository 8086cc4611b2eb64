"""Every fixed-size observation space works in the env's own form, and a wrong user function is named."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import BOX, IMAGE, VECTOR, GoalEnv, MaskedEnv, RandomObservationEnv, get_weights, make_small_model
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_rac import RAC, Checkpoint
from sb3_rac.export import export_onnx
from sb3_rac.wrappers import ObserveActionMask

ARRAY_SPACES = {
    "positive start": spaces.Discrete(3, start=5),
    "negative start": spaces.Discrete(4, start=-2),
    "starts": spaces.MultiDiscrete([2, 3], start=[-4, 7]),
    "index matrix": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 1]]),
    "binary vector": spaces.MultiBinary([3]),
    "binary tensor": spaces.MultiBinary([2, 1, 3]),
    "scalar": spaces.Box(-1, 1, ()),
    "integer scalar": spaces.Box(-3, 3, (), np.int64),
}
TUPLE = spaces.Tuple([spaces.Discrete(3, start=1), VECTOR, spaces.MultiBinary(2)])
# A Tuple of scalars looks like an array, and with two elements like a batch of two.
SCALAR_TUPLE = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4, start=-1)])
NESTED = spaces.Dict(robot=spaces.Dict(arm=VECTOR, mode=spaces.Discrete(2, start=3)), pair=SCALAR_TUPLE)
# Names of ONNX outputs, of nn.Module attributes, and those that nn.ModuleDict or Python identifiers do not allow.
UNUSUAL_KEYS = ["action", "probabilities", "a.b", "keys", "", "x y", "linear", "training", "0"]
UNUSUAL_DICT = spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in UNUSUAL_KEYS})
TUPLE_SPACES = {
    "tuple": TUPLE,
    "scalar tuple": SCALAR_TUPLE,
    "one-element tuple": spaces.Tuple([VECTOR]),
    "nested tuple": spaces.Tuple([NESTED, SCALAR_TUPLE]),
}
DICT_SPACES = {
    "flat dict": spaces.Dict(ARRAY_SPACES),
    "nested dict": NESTED,
    "unusual keys": UNUSUAL_DICT,
    "empty key": spaces.Dict({"": VECTOR}),
}
SPACES = ARRAY_SPACES | TUPLE_SPACES | DICT_SPACES
SPACE_POLICY_PAIRS = [
    *((name, "AutoPolicy") for name in SPACES),
    *((name, "MlpPolicy") for name in ARRAY_SPACES | TUPLE_SPACES),
    *((name, "MultiInputPolicy") for name in TUPLE_SPACES | DICT_SPACES),
]


def sample_observations(space, count):
    env = RandomObservationEnv(observation_space=space)
    return [env.reset(seed=seed)[0] for seed in range(count)]


def make_batch(space, observations):
    """The layout of Gymnasium's vector envs: the same containers, with a leading axis on each array."""
    return concatenate(space, observations, create_empty_array(space, len(observations)))


def get_leaves(value, path=()):
    if not isinstance(value, (dict, tuple)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf_path: leaf for key, part in items for leaf_path, leaf in get_leaves(part, (*path, key)).items()}


def replace_leaf(value, path, leaf):
    if not path:
        return leaf
    if isinstance(value, dict):
        return value | {path[0]: replace_leaf(value[path[0]], path[1:], leaf)}
    return tuple(replace_leaf(part, path[1:], leaf) if index == path[0] else part for index, part in enumerate(value))


def assert_batches_equal_single_observations(model, space):
    observations = sample_observations(space, 3)
    actions = [model.predict(observation, deterministic=True)[0] for observation in observations]
    assert all(np.shape(action) == () for action in actions)
    for size in (1, 2, 3):  # each is also the size of some axis of an observation
        batch = make_batch(space, observations[:size])
        np.testing.assert_array_equal(model.predict(batch, deterministic=True)[0], np.stack(actions[:size]), strict=True)
        for method in (model.q_values, model.action_probabilities):
            expected = np.stack([method(observation) for observation in observations[:size]])
            np.testing.assert_allclose(method(batch), expected, atol=1e-4, strict=True)


def assert_each_value_is_distinguished(model, space):
    """Detects an ignored part of the observation, and indices that are clipped or wrap around."""
    observations = sample_observations(space, 8)
    for path in get_leaves(observations[0]):
        leaves = {np.asarray(leaf).tobytes(): leaf for leaf in (get_leaves(each)[path] for each in observations)}
        values = {model.q_values(replace_leaf(observations[0], path, leaf)).tobytes() for leaf in leaves.values()}
        assert len(values) == len(leaves) > 1, path


def assert_files_restore_the_model(model, make_env, space):
    """run.zip must hold the model's checkpoint at an episode's end, from which resuming is exact."""
    model.save("model.zip")
    batch = make_batch(space, sample_observations(space, 3))
    np.testing.assert_array_equal(RAC.load("model.zip").q_values(batch), model.q_values(batch))
    step_count = model.learn(4, reset_num_timesteps=False).num_timesteps
    assert torch.equal(get_weights(RAC.resume("run.zip", make_env(), step_count)), get_weights(model))


@pytest.mark.parametrize(("name", "policy"), SPACE_POLICY_PAIRS)
def test_observation_space(name, policy):
    space = SPACES[name]
    make_env = partial(RandomObservationEnv, observation_space=space, length=6)
    model = make_small_model(make_env(), policy).learn(24, Checkpoint("run.zip"))
    assert model._n_updates == 4
    assert_batches_equal_single_observations(model, space)
    assert_each_value_is_distinguished(model, space)
    assert_files_restore_the_model(model, make_env, space)


# SB3's VecEnvs refuse nested spaces themselves.
@pytest.mark.parametrize("name", [*ARRAY_SPACES, "tuple", "scalar tuple", "flat dict", "unusual keys"])
def test_observation_space_in_a_vec_env(name):
    space = SPACES[name]
    make_env = partial(make_vec_env, partial(RandomObservationEnv, observation_space=space, length=6), 2)
    model = make_small_model(make_env(), "AutoPolicy").learn(24, Checkpoint("run.zip"))
    assert_each_value_is_distinguished(model, space)
    assert_files_restore_the_model(model, make_env, space)
    for env in (make_env(), model.get_env()):
        assert model.predict(env.reset())[0].shape == (2,)


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, "AutoPolicy") for name in SPACES),
        ("negative start", "MlpPolicy"),
        ("tuple", "MlpPolicy"),
        ("tuple", "MultiInputPolicy"),
        ("nested dict", "MultiInputPolicy"),
    ],
)
def test_observation_space_with_masks(name, policy):
    space = SPACES[name]
    make_env = partial(MaskedEnv, observation_space=space, length=6)  # raises on an illegal action
    model = make_small_model(make_env(), policy).learn(24, Checkpoint("run.zip"))
    assert_each_value_is_distinguished(model, space)
    assert_files_restore_the_model(model, make_env, space)
    env = make_env()
    for seed in range(3):
        observation, mask = env.reset(seed=seed)[0], env.action_masks()
        probabilities = model.action_probabilities(observation, mask)
        assert not probabilities[~mask].any() and mask[model.predict(observation, action_masks=mask)[0]]
        np.testing.assert_array_equal(model.action_probabilities(ObserveActionMask(env).reset(seed=seed)[0]), probabilities)


@pytest.mark.parametrize("name", ["index matrix", "scalar", "tuple", "nested dict"])
def test_observation_space_with_box_actions(name):
    space = SPACES[name]
    model = make_small_model(RandomObservationEnv(BOX, space), "AutoPolicy").learn(24)
    observations = sample_observations(space, 3)
    batch = make_batch(space, observations)
    actions = model.predict(batch, deterministic=True)[0]
    values = model.q_values(batch, actions)
    assert actions.shape == (3, 2) and values.shape == (3,)
    for observation, action, value in zip(observations, actions, values, strict=True):
        np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], action, atol=1e-5, strict=True)
        assert model.q_values(observation, action) == pytest.approx(value, abs=1e-4)


def test_image_in_a_nested_space():
    space = spaces.Dict(camera=spaces.Tuple([IMAGE, spaces.Discrete(2, start=1)]))
    model = make_small_model(RandomObservationEnv(observation_space=space), "AutoPolicy").learn(22)
    assert any(isinstance(module, torch.nn.Conv2d) for module in model.actor.features_extractor.modules())
    assert_batches_equal_single_observations(model, space)


VARIABLE_SIZE_SPACES = [spaces.Text(5), spaces.Sequence(VECTOR), spaces.Graph(VECTOR, None)]


@pytest.mark.parametrize("space", VARIABLE_SIZE_SPACES, ids=lambda space: type(space).__name__)
@pytest.mark.parametrize("container", ["none", "Dict", "Tuple"])
def test_variable_size_space_is_refused_at_construction(space, container):
    outer = {"none": space, "Dict": spaces.Dict(a=VECTOR, b=space), "Tuple": spaces.Tuple([VECTOR, space])}[container]
    with pytest.raises(ValueError, match=type(space).__name__):
        make_small_model(RandomObservationEnv(observation_space=outer), "AutoPolicy")


# ONNX. An export takes seconds, so one space holds many cases.

EXPORT_CASES = {
    "dict": (MaskedEnv, spaces.Dict({**ARRAY_SPACES, **UNUSUAL_DICT.spaces, "nested": NESTED})),
    "tuple": (RandomObservationEnv, spaces.Tuple([*TUPLE, NESTED])),
    "array": (RandomObservationEnv, ARRAY_SPACES["index matrix"]),
}


@pytest.mark.parametrize("name", EXPORT_CASES)
def test_onnx_export(name):
    onnx = pytest.importorskip("onnx")
    env_class, space = EXPORT_CASES[name]
    model = make_small_model(env_class(observation_space=space), "AutoPolicy", regularizer="shannon").learn(22)
    model.save("model.zip")
    export_onnx("model.zip", "model.onnx")

    batch = make_batch(space, sample_observations(space, 5))
    inputs = {"/".join(map(str, path)) or "obs": array for path, array in get_leaves(batch).items()}
    masks = None
    if env_class is MaskedEnv:
        masks = ~np.eye(5, 6, dtype=bool)
        mask_dtype = ObserveActionMask(MaskedEnv()).observation_space["action_mask"].dtype
        inputs["action_mask"] = masks.astype(mask_dtype)
    onnx.checker.check_model("model.onnx", full_check=True)
    graph = onnx.load("model.onnx").graph
    assert sorted(value.name for value in graph.input) == sorted(inputs)
    for value, default_name in zip(graph.output, ["action", "probabilities"], strict=True):
        assert value.name not in inputs and (value.name == default_name or default_name in inputs)

    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    for size in (1, 5):
        actions, probabilities = session.run(None, {key: array[:size] for key, array in inputs.items()})
        np.testing.assert_array_equal(actions, model.predict(batch, deterministic=True, action_masks=masks)[0][:size])
        np.testing.assert_allclose(probabilities, model.action_probabilities(batch, masks)[:size], atol=1e-4)


# Masks

FLAT_MASK_FORMS = {
    "list": lambda parts: np.concatenate(parts).tolist(),
    "tuple": lambda parts: tuple(np.concatenate(parts).tolist()),
    "int8": lambda parts: np.concatenate(parts).astype(np.int8),
    "float": lambda parts: np.concatenate(parts).astype(float),
}
MASK_FORMS = FLAT_MASK_FORMS | {
    "tuple of arrays": lambda parts: tuple(part.astype(np.int8) for part in parts),
    "list of arrays": list,
    "tuple of lists": lambda parts: tuple(part.tolist() for part in parts),
    "list of lists": lambda parts: [part.tolist() for part in parts],
    "matrix": np.stack,
}
MASK_CASES = [
    *((spaces.Discrete(4, start=1), form) for form in FLAT_MASK_FORMS),
    *((spaces.MultiDiscrete([2, 3]), form) for form in MASK_FORMS if form != "matrix"),
    # With equal sizes, the parts of one mask look like a batch of masks.
    *((spaces.MultiDiscrete([3, 3]), form) for form in ("tuple of arrays", "list of lists", "matrix")),
    *((spaces.MultiBinary(2), form) for form in ("list", "tuple of arrays", "matrix")),
]


@pytest.mark.parametrize(("action_space", "form"), MASK_CASES, ids=str)
def test_predict_takes_every_mask_form_of_learn(action_space, form):
    class MaskFormEnv(MaskedEnv):
        def action_masks(self):
            return MASK_FORMS[form](self.mask)

    model, env = make_small_model(MaskFormEnv(action_space)).learn(22), MaskFormEnv(action_space)
    observation, _ = env.reset(seed=0)
    for _ in range(5):
        expected = model.action_probabilities(observation, np.concatenate(env.mask))
        np.testing.assert_array_equal(model.action_probabilities(observation, env.action_masks()), expected)
        observation, *_ = env.step(model.predict(observation, action_masks=env.action_masks())[0])


# User functions

WRONG_REWARD_FUNCTIONS = {
    "one value for the batch": lambda achieved, desired, info: -np.linalg.norm(achieved - desired),
    "one value per coordinate": lambda achieved, desired, info: -np.abs(achieved - desired),
    "branch on an array": lambda achieved, desired, info: 0.0 if np.linalg.norm(achieved - desired, axis=-1) < 1 else -1.0,
    "conversion to float": lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired, axis=-1)),
    "info as one dict": lambda achieved, desired, info: info.get("reward", 0.0),
    "no return value": lambda achieved, desired, info: None,
}


@pytest.mark.parametrize("name", WRONG_REWARD_FUNCTIONS)
def test_wrong_compute_reward_is_named(name):
    env = GoalEnv()
    env.compute_reward = WRONG_REWARD_FUNCTIONS[name]
    with pytest.raises(ValueError, match="compute_reward"):
        make_small_model(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(30)


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), np.ones(2)], ids=str)
@pytest.mark.parametrize("threshold", [1, 0.2])  # from the start, or only after some updates
def test_wrong_schedule_is_named(value, threshold):
    with pytest.raises(ValueError, match="learning_rate"):
        make_small_model(
            RandomObservationEnv(), learning_rate=lambda remaining: value if remaining <= threshold else 1e-3
        ).learn(30)


@pytest.mark.parametrize("env_count", [1, 2])
@pytest.mark.parametrize(
    ("noise_class", "shape"), [(NormalActionNoise, (3,)), (NormalActionNoise, (3, 2)), (OrnsteinUhlenbeckActionNoise, (4,))]
)
def test_action_noise_of_the_wrong_shape_is_named(noise_class, shape, env_count):
    env = make_vec_env(partial(RandomObservationEnv, BOX), env_count)
    with pytest.raises(ValueError, match="action_noise"):
        make_small_model(env, action_noise=noise_class(np.zeros(shape), np.ones(shape))).learn(30)


class IdentityExtractor(BaseFeaturesExtractor):
    def forward(self, observations):
        return observations


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), BOX], ids=["Discrete", "Box"])
@pytest.mark.parametrize("features_dim", [2, 5])  # the output has 3
def test_wrong_features_dim_is_named(features_dim, action_space):
    policy_kwargs = dict(features_extractor_class=IdentityExtractor, features_extractor_kwargs=dict(features_dim=features_dim))
    with pytest.raises(ValueError, match="features_dim"):
        make_small_model(RandomObservationEnv(action_space), policy_kwargs=policy_kwargs).learn(30)


def test_two_entries_with_one_path_are_refused():
    with pytest.raises(ValueError, match="same path"):
        make_small_model(RandomObservationEnv(observation_space=spaces.Dict({"a/b": VECTOR, "a": spaces.Dict(b=VECTOR)})))
