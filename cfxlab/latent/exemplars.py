"""Select exemplars: the training images of the target class at which the paths of PCG's first phase end."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from cfxlab.data.base import Sample
from cfxlab.latent.loss import compute_log_odds
from cfxlab.latent.networks import LatentNetworks
from cfxlab.latent.problem import Network
from cfxlab.models.networks.resampling import average_pool
from cfxlab.utils.transfer import download

CANDIDATE_COUNT = 8  # nearest images that are tried as a query's exemplar
DESCRIPTOR_SIDE = 4  # feature maps are pooled to this height and width before images are compared
SHORTLIST_FACTOR = 4  # the model, which may be large, classifies this many images per requested typical image


class ExemplarFinder:
    """Finds, for each query, a similar image that is typical of the target class.

    Args:
        networks: The latent method's networks.
        references: The training images to choose from.
        classes: The model's class index for the label of each.
    """

    def __init__(self, networks: LatentNetworks, references: Sequence[Sample], classes: Sequence[int]) -> None:
        self.networks = networks
        self.references = references
        self.classes = torch.tensor(classes, device=networks.runtime.device)
        self._labels = list(classes)
        # The typical samples and their descriptors, by target class and sample count.
        self._pools: dict[tuple[int, int | None], tuple[list[Sample], Tensor]] = {}

    @cached_property
    def judge_features(self) -> tuple[Tensor, Tensor]:
        """The judge's last hidden layer [references, features] on the references, and their classes [references]."""
        network = self.networks.judge.compute_hidden_features
        return self.networks.extract_features("Judging the references", self.references, network), self.classes

    def select_typical(self, target: int, count: int | None) -> list[Sample]:
        """Select the `count` most confidently classified images of a class, and at most half of it. None selects all.

        The image of a class that is nearest to a query of another class tends to lie on the decision boundary.
        Confidence is the model's log-odds, plus the robust network's if that is accurate on these classes.
        """
        networks = self.networks
        samples = [sample for sample, label in zip(self.references, self._labels, strict=True) if label == target]
        if count is None:
            return samples

        def compute_confidence(label: str, samples: Sequence[Sample], network: Network) -> Tensor:
            logits = networks.extract_features(label, samples, network)
            return compute_log_odds(logits, self.classes.new_full((len(samples),), target)).nan_to_num(-torch.inf)

        count = min(count, math.ceil(len(samples) / 2))
        confidence = torch.zeros(len(samples), device=self.classes.device)
        if networks.robust_logits:
            confidence = compute_confidence("Finding typical images", samples, networks.robust_logits)
        shortlist = confidence.argsort(descending=True, stable=True)[: SHORTLIST_FACTOR * count]
        samples = [samples[index] for index in shortlist.tolist()]
        model_confidence = compute_confidence("Classifying typical images", samples, networks.classifier.compute_logits)
        confidence = confidence[shortlist] + model_confidence
        return [samples[index] for index in confidence.argsort(descending=True, stable=True)[:count].tolist()]

    def find(
        self, images: Tensor, target: Tensor, micro_batch_size: int, count: int | None
    ) -> tuple[Tensor, list[Sample | None]]:
        """Find each query's nearest typical image whose reconstruction the model assigns to the target class.

        Args:
            images: [n, 3, h, w] the queries.
            target: [n] their target classes.
            micro_batch_size: The number of images that are inverted together.
            count: The number of typical images per class, or None for all images.

        Returns:
            The exemplars' latents [n, d], and their samples, with None where no candidate keeps its class.
        """
        networks = self.networks
        targets = target.tolist()
        descriptors = torch.cat(list(map(self._compute_descriptors, images.split(micro_batch_size))))
        rankings = download(*map(partial(self._rank_candidates, count=count), descriptors, targets, strict=True))
        candidates = [
            [self._pools[label, count][0][index] for index in ranking]
            for label, ranking in zip(targets, rankings, strict=True)
        ]

        exemplars: list[Sample | None] = [None] * len(images)
        latents = torch.zeros_like(networks.generator.encode(images))
        for rank in range(CANDIDATE_COUNT):
            pending = {
                row: ranked[rank] for row, ranked in enumerate(candidates) if not exemplars[row] and rank < len(ranked)
            }
            if not pending:
                break
            samples = list(dict.fromkeys(pending.values()))  # queries often have the same candidate
            inverted = networks.invert(networks.load_images(samples), micro_batch_size)
            predictions = networks.classify_latents(inverted, micro_batch_size)
            for row, sample in pending.items():
                index = samples.index(sample)
                latents[row] = inverted[index]
                exemplars[row] = sample if predictions[index] == targets[row] else None
        return latents, exemplars

    def _compute_descriptors(self, images: Tensor) -> Tensor:
        """Return the perceptual layers [n, features], pooled to fit in memory and weighted as in a path's energy."""
        layers = self.networks.perceptual.compute_feature_maps(images)
        pooled = [average_pool(layer, [min(DESCRIPTOR_SIDE, layer.shape[-1])] * 2).flatten(1) for layer in layers]
        return torch.cat([layer / layer.shape[1] ** 0.5 for layer in pooled], dim=1)

    def _rank_candidates(self, descriptor: Tensor, target: int, count: int | None) -> Tensor:
        """Return the indices of one query's candidates in the pool of its target, nearest first."""
        if (target, count) not in self._pools:
            samples = self.select_typical(target, count)
            features = self.networks.extract_features("Describing the references", samples, self._compute_descriptors)
            self._pools[target, count] = samples, features
        _, pool_descriptors = self._pools[target, count]
        return (pool_descriptors - descriptor).square().sum(1).argsort(stable=True)[:CANDIDATE_COUNT]
