"""Time PCG and the Riemannian baselines against their reference implementations."""

import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torchvision
from torch.nn import functional as F
from torchvision.models.feature_extraction import create_feature_extractor

from benchmarks.harness import build_method, run_in_subprocess, time_call
from benchmarks.plain_geodesic import (
    compute_reference_energy,
    compute_reference_objective,
    create_inversion_loss,
    minimize_with_adam,
    solve_reference_geodesic,
    solve_reference_phase_two,
)
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.data.ordering import interleave_classes
from cfxlab.latent.baselines import RSGD, RSGDC
from cfxlab.latent.geometry import create_robust_geometry
from cfxlab.latent.loss import LatentLoss
from cfxlab.latent.optimize import solve_conjugate_gradient
from cfxlab.latent.pcg import PCG
from cfxlab.latent.problem import Problem
from cfxlab.latent.records import PathArrays
from cfxlab.models.classifier import Classifier, ClassifierSpec
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.models.networks.stylegan2 import StyleGAN2
from cfxlab.utils.cache import Cache
from cfxlab.utils.devices import resolve_device

LAYERS = ["conv1", "layer1", "layer2", "layer3", "layer4"]
SEGMENT_COUNT = 8
LATENT_SIZE = 512
AFHQ_WIDTHS = (512, 512, 512, 512, 512, 256, 128, 64)  # of the published generator, from 4 px to 512
AFHQ_IMAGE_SIZE = 256
QUERY_COUNT = 32
MICRO_BATCH_SIZE = 64
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 0)  # PCG is timed at the first that reaches the reference

REFERENCE_QUERY_COUNT = 4
REFERENCE_STEPS = 200
REFERENCE_INVERSION_STEPS = 100
INVERSION_LEARNING_RATE = 0.1
PHASE_ONE_LEARNING_RATE = 0.03
GEODESIC_LEARNING_RATES = (0.003, 0.01, 0.03)
PHASE_TWO_LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)


def time_step(options, is_reference, half=False, widths=(512,) * 5):
    """Return the seconds for the energy's gradient on a path of 8 segments, with a StyleGAN2 of these `widths`."""
    torch.manual_seed(0)
    device = resolve_device(options.device)
    generator = StyleGAN2([LATENT_SIZE] * 9, widths).to(device)
    size = min(generator.size, AFHQ_IMAGE_SIZE)

    def generate(z):
        return F.avg_pool2d(generator(z), generator.size // size) if size < generator.size else generator(z)

    network = torchvision.models.resnet50().eval().to(device)
    path = torch.randn(SEGMENT_COUNT + 1, LATENT_SIZE, device=device)
    if is_reference:
        extract_features = create_feature_extractor(network, LAYERS)

        def compute_gradient():
            waypoints = path.clone().requires_grad_()
            compute_reference_energy(lambda z: list(extract_features(generate(z)).values()), waypoints).backward()
    else:
        extractor = FeatureExtractor(Classifier(network, ClassifierSpec(Preprocess(size))).to(device), LAYERS)
        generator.requires_grad_(False).to(memory_format=torch.channels_last)
        energy = PCG(half=half).create_energy(create_robust_geometry(generate, extractor), path[:1], path[-1:])

        def compute_gradient():
            energy(path[None, 1:-1], torch.zeros(1, dtype=torch.long, device=device))

    compute_gradient()  # warm-up
    return np.median([time_call(compute_gradient)[0] for _ in range(3)])


def run_step(options):
    reference_seconds, reference_peak = run_in_subprocess(time_step, options, True)
    for half in (False, True):
        seconds, peak = run_in_subprocess(time_step, options, False, half)
        yield (
            f"PCG step, StyleGAN2 at 64 px and ResNet-50, half={half}: {reference_seconds / seconds:.1f}× "
            f"({seconds:.2f} s in {peak}; plain {reference_seconds:.2f} s in {reference_peak})"
        )


@torch.no_grad()
def _create_mnist_problem(options):
    method = build_method(options, "mnist_pcg", options.mnist)
    images = method.networks.load_images(interleave_classes(method.dataset.split("test"), 7)[:QUERY_COUNT])
    target = method.stages.compute_logits(images).topk(2).indices[:, 1]
    return method, Problem(
        generator=method.generator,
        logits=method.stages.compute_logits,
        hidden=method.stages.compute_hidden_features,
        geometry=create_robust_geometry(method.generator, method.perceptual),
        loss=LatentLoss(),
        images=images,
        start=method.networks.invert(images, MICRO_BATCH_SIZE),
        target=target,
        exemplar=method.exemplars.find(images, target, MICRO_BATCH_SIZE, method.settings.exemplars)[0],
    )


def _time_geodesic(options):
    """Return PCG's and the reference's seconds per query, and PCG's tolerance and relative excess energy."""
    method, problem = _create_mnist_problem(options)
    endpoints = list(zip(problem.start[:REFERENCE_QUERY_COUNT], problem.exemplar, strict=False))

    @torch.no_grad()
    def sum_energies(paths):
        return np.sum([float(compute_reference_energy(problem.geometry, path)) for path in paths])

    def solve_references(learning_rate):
        return [
            solve_reference_geodesic(problem.geometry, start, end, SEGMENT_COUNT, REFERENCE_STEPS, learning_rate)
            for start, end in endpoints
        ]

    # The reference computes weight gradients, and gets the best of several learning rates.
    networks = torch.nn.ModuleList([method.generator, method.perceptual]).requires_grad_(True)
    runs = [time_call(partial(solve_references, learning_rate)) for learning_rate in GEODESIC_LEARNING_RATES]
    reference_seconds, reference_energy = min(
        ((seconds / len(endpoints), sum_energies(paths)) for seconds, paths in runs), key=lambda run: run[1]
    )
    networks.requires_grad_(False)
    for tolerance in TOLERANCES:
        solver = PCG(steps=REFERENCE_STEPS, tolerance=tolerance)
        seconds, paths = time_call(lambda: solver.find_geodesic(problem.geometry, problem.start, problem.exemplar))
        excess = sum_energies(paths[:REFERENCE_QUERY_COUNT]) / reference_energy - 1
        if excess <= 0:
            break
    return seconds / QUERY_COUNT, reference_seconds, tolerance, excess


def run_geodesic(options):
    (seconds, reference_seconds, tolerance, excess), peak = run_in_subprocess(_time_geodesic, options)
    yield (
        f"PCG to the energy of {REFERENCE_STEPS} Adam steps: {reference_seconds / seconds:.1f}× "
        f"({seconds:.3f} s a query in {peak}; plain {reference_seconds:.2f} s; "
        f"tolerance {tolerance:g}, energy {excess:+.3%})"
    )


def _solve_reference_phase_one(method, request, exemplar):
    """Run both inversions and Phase 1 of one query with Adam. Return the query's problem and its geodesic."""
    networks = method.networks
    images = networks.load_images([request.sample, exemplar]).split(1)
    start, end = (
        minimize_with_adam(
            create_inversion_loss(networks, image),
            method.generator.encode(image),
            REFERENCE_INVERSION_STEPS,
            INVERSION_LEARNING_RATE,
        )
        for image in images
    )
    target = torch.tensor([request.target], device=start.device)
    problem = method._create_problem(images[0], start, target, end, method._create_renderer([request.sample], start))
    segment_count = method.settings.solver.segments
    return problem, solve_reference_geodesic(
        problem.geometry, start[0], end[0], segment_count, REFERENCE_STEPS, PHASE_ONE_LEARNING_RATE
    )


@torch.no_grad()
def _time_query(options):
    """Return PCG's seconds per query, the means of `compare_with_reference`, and PCG's win count."""
    method = build_method(options, "mnist_pcg", options.mnist)
    samples = interleave_classes(method.dataset.split("test"), 7)[: 2 * method.batch_size]
    method.predict_step(samples[method.batch_size :])  # computes what a run computes once, such as the exemplar ranking
    requests = method.requests(samples[: method.batch_size])
    with tempfile.TemporaryDirectory() as directory:  # so that no inversion or path comes from the cache
        method.networks.runtime = replace(method.runtime, cache=Cache(directory))
        seconds, results = time_call(lambda: method.explain(requests))
    solved = [(request, result) for request, result in zip(requests, results, strict=True) if result.record.path]
    exemplars = {sample.id: sample for sample in method.exemplars.references}
    for network in (method.generator, method.perceptual, method.stages):
        network.requires_grad_(True)  # the reference computes weight gradients

    def compare_with_reference(request, result):
        """Return the reference's seconds, its and PCG's final objective, and its and PCG's inversion loss."""
        exemplar = exemplars[result.record.exemplar]
        phase_one_seconds, (problem, geodesic) = time_call(
            lambda: _solve_reference_phase_one(method, request, exemplar)
        )
        energy_scale = compute_reference_energy(problem.geometry, geodesic)
        compute_inversion_loss = create_inversion_loss(method.networks, problem.images)

        def compute_objective(path):
            return float(compute_reference_objective(problem, path, energy_scale, problem.loss.weight))

        # Each query gets its best learning rate in Phase 2, and only that run's time counts.
        runs = [
            time_call(partial(solve_reference_phase_two, problem, geodesic, REFERENCE_STEPS, learning_rate))
            for learning_rate in PHASE_TWO_LEARNING_RATES
        ]
        phase_two_seconds, reference_path = min(runs, key=lambda run: compute_objective(run[1]))
        latents = PathArrays.from_record(result.record, result.files.__getitem__).latents[-1]
        paths = reference_path, torch.from_numpy(latents).to(reference_path)
        inversion_losses = [float(compute_inversion_loss(path[:1])) for path in paths]
        return phase_one_seconds + phase_two_seconds, *map(compute_objective, paths), *inversion_losses

    rows = np.array([compare_with_reference(*pair) for pair in solved[:REFERENCE_QUERY_COUNT]])
    return seconds / len(requests), rows.mean(0), int((rows[:, 2] <= rows[:, 1]).sum())


def run_query(options):
    (seconds, means, as_low_count), peak = run_in_subprocess(_time_query, options)
    reference_seconds, reference_objective, objective, reference_inversion_loss, inversion_loss = means
    yield (
        f"A whole PCG query: {reference_seconds / seconds:.1f}× ({seconds:.3f} s in {peak}; "
        f"plain {reference_seconds:.2f} s). Final objective {objective:.4f}, plain {reference_objective:.4f}, "
        f"as low in {as_low_count} of {REFERENCE_QUERY_COUNT} queries; "
        f"the inversion's {inversion_loss:.4f}, plain {reference_inversion_loss:.4f}"
    )


def _solve_reference_rsgd(solver, problem, row, steps):
    """Run RSGD on one query, with a Jacobian-vector and a vector-Jacobian product in each inner iteration."""
    z = problem.start[row : row + 1]
    pullback = solver.pullback(problem)
    for _ in range(steps):
        z = z.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(problem.loss(problem.classify(z), problem.target[row : row + 1]).sum(), z)

        def apply_metric(vector, z=z):
            return torch.autograd.functional.vjp(pullback, z, torch.autograd.functional.jvp(pullback, z, vector)[1])[1]

        unit_gradient = F.normalize(gradient, eps=1e-30)
        direction = solve_conjugate_gradient(apply_metric, unit_gradient, solver.iterations, solver.damping)
        z = z - solver.rate * z.shape[1] ** 0.5 * F.normalize(direction)
    return z.detach()


def _time_rsgd(options, solver_class, steps=5):
    """Return the solver's seconds, the reference's, and the median distance between their endpoints."""
    _, problem = _create_mnist_problem(options)
    solver = solver_class(steps=steps, confidence=1 - 1e-12)
    solver.solve(problem)
    seconds, solution = time_call(lambda: solver.solve(problem))
    reference_seconds, endpoints = time_call(
        lambda: torch.cat([_solve_reference_rsgd(solver, problem, row, steps) for row in range(QUERY_COUNT)])
    )
    return seconds, reference_seconds, float((solution.paths["Descent"][:, -1] - endpoints).norm(dim=1).median())


def run_rsgd(options):
    for solver_class in (RSGD, RSGDC):
        (seconds, reference_seconds, distance), peak = run_in_subprocess(_time_rsgd, options, solver_class)
        yield (
            f"{solver_class.__name__}, {QUERY_COUNT} queries: {reference_seconds / seconds:.1f}× "
            f"({seconds:.2f} s in {peak}; plain {reference_seconds:.2f} s; ends {distance:.1e} apart)"
        )
