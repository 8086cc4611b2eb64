"""Every hyperparameter of RAC, declared once with its default, its range, and whether it can change later."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_rac.defaults import Defaults
from sb3_rac.parsing import Choice, Number, parse_automatic, parse_count, parse_flag, parse_fraction, parse_non_negative
from sb3_rac.regularizers import Regularizer, make_regularizer


def _declare(default: Any, parse: Callable[[str, Any], Any] = lambda name, value: value, is_fixed: bool = False) -> Any:
    """:param is_fixed: whether it shapes the networks or replay, so that assigning it to a model is refused."""
    return field(default=default, metadata={"parse": parse, "is_fixed": is_fixed})


def evaluate_schedule(schedule: Schedule, progress_remaining: float) -> float:
    return parse_non_negative(
        "learning_rate", getattr(schedule, "value_schedule", schedule)(progress_remaining)
    )  # before SB3's float()


def _parse_learning_rate(name: str, value: Any) -> float | Schedule:
    if not callable(value):
        return parse_non_negative(name, value)
    evaluate_schedule(value, 1.0)
    return value


def _parse_train_freq(name: str, value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, (list, tuple)) and len(value) == 2 else (value, "step")
    unit = Choice(("step", "episode"))(f"{name} unit", getattr(unit, "value", unit))
    return TrainFreq(parse_count(name, frequency), TrainFrequencyUnit(unit))


def _parse_ent_coef(name: str, value: Any) -> Any:
    is_automatic, number = parse_automatic(name, value)
    if is_automatic and number == 0:
        raise ValueError(f"The initial value of {name} must be greater than 0, but got {value!r}.")
    return value if is_automatic else number


def _parse_fast_update(name: str, value: Any) -> bool | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return parse_flag(name, value)
    except ValueError:
        raise ValueError(f"{name} must be True, False or 'auto', but got {value!r}.") from None


def _parse_seed(name: str, value: Any) -> int | None:
    return None if value is None else Number(high=2**32 - 1, is_integer=True)(name, value)


def _parse_function(name: str, value: Any) -> Any:
    try:
        function = pkgutil.resolve_name(value.strip()) if isinstance(value, str) else value
    except (ValueError, ImportError, AttributeError) as error:
        raise ValueError(f"{name}={value!r} is not the import path of a function: {error}") from error
    if not (function is None or callable(function)):
        raise ValueError(f"{name} must be a function or its import path, but got {value!r}.")
    return function


def _parse_keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a dict, but got {value!r}.")
    return dict(value or {})


@dataclass
class Config:
    """RAC's parameters after `policy` and `env`: SAC's in SAC's order, then its own.

    None selects the value in `defaults.py` for the kind of task, where there is one.
    """

    learning_rate: float | Schedule | None = _declare(None, _parse_learning_rate)
    buffer_size: int = _declare(1_000_000, parse_count, is_fixed=True)
    learning_starts: int | None = _declare(None, Number(is_integer=True))
    batch_size: int | None = _declare(None, parse_count)
    tau: float | None = _declare(None, parse_fraction)
    gamma: float = _declare(0.99, parse_fraction)
    train_freq: int | tuple[int, str] = _declare(1, _parse_train_freq)
    gradient_steps: int | None = _declare(None, Number(low=-1, is_integer=True))
    action_noise: ActionNoise | None = _declare(None)
    replay_buffer_class: type[ReplayBuffer] | None = _declare(None, is_fixed=True)
    replay_buffer_kwargs: dict[str, Any] | None = _declare(None, _parse_keywords, is_fixed=True)
    optimize_memory_usage: bool = _declare(False, parse_flag, is_fixed=True)
    n_steps: int | None = _declare(None, Number(low=1, high=1000, is_integer=True))
    ent_coef: str | float = _declare("auto", _parse_ent_coef)
    """λ, the weight of the bonus. "auto" adapts it, and "auto_0.1" does so starting from 0.1."""
    target_update_interval: int = _declare(1, parse_count)
    target_entropy: str | float = _declare("auto")
    """The Shannon entropy in nats that "auto" aims for. With finite actions, "auto_0.1" is a tenth of log(legal actions)."""
    use_sde: bool = _declare(False, parse_flag, is_fixed=True)
    sde_sample_freq: int = _declare(-1, Number(low=-1, is_integer=True))
    use_sde_at_warmup: bool = _declare(False, parse_flag)
    stats_window_size: int = _declare(100, Number(is_integer=True))
    tensorboard_log: str | None = _declare(None)
    policy_kwargs: dict[str, Any] | None = _declare(None, _parse_keywords, is_fixed=True)
    verbose: int = _declare(0)
    seed: int | None = _declare(None, _parse_seed)
    device: torch.device | str = _declare("auto", is_fixed=True)
    _init_setup_model: bool = True
    _: KW_ONLY
    regularizer: str | Regularizer = _declare("tsallis", lambda name, value: make_regularizer(value))
    """φ: a spec such as "tsallis" or "0.3*cos + exp(q=2)", or a `Regularizer`."""
    policy_delay: int | None = _declare(None, parse_count)
    """Critic updates per actor update."""
    pessimism: float | None = _declare(None, parse_fraction)
    """How the critics are combined: 0 is their mean, 1 their minimum."""
    quiet_actor_target: bool | None = _declare(None, parse_flag)
    """With finite actions, train the actor on the target critics, which are less noisy."""
    actor_widening: float = _declare(8.0, Number(low=1, high=100))
    """With finite actions, compare the actor with its target at this multiple of λ, which keeps it as sparse."""
    exploration_eps: float | None = _declare(None, parse_fraction)
    """With finite actions, the share of training steps that take a uniformly random legal action."""
    exploration_decay_steps: int | None = _declare(None, Number(is_integer=True))
    """With finite actions, that share starts at 1, and falls at a rate that would reach 0 after this many steps."""
    action_resolution: float = _declare(0.1, Number(low=1e-6, high=2))
    """With Box actions, the width of the cell whose probability φ is applied to, on the [−1, 1] scale."""
    image_shift: int | None = _declare(None, Number(high=64, is_integer=True))
    """The largest random shift of the images that the networks train on, in pixels. 0 switches it off."""
    conditional_mask: Callable[[Any, torch.Tensor], torch.Tensor] | str | None = _declare(None, _parse_function)
    """(observations, the choices so far) → the next dimension's legal choices. By default, any such attribute of the env."""
    conservatism: float = _declare(1.0, parse_non_negative)
    """How closely `learn_offline` keeps to the logged actions, as a multiple of the default."""
    fast_update: bool | str = _declare("auto", _parse_fast_update)
    """True compiles the update from the start, False never does, and "auto" does once the run is long enough."""
    precision: str = _declare("float32", Choice(("float32", "bfloat16")))
    """Of the hidden layers' products in the update."""


HYPERPARAMETERS = {each.name: each.metadata for each in fields(Config) if each.metadata}


def parse_hyperparameter(name: str, value: Any, defaults: Defaults) -> Any:
    return HYPERPARAMETERS[name]["parse"](name, getattr(defaults, name, None) if value is None else value)


def declare_signature[Function: Callable[..., None]](constructor: Function) -> Function:
    """Show `Config`'s fields in place of `*args, **kwargs`, for `help` and `inspect.signature`."""
    signature = inspect.signature(constructor)
    parameters = [*list(signature.parameters.values())[:-2], *inspect.signature(Config).parameters.values()]
    constructor.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return constructor
