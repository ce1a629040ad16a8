"""The metrics and the parts term, on cases with known values."""

import numpy as np
import pytest
import torch
from PIL import Image

from cfxlab.data.base import Dataset, Parts, Sample
from cfxlab.regions.overlays import Region
from cfxlab.regions.proposals import RegionMask
from cfxlab.transplant import metrics
from cfxlab.transplant.parts import compute_parts_terms


@pytest.mark.parametrize(
    ("gap", "tolerance", "part_indices", "credit"),
    [(0.4, 0, [0, 0], 1), (0.6, 0, [0, 0], 0), (1.0, 2, [0, 0], 0.75), (0.0, 2, [0, 1], 0)],
)
def test_parts_term_near_miss_fades_over_tolerance(gap, tolerance, part_indices, credit):
    hidden = [np.nan, np.nan]
    keypoints = np.array([[[0.3, 0.3], hidden], [hidden, [0.5 + gap / 7, 0.3]]])
    mask = RegionMask.from_rectangle(np.array([0.3, 0.3]), np.array([0.1, 0.1]), (1, 1))
    region = Region(mask, 0, np.array([[1, 0, 0.2], [0, 1, 0], [0, 0, 1]]))
    assert compute_parts_terms([region], keypoints, part_indices, tolerance) == pytest.approx([credit])


def test_metrics_constructed_case_match_known_values():
    class Squares(Dataset):
        def get_mask(self, sample):
            mask = np.zeros((100, 200), bool)
            mask[:, slice(0, 15) if sample.id == "query" else slice(100, 118)] = True
            return mask

    # The donor moves 100 pixels to the left. Its eye lands, its tail misses by 11, and the beak lies outside the box.
    query = Sample("query", 0, keypoints=np.array([[12, 12], [np.nan] * 2, [15, 15], [90, 90]]))
    donor = Sample("donor", 1, keypoints=np.array([[np.nan] * 2, [121, 12], [126, 15], [190, 90]]))
    image = Image.new("RGB", (200, 100))
    changed = image.copy()
    changed.paste((0, 9, 0), (10, 10, 20, 30))
    changed.paste((8, 8, 8), (50, 50, 60, 60))  # too faint to count
    case = metrics.Transplanted(
        dataset=Squares(["a", "b"], [query, donor], Parts.named(["left eye", "right eye", "tail", "beak"])),
        query=query,
        photo=image,
        counterfactual=changed,
        regions=[{"box": [10, 10, 20, 30], "transform": [[1, 0, -100], [0, 1, 0]]}],
        donors=[donor],
        flipped=True,
        target=1,
        # This model predicts the target only on the exact counterfactual.
        classify=lambda images: torch.tensor([[0.5, images[0].tobytes() == changed.tobytes()]]),
    )
    assert metrics.measure_size([case]) == [{"area": (0.01, 1), "regions": (1, 1)}]
    assert metrics.measure_keypoints([case]) == [{"keypoints_landed": (1, 2)}]
    assert metrics.measure_spill([case]) == [{"spill": (40, 200)}]
    assert metrics.measure_robustness([case]) == [{"robust_flip_rate": (0, 1)}]
