import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import BOX, IMAGE, VECTOR, MaskedEnv, RandomObservationEnv, SquareRootRegularizer, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_rac.export import export_onnx
from sb3_rac.regularizers import Cos, Exp, Sum
from sb3_rac.wrappers import ObserveActionMask, observe_mask_if_any

onnxruntime = pytest.importorskip("onnxruntime")

FIXED_DIMENSION = spaces.Box(np.array([[0.0, 2], [-3, 1]]), np.array([[0.3, 2], [5, 9]]), dtype=np.float64)
CASES = {
    "shannon": (lambda: RandomObservationEnv(spaces.Discrete(5, start=-2)), dict(regularizer="shannon")),
    "tsallis masked": (MaskedEnv, {}),
    "cos, exp and own, joint": (
        lambda: MaskedEnv(spaces.MultiDiscrete([[2, 3]], start=[[4, -1]])),
        dict(regularizer=Sum((0.3, Cos()), (1, Exp()), (1, SquareRootRegularizer()))),
    ),
    "entmax factored": (
        lambda: MaskedEnv(spaces.MultiDiscrete([2, 5])),
        dict(regularizer="tsallis(1.5)", policy_kwargs=dict(factored=True)),
    ),
    "binary": (lambda: RandomObservationEnv(spaces.MultiBinary([2, 2]), spaces.Discrete(7)), {}),
    "box": (lambda: RandomObservationEnv(FIXED_DIMENSION), dict(regularizer="exp")),
    "gsde": (lambda: RandomObservationEnv(BOX), dict(use_sde=True)),
    "image": (lambda: RandomObservationEnv(observation_space=IMAGE), dict(policy="CnnPolicy")),
    "compact": (lambda: RandomObservationEnv(observation_space=IMAGE), dict(policy="CompactCnnPolicy")),
    "dict": (lambda: MaskedEnv(observation_space=spaces.Dict(image=IMAGE, vector=VECTOR)), dict(policy="MultiInputPolicy")),
}


def run(path, obs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, obs if isinstance(obs, dict) else {"obs": obs})


def assert_matches(model, raw, seen):
    action, *probabilities = run("model.onnx", raw)
    expected = model.predict(seen, deterministic=True)[0]
    assert action.dtype == expected.dtype
    np.testing.assert_allclose(action, expected, atol=1e-4)
    if probabilities:
        expected = model.action_probabilities(seen)
        np.testing.assert_allclose(probabilities[0], expected, atol=1e-4)
        assert np.array_equal(probabilities[0] == 0, expected == 0)


@pytest.mark.parametrize("case", CASES)
def test_the_graph_equals_predict(case):
    env, kwargs = CASES[case]
    model = make_small_model(env(), **kwargs).learn(25)
    model.actor.output_layer.weight.data *= 8  # so that some actions drop out
    model.save("model")
    export_onnx("model.zip", "model.onnx")
    for batch in (1, 17):
        obs = make_vec_env(env, batch, seed=0, wrapper_class=observe_mask_if_any).reset()
        assert_matches(model, obs, obs)


def test_normalization_is_inside_the_graph():
    env = VecNormalize(
        make_vec_env(lambda: MaskedEnv(observation_space=spaces.Box(50, 90, (3,))), 4, wrapper_class=ObserveActionMask),
        clip_obs=1,
    )
    model = make_small_model(env).learn(100)
    seen = env.reset()
    export_onnx(model, "model.onnx")
    assert_matches(model, env.get_original_obs(), seen)
    model.save("model")
    with pytest.raises(ValueError, match="vec-normalize"):
        export_onnx("model.zip", "model.onnx")


def test_frames_stacked_after_normalizing_share_their_statistics():
    normalizer = VecNormalize(make_vec_env(lambda: gym.make("Pendulum-v1")))
    model = make_small_model(VecFrameStack(normalizer, 2)).learn(50)
    model.save_checkpoint("run.zip")
    export_onnx("run.zip", "model.onnx")
    frames = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32)
    assert_matches(model, frames.reshape(5, 6), normalizer.normalize_obs(frames).reshape(5, 6))
