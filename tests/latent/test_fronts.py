import numpy as np
import pytest

from cfxlab.latent.fronts import LPIPS_COLUMN, compare_at_equal_margins


def test_compare_at_equal_margins_uses_the_given_distance_column():
    def create_checkpoints(r_lpips, lpips):
        return np.array([[[1, 1, r_lpips, margin, lpips] for margin in (0.04, 0.06)]] * 5)

    checkpoints = {"a": create_checkpoints(1, 3), "b": create_checkpoints(2, 2)}
    assert compare_at_equal_margins(checkpoints)[0].relative_difference == pytest.approx(-0.5)
    assert compare_at_equal_margins(checkpoints, LPIPS_COLUMN)[0].relative_difference == pytest.approx(0.5)


def test_compare_at_equal_margins_paired_queries_cancels_query_scale():
    query_scales = np.random.default_rng(0).uniform(0.5, 1.5, (40, 1))

    def create_checkpoints(margins, slope):
        columns = np.broadcast_arrays(1, 1, query_scales * slope * (1 + np.array(margins)), margins)
        return np.stack(columns, axis=-1)

    comparisons = compare_at_equal_margins(
        {
            "a": create_checkpoints([-0.2, 0.12], 0.8),
            "b": create_checkpoints([0.03, 0.07, 0.4], 1),
            "c": create_checkpoints([0, 1], 2),
        }
    )
    assert [(comparison.margin, comparison.method, comparison.best_baseline) for comparison in comparisons] == [
        (margin, *pair) for margin in (0.05, 0.1) for pair in ("ab", "ba", "ca")
    ]
    assert comparisons[0].distance == pytest.approx(query_scales.mean() * 0.8 * 1.05)
    for comparison, expected in zip(comparisons, [-0.2, 0.25, 1.5] * 2, strict=True):
        assert [comparison.relative_difference, *comparison.interval] == pytest.approx([expected] * 3)
