"""The frequency of the least probable finite actions in a log, which sets the weight of the offline penalty."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from sb3_rac.networks.actors import Actor
from sb3_rac.replay.batch import Batch

_FIT_STEP_COUNT, _LEARNING_RATE, _EVALUATION_BATCH_COUNT = 300, 2e-3, 32
_UNLIKELY_SHARE = 0.25
_FULL_COVERAGE = 0.2
_ZERO_COVERAGE_PENALTY, _FULL_COVERAGE_PENALTY = 0.008, 0.0003
_SHORT_HORIZON, _LONG_HORIZON = 16, 100


def compute_penalty_share(coverage: float, continuation_probability: float) -> float:
    """The weight of the critics' offline penalty, as a share of the largest return.

    It must outweigh the errors of Q, which are large where other actions were never tried, and compound over the horizon.

    :param continuation_probability: γ times the share of transitions that do not terminate.
    """
    horizon = max(1 / max(1 - continuation_probability, 1 / _LONG_HORIZON), _SHORT_HORIZON)
    share = _ZERO_COVERAGE_PENALTY * (_FULL_COVERAGE_PENALTY / _ZERO_COVERAGE_PENALTY) ** min(coverage / _FULL_COVERAGE, 1)
    return share * (horizon / _SHORT_HORIZON) ** 2


def estimate_coverage(actor: Actor, sample_batch: Callable[[], Batch]) -> float:
    """The frequency of the least likely state-action pairs, relative to uniform: about ε for an ε-greedy log.

    `actor` serves as the classifier that ranks the pairs, and is restored afterwards.
    """
    state = copy.deepcopy(actor.state_dict())
    try:
        _fit_classifier(actor, sample_batch)
        with torch.no_grad():
            counts = [_count_unlikely_pairs(*_classify(actor, sample_batch())) for _ in range(_EVALUATION_BATCH_COUNT)]
    finally:
        actor.load_state_dict(state)
        actor.zero_grad()
    logged_count, uniform_count = torch.stack(counts).sum(0).tolist()
    return logged_count / max(uniform_count, 1)


def _fit_classifier(actor: Actor, sample_batch: Callable[[], Batch]) -> None:
    for parameter in actor.output_layer.parameters():  # trained logits are Q/λ, which would saturate the softmax
        parameter.detach().zero_()
    optimizer = torch.optim.Adam(actor.parameters(), _LEARNING_RATE, fused=True)
    for _ in range(_FIT_STEP_COUNT):
        log_probabilities, indices = _classify(actor, sample_batch())
        optimizer.zero_grad()
        log_probabilities.flatten(1).gather(1, indices).mean().neg().backward()
        optimizer.step()


def _classify(actor: Actor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The (batch, heads, width) log-probabilities, and the (batch, heads) flat indices of the logged choices."""
    (logits, *_), legal = actor.evaluate(batch.observations, actions=batch.actions)
    logits = logits if legal is None else torch.where(legal, logits, -math.inf)
    return logits.log_softmax(2), actor.codec.to_output_indices(batch.actions)


def _count_unlikely_pairs(log_probabilities: Tensor, indices: Tensor) -> Tensor:
    """How many of the least likely legal pairs were logged, and how many a uniform policy would have logged."""
    legal = log_probabilities.isfinite()
    uniform = (legal / legal.sum(2, keepdim=True))[legal]
    is_logged = torch.zeros_like(legal).flatten(1).scatter(1, indices, True).view_as(legal)[legal]
    unlikely = (log_probabilities[legal] - uniform.log()).topk(int(len(uniform) * _UNLIKELY_SHARE), largest=False).indices
    return torch.stack([is_logged[unlikely].sum(), uniform[unlikely].sum()])
