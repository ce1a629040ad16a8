"""The cell-swap method, from images to records.

The classifier is split into a trunk, which returns a grid of feature vectors (cells), and a head. Each query is paired
with distractors, which are images of the target class. A solver then applies edits, each of which overwrites a query
cell with a distractor cell, until the head predicts the target. The loss may reward cells that are similar in an
auxiliary network (`lambda1`), or that contain the same part of the object (`lambda2`).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from cfxlab.cells.composite import Compositor, get_cell_box, locate_source_cell, scale_image
from cfxlab.cells.declaration import CELL_SWAPS, PUBLISHED_METRICS
from cfxlab.cells.metrics import Swap, get_edit_parts
from cfxlab.cells.objective import select_allowed_pairs
from cfxlab.cells.pairings import Pairing, PairingStore
from cfxlab.cells.query import Outcome, SearchCoroutine
from cfxlab.cells.records import CellSwapRecord
from cfxlab.cells.scoring.engine import NAN_REASON
from cfxlab.cells.search import EditTable
from cfxlab.cells.split import SplitClassifier
from cfxlab.cells.visualization import EditParts, render_swap_card
from cfxlab.core.method import QueryMethod
from cfxlab.core.metrics import Measures
from cfxlab.core.records import ReadFile, Result, round_box
from cfxlab.core.reference_index import ReferenceIndex, predict_classes
from cfxlab.core.settings import ExampleSettings
from cfxlab.core.targets import Request
from cfxlab.data.base import Sample
from cfxlab.data.images.preprocess import clip_box
from cfxlab.inference.predictor import Predictor
from cfxlab.report.card import Card
from cfxlab.utils.batching import get_batch_policy
from cfxlab.utils.cache import Arrays, compute_hash, create_entry_key
from cfxlab.utils.workers import prefetch

MAX_BATCH_SIZE_FACTOR = 8  # the limit of `batch_size`, as a multiple of `max_concurrent_searches`
LARGE_HEAD_SEARCH_FACTOR = 4  # the most by which a large head multiplies `max_concurrent_searches`
MIN_LARGE_HEAD_WEIGHTS = 1 << 25  # more than a processor's cache holds
PROBABILITY_DECIMALS = 4  # in records


class CellSwapMethod(QueryMethod[ExampleSettings, CellSwapRecord]):
    """Copy feature cells from images of the target class into the query's map until the prediction flips."""

    declaration = CELL_SWAPS
    memory_advice = "Lower distractors, or name a later layer in model.cut."

    def build(self) -> None:
        """Cut the classifier. An image's features are computed only when a query needs them."""
        settings = self.settings
        runtime = self.runtime

        def load_networks() -> tuple[PairingStore, ReferenceIndex]:
            split = SplitClassifier(
                self.load_model(), self.dataset, runtime.store, runtime.device, max_distractors=settings.distractors
            )
            pairings = PairingStore(split, lambda: runtime.build(settings.aux), runtime)
            predict = partial(predict_classes, split.predictor)
            return pairings, ReferenceIndex(self.dataset, split.classifier.classes, predict)

        sources = [CellSwapMethod, settings.model, settings.aux, runtime.is_sweep]
        self.pairings, self.examples = runtime.reuse("networks", sources, load_networks)
        self.split = self.pairings.split
        self.classifier = self.split.classifier
        self.uses_aux = bool(getattr(settings.loss, "lambda1", 0)) or settings.solver.keep < 1
        if self.uses_aux:
            self.fingerprints["aux"] = self.pairings.aux.fingerprint
        self.targets = self.examples.create_target_selector(settings.target, settings.pool)

        pair_count = math.prod(self.split.grid) ** 2 * settings.distractors
        policy = get_batch_policy(runtime.device)
        search_count = int(np.clip(policy.cell_pair_count // pair_count, 1, policy.max_cell_query_count))
        min_batch_size = search_count
        # A large head reads all its weights in every round, also for the last few searches of a batch.
        weight_count = sum(weight.numel() for weight in self.split.head.parameters())
        if getattr(settings.solver, "has_small_rounds", False) and weight_count >= MIN_LARGE_HEAD_WEIGHTS:
            min_batch_size *= MAX_BATCH_SIZE_FACTOR
            # A search's memory is proportional to its allowed pairs.
            search_count *= min(int(1 / settings.solver.keep), LARGE_HEAD_SEARCH_FACTOR)
        self.max_concurrent_searches = search_count
        # In a study's later trials most scores are cached, so it takes more queries to fill the engine's batches.
        factor = min(self.pairings.capacity // search_count, MAX_BATCH_SIZE_FACTOR)
        self.batch_size = max(min_batch_size, search_count * factor)

    @property
    def predictor(self) -> Predictor:
        """The logits of the head on the cached features."""
        return self.split.predictor

    def requests(self, samples: Sequence[Sample]) -> list[Request]:
        """Create the requests for `samples`, and reject samples that lack the keypoints that the loss needs."""
        if getattr(self.settings.loss, "lambda2", 0):
            self.require_keypoints(samples)
        return super().requests(samples)

    def explain(self, requests: Sequence[Request]) -> list[Result[CellSwapRecord]]:
        """Run the searches of all `requests` concurrently, and return their records."""
        pairings = self.create_pairings(requests)
        if self.uses_aux:
            self.pairings.compute_similarities(pairings)
        searches = [(pairing.query, self._search_pairing(pairing)) for pairing in pairings]
        outcomes = self.pairings.engine.run(searches, max_concurrent=self.max_concurrent_searches)

        # The first composite that a metric requests loads the images of the whole batch.
        edited_queries = [(pairing.samples, outcome.edits) for pairing, outcome in zip(pairings, outcomes, strict=True)]
        get_compositors = cache(partial(self._create_compositors, edited_queries))

        def get_compositor(index: int) -> Compositor:
            return get_compositors()[index]

        swaps = [
            self._create_swap(request, pairing, outcome, partial(get_compositor, index))
            for index, (request, pairing, outcome) in enumerate(zip(requests, pairings, outcomes, strict=True))
        ]
        batch_measures = self.measure(swaps, len(swaps))
        for pairing in pairings:
            self.pairings.put(pairing)
        return [
            Result(self._create_record(request, pairing, outcome, measures))
            for request, pairing, outcome, measures in zip(requests, pairings, outcomes, batch_measures, strict=True)
        ]

    def create_pairings(self, requests: Sequence[Request]) -> list[Pairing]:
        """Pair each query with distractors drawn from its target class."""
        settings = self.settings
        queries = [(request.sample, request.target) for request in requests]
        draws = self.examples.draw_many(queries, count=settings.distractors, pool=settings.pool, seed=settings.seed)
        return [
            self.pairings.get([sample, *distractors], target)
            for (sample, target), distractors in zip(queries, draws, strict=True)
        ]

    def card(self, record: CellSwapRecord, sample: Sample, read: ReadFile) -> Card:
        """Render the annotated images of `record` and `sample`, and their composite with the model's prediction on it.

        `read` is unused, since a cell swap writes no files.
        """
        return self.defer_card(record, sample, read)()

    def defer_card(self, record: CellSwapRecord, sample: Sample, read: ReadFile) -> Callable[[], Card]:
        """Load the images now, and render the composite only if the card is used. The arguments are as in `card`."""
        samples = [sample, *map(self.examples.get_sample, record.distractors or [])]
        (compositor,) = self._create_compositors([(samples, record.edits)])
        return partial(render_swap_card, record, compositor, self.classifier)

    def summary(self, records: Sequence[CellSwapRecord], read: ReadFile) -> dict[str, Any]:
        """Return the run's metrics, with None for the papers' metrics that could not be measured."""
        return dict.fromkeys(metric.name for metric in PUBLISHED_METRICS) | super().summary(records, read)

    def _search_pairing(self, pairing: Pairing) -> SearchCoroutine[Outcome]:
        """Run the solver on `pairing`. The table is created lazily, so it takes memory only during the search."""
        return (yield from self.settings.solver.search(self._create_table(pairing)))

    def _create_table(self, pairing: Pairing) -> EditTable:
        """Create the table of the allowed edits and their bonuses."""
        bonus_inputs = self.pairings.create_bonus_inputs(pairing)
        keep = self.settings.solver.keep
        if (pairs := pairing.allowed_pairs.get(keep)) is None:
            pairs = select_allowed_pairs(bonus_inputs, keep)
        if keep < 1:  # the unfiltered pairs are cheap to recompute and large to cache
            pairing.allowed_pairs[keep] = pairs
        table = self.pairings.engine.create_table(bonus_inputs, pairs, self.settings.loss)
        return replace(table, notes=pairing.notes.setdefault(keep, {}))

    def _create_swap(
        self, request: Request, pairing: Pairing, outcome: Outcome, get_compositor: Callable[[], Compositor]
    ) -> Swap:
        """Create the input of the metric functions for one search."""
        parts = self.dataset.parts
        is_differing = None
        if parts and self.classifier.classes == self.dataset.classes:
            differing_names = self.dataset.get_differing_parts(request.source, request.target)
            if differing_names is not None:
                is_differing = np.isin(parts.merge_keypoints()[0], list(differing_names))
        return Swap(
            edits=outcome.edits,
            flipped=outcome.flipped,
            target=request.target,
            grid=self.split.grid,
            parts=self.pairings.get_part_maps(pairing) if parts else None,
            differing=is_differing,
            composite=lambda: get_compositor().render_composite(outcome.edits),
            classify=self.classifier.classify,
        )

    def _create_record(
        self, request: Request, pairing: Pairing, outcome: Outcome, measures: Measures
    ) -> CellSwapRecord:
        """Create the record of a finished search. A search with a NaN score is recorded as skipped."""
        if outcome.reason == NAN_REASON:
            return self.new_record(request, reason=outcome.reason)
        edits = [[int(cell) for cell in edit] for edit in outcome.edits]
        regions = self._create_regions(pairing, edits)
        edit_parts = [EditParts(region["parts"], region["donor_parts"]) for region in regions]
        record = self.new_record(
            request,
            outcome.flipped,
            edits=edits,
            distractors=[sample.id for sample in pairing.samples[1:]],
            probabilities=[round(probability, PROBABILITY_DECIMALS) for probability in outcome.probabilities],
            parts=[list(parts.shared or parts.query) for parts in edit_parts],
            grid=list(self.split.grid),
            regions=regions,
            measures={"edits": (len(edits), 1)} | measures,
        )
        return replace(record, reason=outcome.reason or record.reason)

    def _create_regions(self, pairing: Pairing, edits: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
        """Return the boxes and the part names of each edit, as `CellSwapRecord.regions` stores them."""
        grid = self.split.grid
        samples = pairing.samples
        part_names = np.array(self.dataset.parts.merge_keypoints()[0] if self.dataset.parts else [])
        part_maps = self.pairings.get_part_maps(pairing) if len(part_names) else np.zeros((len(samples), 0, *grid))

        def get_pixel_box(sample: Sample, cell: int) -> list[int]:
            image_size = self.pairings.get_image_size(sample)
            crop_box = self.classifier.preprocess.get_crop_box(*image_size)
            return round_box(clip_box(get_cell_box(cell, grid, crop_box), image_size))

        regions = []
        part_masks = get_edit_parts(part_maps, edits)
        for (query_cell, source), query_parts, distractor_parts in zip(edits, *part_masks, strict=True):
            image_index, distractor_cell = locate_source_cell(source, grid)
            region = {
                "box": get_pixel_box(samples[0], query_cell),
                "donor": samples[image_index].id,
                "donor_box": get_pixel_box(samples[image_index], distractor_cell),
                "parts": part_names[query_parts].tolist(),
                "donor_parts": part_names[distractor_parts].tolist(),
            }
            regions.append(region)
        return regions

    def _create_compositors(
        self, edited_queries: Sequence[tuple[Sequence[Sample], Sequence[Sequence[int]]]]
    ) -> list[Compositor]:
        """Create a compositor for each pair of samples and edits. It holds the scaled images that the edits use."""
        preprocess = self.classifier.preprocess
        suffix = compute_hash("scaled", vars(preprocess))
        samples_by_key: dict[str, Sample] = {}
        keys_by_query = []
        for samples, edits in edited_queries:
            image_indices = {0, *(locate_source_cell(source, self.split.grid)[0] for _, source in edits)}
            keys = {
                index: create_entry_key(self.dataset.get_content_hash(samples[index]), suffix)
                for index in image_indices
            }
            keys_by_query.append(keys)
            samples_by_key |= {key: samples[index] for index, key in keys.items()}

        def scale_sample(key: str) -> Arrays:
            return {"pixels": scale_image(self.dataset.image(samples_by_key[key]), preprocess)}

        arrays = self.runtime.store.load(list(samples_by_key), partial(prefetch, scale_sample), itemgetter("pixels"))
        pixels_by_key = dict(zip(samples_by_key, arrays, strict=True))
        images_by_query = [{index: pixels_by_key[key] for index, key in keys.items()} for keys in keys_by_query]
        return [Compositor(images.__getitem__, preprocess, self.split.grid) for images in images_by_query]
