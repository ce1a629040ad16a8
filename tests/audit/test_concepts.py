import pytest
import torch
from torch.nn import functional as F

from cfxlab.audit.concepts import cluster_concepts
from cfxlab.audit.cues.detector import CellDetector
from cfxlab.audit.object_masks import compute_mask_consistency

TAG = 0


def generate_features(seed, image_count=16):
    """Return features and the true concept of each cell: three bands, a tag, and a region unique to each image."""
    generator = torch.Generator().manual_seed(seed)
    concepts = (1 + torch.arange(12) // 4)[:, None].expand(image_count, 12, 12).clone()
    for index, (row, column) in enumerate(torch.randint(7, (image_count, 2), generator=generator).tolist()):
        concepts[index, 9:, 9:] = 4 + index
        concepts[index, row : row + 2, column : column + 2] = TAG
    noise = 0.05 * torch.randn(*concepts.shape, 64, generator=generator)
    return F.normalize(F.one_hot(concepts, 64) + noise, dim=-1), concepts


@pytest.mark.parametrize("seed", range(3))
def test_cluster_concepts_small_recurring_tag_is_one_concept_and_unique_regions_are_none(seed):
    features, concepts = generate_features(seed)
    masks = cluster_concepts(features)
    assert any(torch.equal(mask, concepts == TAG) for mask in masks)
    assert not masks[:, concepts > 3].any()


def test_cell_detector_held_out_images_find_exactly_the_concept():
    features, concepts = generate_features(0)
    negatives = features[:, 9:, :9].flatten(1, 2).repeat(1, 6, 1)[:, :144]
    detector = CellDetector.fit(features.flatten(1, 2), (concepts == TAG).flatten(1), negatives)
    features, concepts = generate_features(1)
    assert ((detector(features) > 0) == (concepts == TAG)).float().mean() > 0.998


def test_mask_consistency_same_concept_is_high_and_random_concept_is_low():
    features, concepts = generate_features(0)
    random_bands = (1 + torch.arange(len(concepts)) % 3).view(-1, 1, 1)
    assert compute_mask_consistency(features.flatten(1, 2), (concepts == 2).flatten(1).float()) > 0.8
    assert compute_mask_consistency(features.flatten(1, 2), (concepts == random_bands).flatten(1).float()) < 0.4
