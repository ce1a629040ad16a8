"""The Lightning module of PCG (Perceptual Counterfactual Geodesics) and its baselines.

Each query is inverted to a latent at which the generator reconstructs it. A solver then finds a path of waypoints from
there to a latent whose image the classifier assigns to the target class. That image is the counterfactual, and
`rendering.py` describes how it is rendered.

PCG first finds a path to an exemplar, a training image of the target class, so it has two phases with a path each. A
solver's checkpoints (`stops`) are the latents at which it would have ended with a lower λ or confidence threshold.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfxlab.core.method import QueryMethod, TrainingResult
from cfxlab.core.metrics import Measures
from cfxlab.core.records import ReadFile, Result, file_name, round_box
from cfxlab.core.runtime import LazyFactory
from cfxlab.core.targets import NO_CLASS, Request, TargetSelector
from cfxlab.data.base import Sample
from cfxlab.data.images.preprocess import to_float_tensor
from cfxlab.data.names import format_class_name
from cfxlab.latent.declaration import GEODESICS
from cfxlab.latent.image_metrics import Realism
from cfxlab.latent.loading import load_networks
from cfxlab.latent.memory import count_fitting_graphs, limit_micro_batch_size
from cfxlab.latent.metrics import Counterfactuals
from cfxlab.latent.outputs import RenderedCounterfactuals
from cfxlab.latent.problem import Problem, Solution
from cfxlab.latent.records import PathArrays, PathRecord, get_image_path
from cfxlab.latent.rendering import GeneratorRenderer, Renderer, ResidualRenderer, to_uint8
from cfxlab.latent.sections import build_front_section
from cfxlab.latent.settings import LatentSettings
from cfxlab.latent.validation import BalancedAccuracy, get_withheld_metrics, require_preserved_classes
from cfxlab.latent.visualization import render_path_card
from cfxlab.models.fingerprint import compute_code_hash
from cfxlab.report.card import Card
from cfxlab.report.page import Section
from cfxlab.utils.console import log_message
from cfxlab.utils.devices import use_strict_float32

CHANGED_BY_GENERATOR_REASON = "the generator's reconstruction already has another class"
NO_EXEMPLAR_REASON = "no example of the target keeps its class through the generator"
NAN_REASON = "a network gave NaN"
RECONSTRUCTION_SAMPLE_SIZE = 64  # test images on which the generator is validated
MAX_FID_REAL_IMAGES = 2000  # training images that FID compares with
PROBABILITY_DECIMALS = 4  # in a record
PER_QUERY_JUDGE_METRICS = ("r_lpips", "semantic_margin", "judge_agreement")


class LatentMethod(QueryMethod[LatentSettings, PathRecord]):
    """Moves the query through a generator's latent space until the model's prediction flips."""

    declaration = GEODESICS
    memory_advice = "Lower solver.chunk."

    def build(self) -> None:
        """Load the four networks, and train those that have no cached weights for the dataset."""
        settings = self.settings
        sources = [settings.model, settings.generator, settings.perceptual, settings.judge, settings.layers]
        sources += [settings.inversion, settings.check]
        self.resources = self.runtime.reuse("networks", [LatentMethod, *sources], lambda: load_networks(self))
        self.networks = self.resources.networks
        self.exemplars = self.resources.exemplars
        # These attributes register the networks as child modules, which Lightning moves between devices.
        self.generator = self.networks.generator
        self.perceptual = self.networks.perceptual
        self.judge = self.networks.judge
        self.stages = self.networks.classifier  # the classifier's `FeatureExtractor`
        self.classifier = self.stages.classifier
        self.fingerprints |= self.networks.fingerprints
        self.geometry = self.runtime.build(
            settings.geometry, generator=self.generator, classifier=self.stages, perceptual=self.perceptual
        )
        self.targets = TargetSelector(
            settings.target,
            self.classifier.classes,
            get_true_label=self.resources.get_true_label,
            has_examples=set(self.exemplars.classes.tolist()).__contains__,
            predict_test_split=lambda: self.resources.predictions,
        )
        solver = limit_micro_batch_size(settings.solver, self.networks.image_bytes, self.runtime.device)
        self.settings = replace(settings, solver=solver)
        self.batch_size = settings.batch
        self.micro_batch_size = min(
            settings.solver.chunk, count_fitting_graphs(self.networks.image_bytes, self.runtime.device)
        )
        self._validate_networks()

    def explain(self, requests: Sequence[Request]) -> list[Result[PathRecord]]:
        """Invert the queries, find their exemplars, and solve for those whose reconstruction keeps its class."""
        settings = self.settings
        images = self.networks.load_images([request.sample for request in requests])
        target = torch.tensor([request.target for request in requests], device=self.runtime.device)
        start = self.networks.invert(images, self.micro_batch_size)
        end = start
        exemplars: list[Sample | None] = [None] * len(requests)
        if settings.solver.needs_exemplar:
            end, exemplars = self.exemplars.find(images, target, self.micro_batch_size, settings.exemplars)

        results: dict[int, Result[PathRecord]] = {}
        for row, reconstruction_class in enumerate(self.networks.classify_latents(start, self.micro_batch_size)):
            if reconstruction_class == NO_CLASS:
                results[row] = Result(self.new_record(requests[row], reason=NAN_REASON))
            elif settings.picture == "generator" and reconstruction_class != requests[row].source:
                results[row] = Result(self.new_record(requests[row], reason=CHANGED_BY_GENERATOR_REASON))
            elif settings.solver.needs_exemplar and exemplars[row] is None:
                results[row] = Result(self.new_record(requests[row], flipped=False, reason=NO_EXEMPLAR_REASON))
        if rows := [row for row in range(len(requests)) if row not in results]:
            solvable = [requests[row] for row in rows]
            renderer = self._create_renderer([request.sample for request in solvable], start[rows])
            problem = self._create_problem(images[rows], start[rows], target[rows], end[rows], renderer)
            solution = settings.solver.solve(problem)
            with use_strict_float32():
                results |= zip(rows, self._create_results(solvable, problem, solution, renderer), strict=True)
        for row, exemplar in enumerate(exemplars):
            results[row].record.exemplar = exemplar.id if exemplar else None
        return [results[row] for row in range(len(requests))]

    def card(self, record: PathRecord, sample: Sample, read: ReadFile) -> Card:
        """Render the counterfactual of `record`, its difference from `sample`, and the path that `read` loads."""
        return render_path_card(record, read, self.dataset.image(sample) if record.counterfactual else None)

    def sections(self, records: Sequence[PathRecord]) -> list[Section]:
        """Build the table of the metrics at each checkpoint."""
        return [] if "r_lpips" in self.withheld_metrics else [build_front_section(records)]

    def summary(self, records: Sequence[PathRecord], read: ReadFile) -> dict[str, Any]:
        """Compute FID, each metric's network and sample count, and the accuracy of the networks."""
        explained = [record for record in records if record.measures]
        real_samples = self.exemplars.references[:MAX_FID_REAL_IMAGES]

        def iterate_real() -> Iterator[Tensor]:
            return self.networks.iterate_batches(real_samples)

        def iterate_generated() -> Iterator[Tensor]:
            for batch in batched(explained, self.networks.batch_size):
                pixels = np.stack([PathArrays.from_record(record, read).counterfactual for record in batch])
                yield to_float_tensor(torch.from_numpy(pixels).permute(0, 3, 1, 2), self.runtime.device)

        network_names = dict.fromkeys(PER_QUERY_JUDGE_METRICS, self.judge.name) | {"cout": self.stages.name}
        names = ("lpips", *network_names, "l1", "l2")
        metrics: dict[str, Any] = dict.fromkeys(names)
        metrics |= {f"{name}_network": network for name, network in network_names.items()}
        metrics |= {f"{name}_samples": sum(name in (record.measures or {}) for record in explained) for name in names}
        counts = len(real_samples), len(explained)
        for function in self.metric_functions:
            if hasattr(function, "finish"):  # it also has metrics of the whole run
                metrics |= function.finish(iterate_real, iterate_generated, counts, self.stages, self.judge)
        for name in metrics.keys() & self.withheld_metrics:
            metrics |= {name: None, f"{name}_note": self.withheld_metrics[name]}
        metrics["changed_by_generator"] = sum(record.reason == CHANGED_BY_GENERATOR_REASON for record in records)
        return metrics | self.resources.metrics

    def train_networks(self) -> TrainingResult:
        """Build the method, which trains and caches any missing network."""
        method = self.create(self.settings, self.runtime)
        return TrainingResult(method.resources.metrics, method.fingerprints)

    def _validate_networks(self) -> None:
        """Reject a generator that changes the class, and withhold the metrics that rely on an inaccurate network."""
        settings = self.settings
        resources = self.resources
        judge_metrics = ("r_fid", *PER_QUERY_JUDGE_METRICS)
        self.withheld_metrics = get_withheld_metrics("judge", resources.judge_accuracy, judge_metrics)
        if realism := self._get_realism():
            self.withheld_metrics |= get_withheld_metrics("stand-in", resources.model_accuracy, realism.proxy_metrics)
        if settings.check and settings.picture == "photo":  # with `picture=generator`, `explain` checks each query
            agreement = self.runtime.reuse("reconstructions", [resources], self._measure_reconstruction_agreement)
            require_preserved_classes(agreement)
        if settings.loss.robust and not self.networks.robust_logits:
            log_message(f"loss.robust is left out, since {self.perceptual.name} can't tell the model's classes apart.")

    def _get_realism(self) -> Realism | None:
        return next((function for function in self.metric_functions if isinstance(function, Realism)), None)

    def _measure_reconstruction_agreement(self) -> BalancedAccuracy:
        """Measure how often the model predicts the same class for a test image and for its reconstruction."""
        test_predictions = self.resources.predictions
        samples = list(test_predictions)[:RECONSTRUCTION_SAMPLE_SIZE]
        with torch.no_grad(), use_strict_float32():
            latents = self.networks.invert(self.networks.load_images(samples), self.micro_batch_size)
            predictions = self.networks.classify_latents(latents, self.micro_batch_size)
        return BalancedAccuracy.from_predictions([test_predictions[sample] for sample in samples], predictions)

    def _create_renderer(self, samples: Sequence[Sample], start: Tensor) -> Renderer:
        """Create the renderer for the queries `samples`, whose latents are `start` [n, d]."""
        preprocess = self.classifier.preprocess
        if self.settings.picture == "generator":
            return GeneratorRenderer(preprocess)
        reconstructions = torch.cat(list(map(self.generator, start.split(self.micro_batch_size))))
        return ResidualRenderer(lambda row: self.dataset.image(samples[row]), reconstructions, preprocess)

    def _create_problem(
        self, images: Tensor, start: Tensor, target: Tensor, exemplar: Tensor, renderer: Renderer
    ) -> Problem:
        """Create the solver's input. Its `remember` stores results in the disk cache."""

        def compute_cached(settings: Any, compute: Callable[[], Tensor]) -> Tensor:
            geometry = self.settings.geometry
            geometry_key = geometry.key if isinstance(geometry, LazyFactory) else compute_code_hash(geometry)
            solver_key = compute_code_hash(self.settings.solver)
            return self.networks.compute_cached([settings, solver_key, geometry_key, start, exemplar], compute)

        def compute_rendered_logits(generated: Tensor, rows: Tensor) -> Tensor:
            return self.stages.forward_cropped(renderer.render_model_inputs(generated, rows)).logits

        return Problem(
            generator=self.generator,
            logits=self.stages.compute_logits,
            hidden=self.stages.compute_hidden_features,
            geometry=self.geometry,
            loss=self.settings.loss,
            images=images,
            start=start,
            target=target,
            exemplar=exemplar,
            remember=compute_cached,
            picture=renderer.render_squares,
            picture_logits=compute_rendered_logits,
            robust_logits=self.networks.robust_logits if self.settings.loss.robust else None,
        )

    def _create_results(
        self, requests: list[Request], problem: Problem, solution: Solution, renderer: Renderer
    ) -> Iterator[Result[PathRecord]]:
        """Render the paths, and classify and measure the exact images that are saved."""
        device = self.runtime.device
        latents = torch.stack(list(solution.paths.values()), dim=1)  # [n, phases, waypoints, d]
        frames, logits = self._render_waypoints(problem, latents)
        end_latents = torch.stack([latents[:, -1, -1], *solution.stops.values()], dim=1)
        rendered = RenderedCounterfactuals.from_latents(end_latents, renderer, self.networks, self.micro_batch_size)
        frames[:, -1, -1] = rendered.squares[:, 0]
        logits[:, -1, -1] = rendered.logits[:, 0]

        batch = Counterfactuals(
            queries=problem.images,
            images=to_float_tensor(rendered.squares[:, 0], device),
            views=(renderer.get_query_inputs(problem.images), to_float_tensor(rendered.model_inputs, device)),
            source=torch.tensor([request.source for request in requests], device=device),
            target=problem.target,
            classifier=self.stages,
            judge=self.judge,
            references=lambda: self.exemplars.judge_features,
        )
        batch_measures = self.measure(batch, len(requests))
        levels = [] if "r_lpips" in self.withheld_metrics else solution.stops  # values of λ or of the confidence
        checkpoints = {level: self._measure_checkpoint(batch, rendered, index) for index, level in enumerate(levels, 1)}

        query_pixels = to_uint8(problem.images).movedim(1, -1).cpu().numpy()
        frame_pixels = frames.movedim(3, -1).numpy()
        paths = latents.cpu().numpy()
        for row, request in enumerate(requests):
            arrays = PathArrays(query_pixels[row], frame_pixels[row], frame_pixels[row][-1, -1], paths[row])
            probabilities = dict(zip(solution.paths, logits[row].softmax(-1).double().numpy(), strict=True))
            measures = {name: pair for name, pair in batch_measures[row].items() if name not in self.withheld_metrics}
            if not all(np.isfinite(part).all() for part in (arrays.latents, logits[row].numpy(), [*measures.values()])):
                yield Result(self.new_record(request, reason=NAN_REASON))
                continue
            record = self._create_record(request, probabilities, measures)
            record.second_model = self.perceptual.name if problem.robust_logits else None
            record.stops = [[level, *values[row]] for level, values in checkpoints.items()]
            yield Result(record, arrays.to_files(str(record.path), rendered.files[row]))

    def _render_waypoints(self, problem: Problem, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the uint8 images [n, ..., 3, h, w] and logits of `latents` [n, ..., d] in the search, on the CPU."""
        assert problem.picture_logits is not None
        leading_shape = latents.shape[:-1]
        rows = torch.arange(len(latents), device=latents.device).repeat_interleave(leading_shape[1:].numel())
        latent_batches = latents.flatten(0, -2).split(self.micro_batch_size)
        frames = []
        logits = []
        for z, batch_rows in zip(latent_batches, rows.split(self.micro_batch_size), strict=True):
            generated = self.generator(z)
            frames.append(to_uint8(problem.picture(generated, batch_rows)))
            logits.append(problem.picture_logits(generated, batch_rows))
        return torch.cat(frames).unflatten(0, leading_shape).cpu(), torch.cat(logits).unflatten(0, leading_shape).cpu()

    def _create_record(self, request: Request, probabilities: dict[str, np.ndarray], measures: Measures) -> PathRecord:
        """Create the record of an attempted query. `probabilities` holds [waypoints, classes] for each phase."""
        prediction = int([*probabilities.values()][-1][-1].argmax())
        path = file_name("paths", request.sample.id, ".npz")
        crop_box = self.networks.preprocess.get_crop_box(*self.dataset.get_image_size(request.sample))
        record = self.new_record(
            request,
            prediction == request.target,
            path=path,
            counterfactual=get_image_path(path) if self.settings.picture == "photo" else None,
            predicted=self.classifier.classes[prediction],
            probabilities={
                phase: values[:, request.target].round(PROBABILITY_DECIMALS).tolist()
                for phase, values in probabilities.items()
            },
            measures=measures,
            regions=[{"box": round_box(crop_box)}],
        )
        if prediction != request.target:
            record.reason = f"the model ends at {format_class_name(self.classifier.classes[prediction])}"
        return record

    def _measure_checkpoint(
        self, batch: Counterfactuals, rendered: RenderedCounterfactuals, index: int
    ) -> list[list[float]]:
        """Return each query's flip, R-LPIPS, semantic margin and any standard LPIPS, at `index` in `rendered`."""
        device = self.runtime.device
        checkpoint = replace(batch, images=to_float_tensor(rendered.squares[:, index], device))
        flipped = rendered.logits[:, index].argmax(1).to(device) == batch.target
        columns = [flipped, checkpoint.r_lpips, checkpoint.semantic_margin]
        if (realism := self._get_realism()) and realism.lpips:
            columns.append(realism.compute_lpips(checkpoint))
        return torch.stack(columns, dim=1).nan_to_num().tolist()
