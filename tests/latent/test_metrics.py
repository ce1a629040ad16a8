import pytest
import torch

from cfxlab.latent.metrics import compute_cout, compute_perceptual_distance, compute_semantic_margin


def test_cout_quadratic_probability_matches_integral():
    def compute_logits(images):
        p = images.mean((1, 2, 3)) ** 2
        return torch.stack([1 - p, p], dim=1).log()

    queries = torch.zeros(1, 3, 10, 10)
    cout = compute_cout(queries, torch.ones_like(queries), torch.tensor([0]), torch.tensor([1]), compute_logits)
    assert cout.item() == pytest.approx(2 / 3 - 1, abs=1e-3)


def test_semantic_margin_outlier_and_small_class_uses_nearest_references():
    references = torch.tensor([[1.0]] * 16 + [[50.0]] + [[-3.0]] * 3)
    classes = torch.tensor([1] * 17 + [0] * 3)
    margin = compute_semantic_margin(torch.zeros(1, 1), torch.tensor([1]), references, classes)
    assert margin.item() == pytest.approx(0.5)


def test_perceptual_distance_scaled_and_negated_layers_averages_unit_distances():
    x = torch.randn(2, 4, 3, 3)
    assert compute_perceptual_distance([x, x], [3 * x, -x]).tolist() == pytest.approx([2, 2])
