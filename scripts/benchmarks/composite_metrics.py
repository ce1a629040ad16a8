"""Evaluate the composite images of `cub_parts` with the transplant metrics, on the queries of `transplant_birds`."""

from dataclasses import replace
from itertools import batched

import numpy as np

from benchmarks.harness import build_method, select_attempted_queries, select_held_out_birds
from benchmarks.transplant_quality import BIRD_COUNT
from cfxlab.cells.composite import Compositor, scale_image
from cfxlab.core.metrics import summarize_measures
from cfxlab.transplant.declaration import TRANSPLANTS
from cfxlab.transplant.metrics import Transplanted, measure_keypoints, measure_robustness, measure_size


def _measure_composite(method, sample, record):
    dataset = method.dataset
    classifier = method.classifier
    samples = [sample, *map(method.examples.get_sample, record.distractors)]
    compositor = Compositor(
        lambda index: scale_image(dataset.image(samples[index]), classifier.preprocess),
        classifier.preprocess,
        record.grid,
    )
    composite = compositor.render_composite(record.edits)
    target = classifier.classes.index(record.target)
    is_flipped = int(classifier.classify([composite]).argmax()) == target
    regions = []
    for region in record.regions:
        query_corners, donor_corners = (np.reshape(region[key], (2, 2)) for key in ("box", "donor_box"))
        scale = np.diff(query_corners, axis=0)[0] / np.diff(donor_corners, axis=0)[0]
        regions.append(region | {"transform": np.c_[np.diag(scale), query_corners[0] - scale * donor_corners[0]]})
    metric_input = Transplanted(
        dataset=dataset,
        query=sample,
        photo=compositor.render_composite([]),
        counterfactual=composite,
        regions=regions,
        donors=[method.examples.get_sample(region["donor"]) for region in regions],
        flipped=True,  # so that every composite is measured, and not only the few that flip
        target=target,
        classify=classifier.classify,
    )
    return (
        measure_size([metric_input])[0]
        | measure_robustness([replace(metric_input, flipped=is_flipped)])[0]
        | measure_keypoints([replace(metric_input, photo=dataset.image(sample))])[0]
        | {"flip_rate": (is_flipped, 1)}
    )


def run_composite_metrics(options):
    method = build_method(options, "cub_parts", options.cub, "solver=screened", "metric=keypoints")
    queries = select_attempted_queries(method, select_held_out_birds(method.dataset), options.queries or BIRD_COUNT)
    measures = [
        _measure_composite(method, sample, result.record)
        for batch in batched(queries, method.batch_size)
        for sample, result in zip(batch, method.predict_step(batch), strict=True)
    ]
    metrics = summarize_measures(measures, TRANSPLANTS.create_catalog())
    summary = ", ".join(
        f"{name} {value:.3f} ({metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f})"
        for name, value in metrics.items()
        if f"{name}_low" in metrics
    )
    yield f"Composites of cub_parts, {len(measures)} queries: {summary}"
