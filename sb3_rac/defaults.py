"""The defaults that depend on the kind of task."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_rac.networks.extractors import MIN_COMPACT_IMAGE_SIZE
from sb3_rac.spaces.codecs import ActionCodec
from sb3_rac.spaces.masks import MASK_KEY
from sb3_rac.spaces.observations import get_parts

_FINAL_LEARNING_RATE = 3e-4
_MIN_WARM_UP, _MAX_WARM_UP, _WARM_UP_PER_BOX_DIMENSION, _MAX_WARM_UP_SHARE = 100, 5000, 1000, 0.1
_DECAY_STEPS_PER_STATE_AND_ACTION, _MAX_DECAY_STEPS, _MAX_DECAY_SHARE = 25, 50_000, 0.6
_DECAY_STEPS_PER_ACTION, _MAX_ACTION_COUNT_WITHOUT_DECAY = 100, 4


@dataclass(frozen=True)
class Defaults:
    learning_rate: float
    batch_size: int
    tau: float
    n_steps: int
    policy_delay: int
    pessimism: float
    net_arch: tuple[int, ...] | dict[str, tuple[int, ...]]
    exploration_eps: float = 0.05
    exploration_decay_steps: int = 0
    quiet_actor_target: bool = True
    share_features_extractor: bool = False
    dueling: bool | float = False
    advantage_learning: float = 0.0
    use_retrace: bool = False
    """Whether multi-step returns are corrected for the behavior policy, which takes a forward pass per step."""
    largest_value: float = 10
    """The largest discounted sum of rewards in replay, in units of the value scale. More is finer, and slower to reach."""
    n_critics: int = 2
    n_atoms: int = 0
    batch_norm: bool = False
    normalize_weights: bool = False
    adam_epsilon: float = 1e-8
    image_shift: int = 0
    gradient_steps: int = 1
    learning_starts: int = _MIN_WARM_UP
    learning_rate_half_life: float = math.inf
    """The update at which the default learning rate has halved."""
    offline_batch_size: int = 0
    """If set, `learn_offline` spends the work of multi-step returns on this larger batch, since a log's noise is permanent."""
    anneals_offline: bool = False
    """Whether that rate falls to zero in `learn_offline`, where nothing else removes its noise from a continuous action."""

    def decay_learning_rate(self, initial: float, update_count: int) -> float:
        """By the update and not by the share of `learn` that is done, so that a run can be split or extended."""
        return max(initial / (1 + update_count / self.learning_rate_half_life), min(initial, _FINAL_LEARNING_RATE))

    def limit_durations(self, total_timesteps: int) -> dict[str, int]:
        """The default lengths of the random phases, for a model whose first `learn` takes `total_timesteps`."""
        return {
            "learning_starts": min(self.learning_starts, max(int(total_timesteps * _MAX_WARM_UP_SHARE), _MIN_WARM_UP)),
            "exploration_decay_steps": min(self.exploration_decay_steps, int(total_timesteps * _MAX_DECAY_SHARE)),
        }


_BOX = Defaults(
    2e-3,
    256,
    0.1,
    n_steps=1,
    policy_delay=2,
    pessimism=1.0,
    net_arch=(256, 256),
    n_atoms=101,
    batch_norm=True,
    normalize_weights=True,
    learning_rate_half_life=10_000,
    anneals_offline=True,
)
_SCALAR_BOX = Defaults(
    1e-3, 256, 0.01, n_steps=3, policy_delay=3, pessimism=1.0, net_arch=(256, 256), largest_value=30, anneals_offline=True
)
_FEW_ACTIONS = Defaults(
    2e-3,
    64,
    0.1,
    n_steps=8,
    policy_delay=1,
    pessimism=0.75,
    net_arch=(96, 96),
    exploration_eps=0.1,
    dueling=0.2,
    advantage_learning=0.7,
    use_retrace=True,
    largest_value=25,
    learning_rate_half_life=3000,
    offline_batch_size=256,
)
# Each of many actions gets few samples, so noise matters more: that of later rewards, and that of the optimizer.
_MANY_ACTIONS = Defaults(
    1e-3,
    128,
    0.02,
    1,
    1,
    0.0,
    (128, 128),
    exploration_eps=0.05,
    dueling=0.05,
    use_retrace=True,
    learning_rate_half_life=12_000,
    offline_batch_size=128,
)
_CHAIN = replace(
    _FEW_ACTIONS, pessimism=0.0, advantage_learning=0.0, exploration_eps=0.2, largest_value=10, offline_batch_size=0
)
_CHAIN_POSITIONS_PER_RETURN = 12
_FEW_ACTION_COUNT, _MANY_ACTION_COUNT = 24, 192
_FINITE_FROM_IMAGES = Defaults(
    2.5e-4,
    32,
    0.02,
    n_steps=5,
    policy_delay=1,
    pessimism=0.0,
    net_arch={"pi": (256,), "qf": (512,)},
    quiet_actor_target=False,
    share_features_extractor=True,
    dueling=0.3,
    n_critics=1,
    n_atoms=51,
    adam_epsilon=2e-5,
)
_SAMPLES_PER_IMAGE, _MAX_IMAGE_BATCH_SIZE = 8, 256
_MAX_IMAGE_SHIFT, _PIXELS_PER_SHIFT = 4, 21
_MAX_CATEGORICAL_ACTION_COUNT = 64


def get_defaults(observation_space: spaces.Space, codec: ActionCodec, env_count: int = 1, is_scalar: bool = False) -> Defaults:
    """:param is_scalar: whether a categorical critic is ruled out."""
    parts = [part for key, part in get_parts(observation_space).items() if key != MASK_KEY]
    sides = [min(part.shape[1:]) for part in parts if is_image_space(part)]
    sides = [side for side in sides if side >= MIN_COMPACT_IMAGE_SIZE]
    defaults = _DEFAULTS_BY_KIND[codec.kind](codec, bool(sides))
    if is_scalar:
        defaults = _SCALAR_BOX if defaults is _BOX else replace(defaults, n_atoms=0)
    if codec.kind == "box":  # trained on its first episode, a body with many joints keeps the first gait that moves at all
        warm_up = _WARM_UP_PER_BOX_DIMENSION * (codec.box_size - 1)
        defaults = replace(defaults, learning_starts=min(max(warm_up, _MIN_WARM_UP), _MAX_WARM_UP))
    if not any(isinstance(part, spaces.Box) for part in parts):
        defaults = replace(defaults, batch_norm=False)  # it fits a few distinct inputs several times slower than LayerNorm
        if codec.kind == "finite":  # values do not generalize between one-hot states, so each must be explored on its own
            pair_count = sum(map(spaces.flatdim, parts)) * codec.critic_output_size
            defaults = replace(
                defaults,
                pessimism=0.0,
                learning_rate_half_life=math.inf,
                exploration_decay_steps=min(int(_DECAY_STEPS_PER_STATE_AND_ACTION * pair_count), _MAX_DECAY_STEPS),
            )
    elif codec.kind == "finite" and not sides:  # `exploration_eps` alone samples each of many actions too rarely
        decay_steps = _DECAY_STEPS_PER_ACTION * max(codec.critic_output_size - _MAX_ACTION_COUNT_WITHOUT_DECAY, 0)
        defaults = replace(defaults, exploration_decay_steps=min(int(decay_steps), _MAX_DECAY_STEPS))
    if not sides:  # between one update per vector step, which learns little per transition, and one per transition
        return replace(defaults, gradient_steps=math.ceil(math.sqrt(env_count)))
    sample_count = _SAMPLES_PER_IMAGE * env_count
    return replace(
        defaults,
        batch_size=max(defaults.batch_size, min(sample_count, _MAX_IMAGE_BATCH_SIZE)),
        gradient_steps=math.ceil(sample_count / _MAX_IMAGE_BATCH_SIZE),
        image_shift=min(min(sides) // _PIXELS_PER_SHIFT, _MAX_IMAGE_SHIFT),
    )


def _get_box_defaults(codec: Any, has_images: bool) -> Defaults:
    return replace(_SCALAR_BOX, learning_rate=3e-4) if has_images else _BOX


def _get_finite_defaults(codec: Any, has_images: bool) -> Defaults:
    if has_images:
        is_small = codec.head_count == 1 and codec.width <= _MAX_CATEGORICAL_ACTION_COUNT
        return _FINITE_FROM_IMAGES if is_small else replace(_FINITE_FROM_IMAGES, n_atoms=0, dueling=0.05)
    weight = math.log(codec.width / _FEW_ACTION_COUNT, _MANY_ACTION_COUNT / _FEW_ACTION_COUNT)
    if not 0 < weight < 1:
        return _FEW_ACTIONS if weight <= 0 else _MANY_ACTIONS
    return Defaults(*(_interpolate(*pair, weight) for pair in zip(astuple(_FEW_ACTIONS), astuple(_MANY_ACTIONS), strict=True)))


def _get_chain_defaults(codec: Any, has_images: bool) -> Defaults:
    if has_images:
        return replace(_FINITE_FROM_IMAGES, n_atoms=0, n_steps=3)
    # A continuous step cuts every trace, and each further step of a return costs a pass over the whole chain.
    n_steps = 1 if codec.continuous_size else max(_CHAIN_POSITIONS_PER_RETURN // codec.head_count, 1)
    return replace(_CHAIN, n_steps=n_steps, use_retrace=not codec.continuous_size)


def _interpolate(start: Any, end: Any, weight: float) -> Any:
    """Geometrically, or linearly towards zero, so that no number of actions is a jump."""
    if start == end:
        return start
    if isinstance(start, tuple):
        return tuple(_interpolate(*pair, weight) for pair in zip(start, end, strict=True))
    value = start * (end / start) ** weight if end else start * (1 - weight)
    return round(value) if isinstance(start, int) else value


_DEFAULTS_BY_KIND = {"box": _get_box_defaults, "finite": _get_finite_defaults, "chain": _get_chain_defaults}
