"""Run many cell searches concurrently, and batch their score requests.

A search is a coroutine for one query. It yields an `Ask` (see `cells/query.py`) for the scores of edits in a state,
where an edit overwrites one query cell with a distractor cell and a state is the edits made so far. The engine works in
rounds:

1. It advances every search while the query's score cache can serve its requests. When a search ends, the next starts.
2. It computes the missing scores of all searches in batches on the device, and caches them. On an accelerator, a search
   can instead yield a `BestEditRequest`, whose scores stay on the device (see `selection.py`).

The logits of edited maps come from a scorer (`scorers.py`), which first computes a base for each state, such as its
activations, and then the change that each edit causes. A source is a distractor cell, and a pair is an edit as a flat
index: query cell · source_count + source.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cfxlab.cells.objective import BonusInputs, CellLoss
from cfxlab.cells.query import Ask, Level, Outcome, Query, SearchCoroutine, State
from cfxlab.cells.scoring.bases import BaseCache
from cfxlab.cells.scoring.query_cells import QueryCells, create_edited_maps
from cfxlab.cells.scoring.scorers import Base, Scorer, select_scorer
from cfxlab.cells.scoring.selection import select_best_edits
from cfxlab.cells.search import BestEditRequest, EditTable, RecheckPolicy
from cfxlab.inference.scheduler import Deferred
from cfxlab.models.graph.kernels import use_fast_kernels
from cfxlab.utils.batching import get_batch_policy, run_in_batches
from cfxlab.utils.devices import enable_heap_reuse, use_strict_float32
from cfxlab.utils.transfer import download, upload

NAN_REASON = "the model gave NaN"  # the `Outcome.reason` of a search with a NaN score; it is stored in records


@dataclass(eq=False)
class ActiveSearch:
    """A search in progress, with its tensors on the device.

    Attributes:
        query: Its query.
        coroutine: The solver's coroutine.
        request: The request that it is waiting on, or None before it starts.
        response: The response to a `BestEditRequest`, or None if a score was NaN.
        bases: The latest state and its base, keyed by whether the base is in low precision.
        table: The pairs and bonuses of the table that its `BestEditRequest`s refer to.
        log_odds: The log-odds of the candidates of the latest such request, keyed by its state.
    """

    query: Query
    coroutine: SearchCoroutine[Outcome]
    request: Ask | BestEditRequest | None = None
    response: Any = None
    bases: dict[bool, tuple[State, Base]] = field(default_factory=dict)
    table: tuple[Tensor, Tensor] | None = None
    log_odds: dict[State, Tensor] = field(default_factory=dict)

    @cached_property
    def cells(self) -> QueryCells:
        """The query's feature vectors, which are loaded on its first cache miss."""
        return QueryCells(self.query)


type PendingRequest = tuple[ActiveSearch, Ask]


def compute_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute each row's log-odds and logit margin of its target.

    Column 1 equals `inference.search_network.compute_logit_margin`. It is fused here, so that the search's inner loop
    needs one gather and one scatter for both columns.

    Args:
        logits: [n, classes].
        targets: [n] class indices.

    Returns:
        [n, 2] the log-odds and the logit margins.
    """
    target_logits = logits.gather(1, targets[:, None])
    other_logits = logits.scatter(1, targets[:, None], -torch.inf)
    return target_logits - torch.stack([other_logits.logsumexp(1), other_logits.amax(1)], dim=1)


class Engine:
    """The scheduler of the cell searches for one head.

    Args:
        head: Maps feature maps [n, d, h, w] to logits [n, classes], in evaluation mode.
        example: A feature map [d, h, w] on the head's device.
        scorer: The scorer to use. The default is the fastest that supports the head.

    Attributes:
        base_cache: The bases of states that more than one search has scored. It is empty until the caller resizes it.
    """

    def __init__(self, head: nn.Module, example: Tensor, scorer: Scorer | None = None) -> None:
        enable_heap_reuse()
        self.head = head
        self.device = example.device
        with use_strict_float32():
            self.scorer = scorer or select_scorer(head, example)
        self.base_cache = BaseCache()
        self.weight_count = sum(weight.numel() for weight in head.parameters())
        self.policy = get_batch_policy(self.device)
        self.max_batch_cell_count = self.policy.work_bytes // (torch.float32.itemsize * len(example))

    def create_table(self, inputs: BonusInputs, pairs: np.ndarray, loss: CellLoss) -> EditTable:
        """Create the table that a solver searches.

        Args:
            inputs: The inputs of `loss` for one query.
            pairs: [edits] the allowed pairs, ascending.
            loss: Computes the bonus of each edit.
        """
        return EditTable(
            inputs.shape,
            pairs,
            loss.bonus(inputs).ravel()[pairs],
            self.scorer.is_dense,
            self.weight_count,
            self.policy.max_exhaustive_cost,
            selects_on_device=self.device.type != "cpu",
        )

    @torch.no_grad()
    def run(
        self,
        searches: Sequence[tuple[Query, SearchCoroutine[Outcome]]],
        initial_bases: Sequence[Base] = (),
        max_concurrent: int | None = None,
    ) -> list[Outcome]:
        """Run each search to completion, and return the outcomes in the same order.

        Args:
            searches: Each query with its solver's coroutine.
            initial_bases: The scorer's float32 bases of the unedited queries, if the caller already has them.
            max_concurrent: The maximum number of searches that wait for scores, which bounds memory, or None.
        """
        outcomes: dict[int, Outcome] = {}
        unfinished = {index: ActiveSearch(*search) for index, search in enumerate(searches)}
        for search, base in zip(unfinished.values(), initial_bases, strict=False):
            search.bases[False] = (), base

        while unfinished:
            # 1. Advance each search to its next cache miss, or to its end.
            pending: dict[Level | RecheckPolicy, list[PendingRequest]] = defaultdict(list)
            states_in_use: dict[Query, list[State]] = {}
            for index, search in list(unfinished.items()):  # started searches come first
                if sum(map(len, pending.values())) == max_concurrent:
                    break
                query_states = states_in_use.setdefault(search.query, [])
                try:
                    request = self._advance_search(search)
                except StopIteration as stop:
                    outcomes[index] = stop.value
                    del unfinished[index]
                    continue
                batch_key = search.request.policy if isinstance(search.request, BestEditRequest) else request.level
                pending[batch_key].append((search, request))
                query_states.append(request.state)
            # 2. Trim the score caches, and compute the missing scores.
            for query, states in states_in_use.items():
                query.scores.trim(in_use=states)
            with use_strict_float32():
                self._process_requests(pending)
        return [outcomes[index] for index in range(len(searches))]

    def _advance_search(self, search: ActiveSearch) -> Ask:
        """Serve `search` from its score cache until a miss, and return a request for the missing scores.

        Raises:
            StopIteration: With the outcome, when the search ends.
        """
        score_cache = search.query.scores
        fastest_level = Level.ROUGH if self.scorer.has_low_precision else Level.EXACT
        request = search.request
        if request is None:
            request = next(search.coroutine)
        elif isinstance(request, BestEditRequest):
            if search.response is None:
                raise StopIteration(Outcome([], False, [], NAN_REASON))
            request = search.coroutine.send(search.response)
        while True:
            search.request = request
            if isinstance(request, BestEditRequest):
                return Ask(fastest_level, request.state, request.table.pairs[request.indices])
            score_request = request._replace(level=fastest_level) if request.level is Level.ROUGH else request
            scores, missing_pairs = score_cache.find(score_request)
            if scores is None:
                return score_request._replace(pairs=missing_pairs)
            if score_cache.has_nan and np.isnan(scores).any():
                raise StopIteration(Outcome([], False, [], NAN_REASON))
            request = search.coroutine.send(scores.astype(float))

    def _process_requests(self, pending: dict[Level | RecheckPolicy, list[PendingRequest]]) -> None:
        """Queue the work for all `pending` requests, synchronize once, and deliver the results to the searches."""
        jobs = [
            self._queue_scoring(key, batch) if isinstance(key, Level) else self._queue_selection(key, batch)
            for key, requests in pending.items()
            for batch in self._batch_requests(requests)
        ]
        arrays = iter(download(*(tensor for job in jobs for tensor in job.tensors)))
        for job in jobs:
            job.finish(*islice(arrays, len(job.tensors)))

    def _batch_requests(self, requests: list[PendingRequest]) -> Iterator[list[PendingRequest]]:
        """Split `requests` into batches whose query cells and distractor cells fit in `max_batch_cell_count`."""
        batch: list[PendingRequest] = []
        batch_cell_count = 0
        for search, request in requests:
            cell_count = search.query.cell_count
            if request.level is not Level.SLOPE:  # whose distractor cells are gathered for one request at a time
                cell_count += min(len(request.pairs), search.query.source_count)
            if batch and batch_cell_count + cell_count > self.max_batch_cell_count:
                yield batch
                batch = []
                batch_cell_count = 0
            batch.append((search, request))
            batch_cell_count += cell_count
        yield batch

    def _queue_scoring(self, level: Level, batch: list[PendingRequest]) -> Deferred[None]:
        """Queue the scores for a `batch` of requests of one `level`. Finishing the job adds them to the caches."""
        if level is Level.VERDICT:
            scores = self._score_maps(self._create_edited_maps(batch), self._upload_targets(batch))
        elif level is Level.NORM:
            vectors, vector_indices = self._gather_source_vectors(batch)
            rows = upload(np.concatenate(vector_indices), self.device)
            scores = vectors.norm(dim=1, keepdim=True)[rows].expand(-1, 2)
        elif level is Level.SLOPE:
            scores = self._estimate_from_gradient(batch)
        else:
            scores = self._score_edits(batch)

        def cache_scores(values: np.ndarray) -> list[None]:
            offsets = np.cumsum([0, *(len(request.pairs) for _, request in batch)])
            for (search, request), (start, end) in zip(batch, pairwise(offsets), strict=True):
                search.query.scores.add(request, values[start:end])
            return []

        return Deferred([scores], cache_scores)

    def _queue_selection(self, policy: RecheckPolicy, batch: list[PendingRequest]) -> Deferred[None]:
        """Queue a `batch` of `BestEditRequest`s. Their scores and bonuses stay on the device."""
        selection_requests: list[BestEditRequest] = [search.request for search, _ in batch]  # type: ignore[misc]
        if unscored := [(search, request) for search, request in batch if request.state not in search.log_odds]:
            log_odds_by_request = self._score_edits(unscored)[:, 0].split([len(item.pairs) for _, item in unscored])
            for (search, request), log_odds in zip(unscored, log_odds_by_request, strict=True):
                search.log_odds = {request.state: log_odds}
        pairs = []
        bonuses = []
        for (search, _), (table, _, indices, _) in zip(batch, selection_requests, strict=True):
            if search.table is None:  # shift the largest bonus to 0, where float32 resolves log p best
                bonus = (table.bonus - table.bonus.max()).astype(np.float32)
                search.table = upload(table.pairs.astype(np.int64), self.device), upload(bonus, self.device)
            device_indices = upload(indices, self.device)
            pairs.append(search.table[0][device_indices])
            bonuses.append(search.table[1][device_indices])

        winners = select_best_edits(
            pad_sequence([search.log_odds[request.state] for search, request in batch], batch_first=True),
            pad_sequence(bonuses, batch_first=True, padding_value=-torch.inf),
            upload(np.array([[len(request.indices)] for request in selection_requests]), self.device),
            lambda columns: self._score_pairs(batch, pad_sequence(pairs, batch_first=True).gather(1, columns)),
            policy if self.scorer.has_low_precision else None,
        )

        def set_responses(*arrays: np.ndarray) -> list[None]:
            rows = zip(batch, selection_requests, *(array.tolist() for array in arrays), strict=True)
            for (search, _), request, column, scores, is_conclusive, has_nan in rows:
                search.response = None if has_nan else (int(request.indices[column]), scores, is_conclusive)
            return []

        return Deferred(winners, set_responses)

    def _score_pairs(self, batch: Sequence[PendingRequest], pairs: Tensor) -> Tensor:
        """Return the original head's scores [n, k, 2] for the edits `pairs` [n, k], which are on the device."""
        source_counts = upload(np.array([search.query.source_count for search, _ in batch]), self.device)[:, None]
        sources = pairs % source_counts
        vectors = torch.cat([search.cells.blocks[0][row] for (search, _), row in zip(batch, sources, strict=True)])
        state_maps = self._create_edited_maps(batch).permute(0, 2, 3, 1)
        request_indices = torch.arange(pairs.numel(), device=self.device) // pairs.shape[1]
        targets = self._upload_targets(batch)
        scores = []
        edit_tensors = request_indices, (pairs // source_counts).flatten(), vectors
        chunks = [tensor.split(self.policy.head_input_count) for tensor in edit_tensors]
        for rows, cells, values in zip(*chunks, strict=True):
            maps = state_maps[rows]
            maps.flatten(1, 2)[torch.arange(len(rows), device=self.device), cells] = values
            scores.append(self._score_maps(maps.permute(0, 3, 1, 2), targets[rows]))
        return torch.cat(scores).unflatten(0, pairs.shape)

    def _score_maps(self, maps: Tensor, targets: Tensor) -> Tensor:
        """Return the original head's scores [n, 2] for complete `maps` [n, d, h, w]."""
        logits = run_in_batches(lambda batch: self._run_head(batch.contiguous()), maps, self.policy.head_input_count)
        return compute_scores(logits, targets)

    def _score_edits(self, batch: Sequence[PendingRequest]) -> Tensor:
        """Return the scorer's scores [edits, 2] for a `batch` of `EXACT` requests, or of `ROUGH` requests."""
        low_precision = batch[0][1].level is Level.ROUGH
        low_precision_bases = low_precision and not self.scorer.is_dense  # a dense first layer always runs in float32
        joined_bases = self.scorer.join_bases(self._get_bases(batch, low_precision_bases))
        targets = self._upload_targets(batch)
        vectors, vector_indices_by_request = self._gather_source_vectors(batch)

        # For each edit: the index of its request, the query cell that it overwrites, and its row in `vectors`.
        request_indices = np.repeat(np.arange(len(batch)), [len(request.pairs) for _, request in batch])
        cells = np.concatenate([request.pairs // search.query.source_count for search, request in batch])
        vector_indices = np.concatenate(vector_indices_by_request)
        scores = vectors.new_empty(len(cells), 2)
        for chunk in self.scorer.split_edits(request_indices, cells, low_precision):
            rows, vector_rows, target_rows = upload(
                np.stack([chunk, vector_indices[chunk], request_indices[chunk]]), self.device
            )
            logits = self.scorer.compute_logits(
                joined_bases, request_indices[chunk], cells[chunk], vectors.index_select(0, vector_rows), low_precision
            )
            scores[rows] = compute_scores(logits.float(), targets[target_rows])
        return scores

    def _estimate_from_gradient(self, batch: Sequence[PendingRequest]) -> Tensor:
        """Return first-order estimates [edits, 1] of the log-odds.

        With g the gradient of the log-odds, writing d_j over x_i adds approximately g_i · (d_j − x_i).
        """
        layers = self.scorer.quantized_layers
        with torch.inference_mode(False), torch.enable_grad():
            targets = self._upload_targets(batch)
            maps = self._create_edited_maps(batch).contiguous().requires_grad_()
            with layers.create_mode() if layers else use_fast_kernels(self.device):
                weights = self._differentiable_weights
                head = partial(torch.func.functional_call, self.head, weights) if weights else self.head
                logits = head(maps.clone())  # the head may overwrite its input
            log_odds = compute_scores(logits, targets)[:, 0]
            (gradients,) = torch.autograd.grad(log_odds.sum(), maps)
        if layers:  # an error in the state's own score would shift all its estimates; the search needs the base next
            exact_logits = torch.cat([base["logits"] for base in self._get_bases(batch, low_precision=False)])
            log_odds = compute_scores(exact_logits, targets)[:, 0]
        estimates = []
        for (search, request), gradient, cells, score in zip(
            batch, gradients.flatten(2), maps.detach().flatten(2), log_odds.detach(), strict=True
        ):
            vectors, (vector_indices,) = self._gather_source_vectors([(search, request)])
            changes = gradient.T @ vectors.T - (gradient * cells).sum(0)[:, None]  # [query cells, vectors]
            flat_indices = request.pairs // search.query.source_count * len(vectors) + vector_indices
            estimates.append(score + changes.flatten().index_select(0, upload(flat_indices, self.device))[:, None])
        return torch.cat(estimates)

    def _get_bases(self, batch: Sequence[PendingRequest], low_precision: bool) -> list[Base]:
        """Return the base of each request's state. A search requests one state repeatedly, so it keeps its latest."""
        cached_bases: list[Base | None] = []
        for search, request in batch:
            latest_state, base = search.bases.get(low_precision, (None, None))
            if latest_state != request.state:
                base = self.base_cache.get(search.query, request.state, low_precision)
            cached_bases.append(base)
        missing = [pending for pending, base in zip(batch, cached_bases, strict=True) if base is None]
        new_bases = iter(self.scorer.compute_bases(self._create_edited_maps(missing), low_precision) if missing else [])
        bases = [next(new_bases) if base is None else base for base in cached_bases]
        # Where low-precision bases exist, the float32 ones are twice as large and rarely reused.
        is_cacheable = low_precision or self.scorer.is_dense or not self.scorer.has_low_precision
        for (search, request), base, cached_base in zip(batch, bases, cached_bases, strict=True):
            search.bases[low_precision] = request.state, base
            # Many states are scored only once, so a base is cached only when it is recomputed.
            if is_cacheable and cached_base is None and (request.level, request.state) in search.query.scores.entries:
                self.base_cache.put(search.query, request.state, low_precision, base)
        return bases

    @cached_property
    def _differentiable_weights(self) -> dict[str, Tensor]:
        """Copies of the head's tensors that were created under `inference_mode`, which autograd cannot use."""
        tensors = chain(self.head.named_parameters(), self.head.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in tensors if tensor.is_inference()}

    def _run_head(self, maps: Tensor) -> Tensor:
        """Return the original head's logits for complete `maps`."""
        with use_fast_kernels(self.device):
            return self.head(maps)

    def _create_edited_maps(self, batch: Sequence[PendingRequest]) -> Tensor:
        """Return each request's query with its state's edits applied, as [n, d, h, w] with channels last in memory."""
        return create_edited_maps([(search.cells, request.state) for search, request in batch])

    def _gather_source_vectors(self, batch: Sequence[PendingRequest]) -> tuple[Tensor, list[np.ndarray]]:
        """Return the distinct distractor cells [m, d] of each request, and for each request, the rows of its pairs."""
        vectors: list[Tensor] = []
        vector_indices = []
        offset = 0
        for search, request in batch:
            sources = request.pairs % search.query.source_count
            is_used = np.bincount(sources, minlength=search.query.source_count) > 0
            vectors += search.cells.gather_sources(is_used.nonzero()[0])
            vector_indices.append(offset + (is_used.cumsum() - 1)[sources])
            offset += int(is_used.sum())
        return torch.cat(vectors), vector_indices

    def _upload_targets(self, batch: Sequence[PendingRequest]) -> Tensor:
        return upload(np.array([search.query.target for search, _ in batch]), self.device)
