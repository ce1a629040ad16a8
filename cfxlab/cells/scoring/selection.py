"""Select the best edit on an accelerator, so that only the winner is copied to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.cells.search import RecheckPolicy


class Winners(NamedTuple):
    """The best edit of each of n queries.

    Attributes:
        columns: [n] its column among the candidates.
        scores: [n, 2] its log-odds and logit margin, from the original head in float32.
        is_conclusive: [n] false if an edit that was not rechecked could still be better.
        has_nan: [n] whether any score is NaN.
    """

    columns: Tensor
    scores: Tensor
    is_conclusive: Tensor
    has_nan: Tensor


def select_best_edits(
    log_odds: Tensor,
    bonuses: Tensor,
    counts: Tensor,
    score_exactly: Callable[[Tensor], Tensor],
    policy: RecheckPolicy | None,
) -> Winners:
    """Return the candidate with the highest log p + bonus for each query. Ties go to the lowest column.

    Args:
        log_odds: [n, candidates] the target's log-odds after each edit.
        bonuses: [n, candidates], with −∞ in the trailing columns that pad a row.
        counts: [n, 1] the number of columns before that padding.
        score_exactly: Maps columns [n, k] to their scores [n, k, 2] from the original head.
        policy: Which edits to recheck, as in `rescore_exactly`, or None if `log_odds` are already exact.
    """
    totals = F.logsigmoid(log_odds) + bonuses
    has_nan = log_odds.isnan().any(1)
    if policy is None:
        columns = totals.argmax(1, keepdim=True)
        scores = score_exactly(columns)[:, 0]
        return Winners(columns[:, 0], scores, torch.ones_like(has_nan), has_nan | scores.isnan().any(1))

    sampled_columns = torch.arange(policy.sample_count, device=counts.device) * counts // max(1, policy.sample_count)
    top_columns = totals.topk(min(policy.top_count, totals.shape[1])).indices
    checked_columns = torch.cat([top_columns, sampled_columns], dim=1).minimum(counts - 1).sort(dim=1).values
    scores = score_exactly(checked_columns)
    best_totals, winners = (F.logsigmoid(scores[..., 0]) + bonuses.gather(1, checked_columns)).max(1, keepdim=True)

    errors = scores[..., 0] - log_odds.gather(1, checked_columns)
    error_std, error_mean = torch.std_mean(errors, dim=1, correction=0, keepdim=True)
    upper_bounds = F.logsigmoid(log_odds + error_mean + policy.std_multiplier * error_std) + bonuses
    upper_bounds.scatter_(1, checked_columns, -torch.inf)
    return Winners(
        checked_columns.gather(1, winners)[:, 0],
        scores.take_along_dim(winners[..., None], 1)[:, 0],
        (upper_bounds < best_totals).all(1) | (counts[:, 0] <= policy.top_count),
        has_nan | scores.isnan().flatten(1).any(1),
    )
