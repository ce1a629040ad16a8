"""The transplant method: draw donors, run the searches, and create the records."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfxlab.core.method import QueryMethod
from cfxlab.core.metrics import Measures
from cfxlab.core.records import FLIPPED_REASON, ReadFile, Result, file_name
from cfxlab.core.reference_index import get_top_classes
from cfxlab.core.settings import ExampleSettings
from cfxlab.core.targets import NO_CLASS, Request
from cfxlab.data.base import Parts, Sample
from cfxlab.data.images.io import encode_png
from cfxlab.inference.scheduler import SearchCoroutine, run_searches
from cfxlab.regions.descriptors import ImageDescriptor
from cfxlab.regions.geometry import get_box_transform, transform_points
from cfxlab.regions.overlays import inpaint_backgrounds
from cfxlab.report.card import Card
from cfxlab.transplant.control import CONTROL_DONOR_COUNT, create_control_regions
from cfxlab.transplant.declaration import CONTROL_FLIP_RATE, TRANSPLANTS
from cfxlab.transplant.donors import DonorRequest, Donors, DonorSampler
from cfxlab.transplant.metrics import Transplanted
from cfxlab.transplant.networks import load_networks
from cfxlab.transplant.problem import Problem
from cfxlab.transplant.records import RegionRecord, TransplantRecord
from cfxlab.transplant.rendering import Renderer, Rendering
from cfxlab.transplant.search import Search, TransplantSearchResult, propose_initial_candidates
from cfxlab.transplant.visualization import render_card
from cfxlab.utils.batching import batch_by_pixel_count, get_batch_policy, scale_to_image_size
from cfxlab.utils.workers import map_parallel

MIN_PARTS_FOR_GROUP_NAME = 3
TRANSFORM_DECIMALS = 6  # in a record
PROBABILITY_DECIMALS = 4


@dataclass
class QuerySearchResult:
    """The results of the searches for one query.

    Attributes:
        samples: The query, and then its donors.
        renderer: The query's renderer.
        explanations: The first search's result and image, and the second's if it succeeded.
        control: The donor of each of the control's regions, and its image.
    """

    samples: list[Sample]
    renderer: Renderer
    explanations: list[tuple[TransplantSearchResult, Rendering]]
    control: tuple[list[Sample], Rendering] | None = None


class TransplantMethod(QueryMethod[ExampleSettings, TransplantRecord]):
    """Replace regions of the query with aligned regions of images of the target, until the prediction flips."""

    declaration = TRANSPLANTS
    memory_advice = "Lower distractors, or set solver.gradients=false."

    def build(self) -> None:
        """Load the classifier and the auxiliary network. Images go through them only when a query needs them."""
        super().build()
        self.networks = load_networks(self, half=self.settings.solver.half, layout=self.settings.solver.layout)
        query_count = get_batch_policy(self.runtime.device).transplant_query_count
        self.batch_size = scale_to_image_size(query_count, self.classifier.preprocess.size)

    def requests(self, samples: Sequence[Sample]) -> list[Request]:
        """Create the requests, after checking that the queries have keypoints if `loss.lambda2` needs them."""
        if self.settings.loss.lambda2:
            self.require_keypoints(samples)
        return super().requests(samples)

    def explain(self, requests: Sequence[Request]) -> list[Result[TransplantRecord]]:
        """Run the searches of all requests together, as far as their full-size images fit in memory."""
        queries = self.networks.descriptors.load([request.sample for request in requests])
        pairs = zip(requests, queries, strict=True)
        batches = batch_by_pixel_count(pairs, lambda pair: int(pair[1].image_size.prod()), len(requests))
        return [result for batch in batches for result in self._explain_batch(*zip(*batch, strict=True))]

    def _explain_batch(
        self, requests: Sequence[Request], queries: Sequence[ImageDescriptor]
    ) -> list[Result[TransplantRecord]]:
        settings = self.settings
        sampler = DonorSampler(self.examples, self.networks.descriptors, pool=settings.pool, seed=settings.seed)
        pairs = list(zip(requests, queries, strict=True))
        donor_requests = [DonorRequest(request.sample, query, request.target) for request, query in pairs]
        all_donors = sampler.draw_donors(donor_requests, settings.distractors)
        control_requests = {
            index: DonorRequest(request.sample, query, request.source)
            for index, (request, query) in enumerate(pairs)
            if settings.solver.control and self.examples.has_examples(request.source, settings.pool)
        }
        control_draws = sampler.draw_donors(list(control_requests.values()), CONTROL_DONOR_COUNT)
        control_donors = dict(zip(control_requests, control_draws, strict=True))
        searches = {
            index: self._search(*pairs[index], background, all_donors[index], control_donors.get(index))
            for index, background in enumerate(inpaint_backgrounds(queries))
            if all_donors[index]
        }
        query_results = run_searches(list(searches.values()))
        attempted = [requests[index] for index in searches]
        inputs = list(map(self._create_metric_input, attempted, query_results, strict=True))
        rows = list(zip(attempted, query_results, inputs, self.measure(inputs, len(inputs)), strict=True))
        results = dict(zip(searches, map_parallel(lambda row: self._create_result(*row), rows), strict=True))
        reason = "the target's only examples are copies of this photo"
        return [
            results.get(index) or Result(self.new_record(request, reason=reason))
            for index, request in enumerate(requests)
        ]

    def _create_renderer(
        self, request: Request, query: ImageDescriptor, background: Tensor, donors: Donors
    ) -> Renderer:
        """Create the `Problem` of a query and its `donors`, and return its renderer."""
        loss = self.settings.loss
        parts = self.dataset.parts
        descriptors = self.networks.descriptors
        samples = [request.sample, *donors]
        uses_keypoints = parts is not None and (bool(loss.lambda2) or not descriptors.extractor.aux)
        problem = Problem(
            query=query,
            background=background,
            donors=list(donors.values()),
            target=request.target,
            network=self.networks.search,
            logits=self.predictor.predict_on_host(samples),
            keypoints=self._get_keypoints(samples, [query, *donors.values()]) if uses_keypoints else None,
            part_indices=parts.merge_keypoints(loss.simplify)[1] if parts else (),
            logit_noise=self.networks.logit_noise,
            shared_layout=descriptors.shared_layout,
        )
        return Renderer(problem, self.classifier, lambda index: self.dataset.image(samples[index]))

    def _search(
        self,
        request: Request,
        query: ImageDescriptor,
        background: Tensor,
        donors: Donors,
        control_donors: Donors | None,
    ) -> SearchCoroutine[QuerySearchResult]:
        """Run the searches of one query and render its control, for `run_searches`."""
        solver = self.settings.solver
        loss = self.settings.loss
        renderer = self._create_renderer(request, query, background, donors)
        proposals = yield from propose_initial_candidates(renderer.problem, gradients=solver.gradients)
        create_search = partial(Search, renderer, proposals, solver, loss)

        first = yield from create_search().run()
        explanations = [(first, (yield from renderer.render(first.regions)))]
        if solver.second and not first.failure:
            second = yield from create_search(avoid=first.regions).run()
            if not second.failure:
                explanations.append((second, (yield from renderer.render(second.regions))))
        result = QuerySearchResult([request.sample, *donors], renderer, explanations)
        if control_donors and first.regions and not first.failure:
            control_renderer = self._create_renderer(request, query, background, control_donors)
            control_renderer.query_image = renderer.query_image
            regions = yield from create_control_regions(control_renderer.problem, first.regions)
            samples = [list(control_donors)[region.donor] for region in regions]
            result.control = samples, (yield from control_renderer.render(regions))
        return result

    def _get_keypoints(self, samples: Sequence[Sample], descriptors: Iterable[ImageDescriptor]) -> np.ndarray:
        """Return the samples' keypoints [n, k, 2] in crop units, NaN where hidden."""
        assert self.dataset.parts is not None
        keypoints = np.full((len(samples), len(self.dataset.parts.keypoints), 2), np.nan)
        for row, (sample, descriptor) in enumerate(zip(samples, descriptors, strict=True)):
            if (points := self.dataset.get_keypoints(sample)) is not None:
                to_crop_units = get_box_transform(descriptor.crop_box.tolist(), (0, 0, *descriptor.extent))
                keypoints[row] = transform_points(points, to_crop_units)
        return keypoints

    def _create_metric_input(self, request: Request, query_result: QuerySearchResult) -> Transplanted:
        result, rendering = query_result.explanations[0]
        return Transplanted(
            dataset=self.dataset,
            query=request.sample,
            photo=query_result.renderer.query_image,
            counterfactual=rendering.image,
            regions=self._create_region_records(query_result, result, rendering),
            donors=[query_result.samples[1 + region.donor] for region in result.regions],
            flipped=not result.failure,
            target=request.target,
            classify=self.classifier.classify,
        )

    def _create_result(
        self, request: Request, query_result: QuerySearchResult, metric_input: Transplanted, measures: Measures
    ) -> Result[TransplantRecord]:
        """Create a query's record and encode its PNGs. This runs in worker threads."""
        result, rendering = query_result.explanations[0]
        path = file_name("counterfactuals", request.sample.id, ".png")
        record = self.new_record(
            request,
            not result.failure,
            reason=result.failure or FLIPPED_REASON,
            counterfactual=path,
            regions=metric_input.regions,
            probability=_get_probabilities(rendering, request.target)[0],
            answer=self._get_predicted_name(rendering),
            measures=measures,
        )
        files = {path: encode_png(rendering.image)}
        for result, rendering in query_result.explanations[1:]:
            path = file_name("counterfactuals", request.sample.id, "-2.png")
            record.second = {
                "counterfactual": path,
                "regions": self._create_region_records(query_result, result, rendering),
            }
            files[path] = encode_png(rendering.image)
        if query_result.control:
            donors, rendering = query_result.control
            path = file_name("controls", request.sample.id, ".png")
            record.control = {
                "counterfactual": path,
                "donors": [donor.id for donor in donors],
                "probability": _get_probabilities(rendering, request.target)[-1],
                "answer": self._get_predicted_name(rendering),
            }
            measures[CONTROL_FLIP_RATE.name] = int(record.control["answer"] == record.target), 1
            files[path] = encode_png(rendering.image)
        return Result(record, files)

    def _get_predicted_name(self, rendering: Rendering) -> str:
        (prediction,) = get_top_classes(rendering.logits[-1:])
        return "NaN" if prediction == NO_CLASS else self.classifier.classes[prediction]

    def _create_region_records(
        self, query_result: QuerySearchResult, result: TransplantSearchResult, rendering: Rendering
    ) -> list[RegionRecord]:
        parts = self.dataset.parts
        points = self.dataset.get_keypoints(query_result.samples[0])
        probabilities = _get_probabilities(rendering, query_result.renderer.problem.target)[1:]
        return [
            RegionRecord(
                box=list(rendered.changed_box),
                donor=query_result.samples[1 + region.donor].id,
                transform=query_result.renderer.get_pixel_transform(region).round(TRANSFORM_DECIMALS).tolist(),
                outlined=region.masked,
                parts=[] if parts is None or points is None else get_part_names(parts, rendered.contains(points)),
                probability=probability,
            )
            for region, rendered, probability in zip(result.regions, rendering.regions, probabilities, strict=True)
        ]

    def card(self, record: TransplantRecord, sample: Sample, read: ReadFile) -> Card:
        """Render the `record` of `sample` before and after, with each region's source. `read` returns its files."""
        return self.defer_card(record, sample, read)()

    def defer_card(self, record: TransplantRecord, sample: Sample, read: ReadFile) -> Callable[[], Card]:
        """Return a function that renders `card(record, sample, read)`. Images are read now, and decoded on demand."""
        load_query = self.dataset.snapshot_image(sample)
        donor_ids = {region["donor"] for region in record.regions}
        loaders = {donor_id: self.dataset.snapshot_image(self.examples.get_sample(donor_id)) for donor_id in donor_ids}
        return lambda: render_card(record, load_query(), read=read, load_donor=lambda donor_id: loaders[donor_id]())

    def summary(self, records: Sequence[TransplantRecord], read: ReadFile) -> dict[str, Any]:
        """List every metric, including those that could not be measured."""
        return dict.fromkeys(metric.name for metric in TRANSPLANTS.metrics) | super().summary(records, read)


def get_part_names(parts: Parts, is_covered: np.ndarray) -> list[str]:
    """Return the part names of the keypoints where `is_covered` [k] is true, or the group name for many of a group."""
    by_group: dict[str, set[str]] = {}
    for index in np.flatnonzero(is_covered).tolist():
        by_group.setdefault(parts.groups[index], set()).add(parts.parts[index])
    return [
        name
        for group, members in by_group.items()
        for name in ([group] if len(members) >= MIN_PARTS_FOR_GROUP_NAME else sorted(members))
    ]


def _get_probabilities(rendering: Rendering, target: int) -> list[float]:
    """Return the target's probability on the query, and then after each region."""
    return [
        round(value, PROBABILITY_DECIMALS)
        for value in torch.nan_to_num(rendering.logits.softmax(1)[:, target]).tolist()
    ]
