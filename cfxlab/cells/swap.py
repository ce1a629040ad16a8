"""`swap_cells`: the cell search on one query's feature maps, for callers who have tensors and a head."""

import copy
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfxlab.cells.beam import Beam
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.head import (
    create_logit_head,
    get_float32_device,
    require_independent_rows,
    unwrap_head,
    use_eval_mode,
)
from cfxlab.cells.objective import BonusInputs, CellLoss, select_allowed_pairs
from cfxlab.cells.query import Ask, Level, Outcome, Query
from cfxlab.cells.scoring.engine import Engine, compute_scores
from cfxlab.cells.scoring.query_cells import compute_cosines
from cfxlab.cells.scoring.reuse import acquire_scorer
from cfxlab.cells.scoring.scorers import Scorer, select_scorer
from cfxlab.cells.search import CellSolver
from cfxlab.errors import UserError, require
from cfxlab.utils.devices import use_strict_float32
from cfxlab.utils.transfer import HOST

SOLVERS = {"greedy": Greedy, "screened": Screened, "beam": Beam}
MISSING_MAPS_MESSAGES = {
    "features": "A search needs both query and distractors.",
    "parts": "lambda2 > 0 needs both query_parts and distractor_parts.",
    "aux": "lambda1 > 0 and keep < 1 need both query_aux and distractor_aux.",
}


def swap_cells(
    head: nn.Module,
    query: Tensor,
    distractors: Tensor,
    target: int,
    query_parts: Tensor | None = None,
    distractor_parts: Tensor | None = None,
    query_aux: Tensor | None = None,
    distractor_aux: Tensor | None = None,
    lambda1: float = 0.0,
    lambda2: float = 0.0,
    tau: float = CellLoss.tau,
    keep: float = 1.0,
    solver: str | CellSolver = "greedy",
    max_edits: int | None = None,
) -> Outcome:
    """Copy cells of the distractors' feature maps into the query's until `head` predicts `target`.

    Each step applies the edit with the highest log p(target) + λ₁ · semantic term + λ₂ · parts term. The head, the
    tensors and a solver instance are not modified. Later calls with the same head are faster than the first.

    Args:
        head: A float32 module from feature maps [n, d, h, w] to logits or probabilities [n, classes]. It may return
            them in a tuple, a dict or an object.
        query: [d, h, w] the feature map to explain.
        distractors: [n, d, h, w] the feature maps of images of the target class.
        target: The index of the target class.
        query_parts: [p, h, w] each cell's membership in each part. Required if `lambda2` > 0.
        distractor_parts: [n, p, h, w] the same for the distractors.
        query_aux: [a, h, w] the features of an auxiliary network. Required if `lambda1` > 0 or `keep` < 1.
        distractor_aux: [n, a, h, w] the same for the distractors.
        lambda1: The weight of the semantic term, which rewards cells with similar auxiliary features.
        lambda2: The weight of the parts term, which rewards cells that contain the same part.
        tau: The temperature of the semantic term.
        keep: The fraction of cell pairs that are allowed: those whose auxiliary features are most similar.
        solver: "greedy", "screened", "beam", or an instance. `keep` and `max_edits` apply to a copy of an instance,
            unless they have their default values.
        max_edits: The number of edits after which the search fails, or None for no limit.

    Returns:
        The outcome. Each of its edits is (w · row + column in the query, h · w · distractor + w · row + column).
    """
    # 1. Validate the settings and the maps.
    loss = CellLoss(lambda1, tau, lambda2)
    solver = create_solver(solver, keep, max_edits)
    head = unwrap_head(head)
    device = get_float32_device(head, default=query.device if isinstance(query, Tensor) else HOST)
    maps = _prepare_maps("features", query, distractors, device)
    part_maps = _prepare_maps("parts", query_parts, distractor_parts, HOST, features=maps) if lambda2 else []
    uses_aux = lambda1 or solver.keep < 1
    aux_maps = _prepare_maps("aux", query_aux, distractor_aux, device, features=maps) if uses_aux else []
    query_map = maps[0]
    search_query = Query(lambda: maps, query_map[0].numel(), len(distractors), target)
    bonus_inputs = BonusInputs(
        (search_query.cell_count, search_query.source_count),
        cache(lambda: compute_cosines(aux_maps).cpu().numpy()),
        lambda tolerance, simplify: torch.stack(part_maps).numpy(),
    )
    with torch.no_grad(), use_strict_float32(), use_eval_mode(head):
        pairs = select_allowed_pairs(bonus_inputs, solver.keep)
        # 2. Validate the head on the query. That pass also serves the first request: the score of the unedited state.
        logit_head, logits, log = create_logit_head(head, query_map, target)
        search_query.target = int(target)
        initial_scores = compute_scores(logits.cpu(), torch.tensor([search_query.target]))
        search_query.scores.add(Ask(Level.VERDICT, ()), initial_scores.numpy())

        def create_scorer() -> Scorer:
            require_independent_rows(logit_head, query_map, logits)
            return select_scorer(logit_head, query_map)

        # 3. Search.
        scorer_context = acquire_scorer(
            head, logit_head, query_map, logits=logits, log=log, create_scorer=create_scorer
        )
        with scorer_context as (scorer, base):
            engine = Engine(logit_head, query_map, scorer)
            table = engine.create_table(bonus_inputs, pairs, loss)
            return engine.run([(search_query, solver.search(table))], [base])[0]


def create_solver(solver: str | CellSolver, keep: float, max_edits: int | None) -> CellSolver:
    """Return a solver with `keep` and `max_edits` applied.

    Args:
        solver: A key of `SOLVERS`, or an instance. An instance is never modified: the settings apply to a copy.
        keep: The fraction of cell pairs that are allowed. 1 leaves an instance's value unchanged.
        max_edits: The maximum number of edits. None leaves an instance's value unchanged.
    """
    if isinstance(solver, str) and solver in SOLVERS:
        return SOLVERS[solver](keep=keep, max_edits=max_edits)
    if isinstance(solver, str | type) or not (hasattr(solver, "search") and hasattr(solver, "keep")):
        raise UserError(
            f"solver must be one of {', '.join(SOLVERS)}, or an instance with `search` and `keep`, but is {solver!r}."
        )

    Greedy(keep=keep, max_edits=max_edits)  # validates both values
    overrides: dict[str, Any] = {} if keep == 1 else {"keep": keep}
    if max_edits is not None:
        require(
            hasattr(solver, "max_edits"),
            f"{type(solver).__name__} has no `max_edits` attribute, so it cannot stop at max_edits={max_edits}. "
            "Omit max_edits, or use a solver that has it.",
        )
        overrides["max_edits"] = max_edits
    if not overrides:
        return solver
    if is_dataclass(solver) and overrides.keys() <= {field.name for field in fields(solver)}:
        return replace(solver, **overrides)  # type: ignore[type-var]
    solver_copy = copy.copy(solver)
    vars(solver_copy).update(overrides)
    return solver_copy


def _prepare_maps(
    name: str,
    query: Tensor | None,
    distractors: Tensor | None,
    device: torch.device,
    *,
    features: list[Tensor] | None = None,
) -> list[Tensor]:
    """Validate one type of map, and return the query's [c, h, w] and then each distractor's, as float32 on `device`.

    `name` is a key of `MISSING_MAPS_MESSAGES`. The maps' grid and count must match those of any `features`.
    """
    if query is None or distractors is None:
        raise UserError(MISSING_MAPS_MESSAGES[name])
    query, distractors = (torch.as_tensor(maps).detach().to(device, torch.float32) for maps in (query, distractors))
    shapes = f"{list(query.shape)} and {list(distractors.shape)}"
    arguments = f"query_{name} and distractor_{name}" if features else "query and distractors"
    require(
        query.ndim == 3 and distractors.shape[1:] == query.shape and distractors.numel(),
        f"{arguments} must be [c, h, w] and [n, c, h, w] with n ≥ 1, but are {shapes}.",
    )
    if features:
        grid = list(features[0].shape[1:])
        require(
            list(query.shape[1:]) == grid and len(distractors) == len(features) - 1,
            f"{arguments}, {shapes}, do not match the features' grid {grid} and n={len(features) - 1}.",
        )
    require(np.isfinite(float(query.sum() + distractors.sum())), f"{arguments} must not contain NaN or infinity.")
    return [query, *distractors.contiguous(memory_format=torch.channels_last)]  # so that each cell is contiguous
