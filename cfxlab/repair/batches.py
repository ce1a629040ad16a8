"""Draw the counterbalanced batches that a repair trains on."""

from collections import Counter

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from cfxlab.audit.serialization import compute_cue_hash
from cfxlab.repair.counterbalancing import PairFactory, interleave_pairs
from cfxlab.repair.training_set import TrainingSet
from cfxlab.training.data import SEED_STRIDE, Batch, TrainingDataModule
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.transfer import upload

MIN_TARGET_FRACTION = 0.125  # of a batch is drawn from the cues' classes, however many classes there are
MAX_SHIFT = 0.04  # of a batch, as a fraction of the crop's shorter side


class PairDataModule(TrainingDataModule):
    """Class-balanced batches of pairs on the device: image 2i lacks a cue, and image 2i + 1 contains it.

    Args:
        pairs: Edits the images.
        training_set: The images to draw from.
        batch_size: The number of pairs in a batch.
        seed: The seed of the batches.
    """

    def __init__(self, pairs: PairFactory, training_set: TrainingSet, *, batch_size: int, seed: int) -> None:
        images = pairs.images
        preprocess = images.classifier.preprocess
        super().__init__(
            images.dataset,
            preprocess,
            images.store,
            batch_size=batch_size,
            mirror=False,
            max_shift=MAX_SHIFT,
            seed=seed,
        )
        self.pairs = pairs
        self.train_samples = training_set.train_samples
        self.test_samples = []
        self._labels = np.array([training_set.labels[sample] for sample in self.train_samples])
        class_sizes = Counter(self._labels.tolist())
        weights = np.array([1 / class_sizes[label] for label in self._labels.tolist()])
        is_target = np.isin(self._labels, [cue.target for cue in pairs.cues])
        if is_target.any():
            min_odds = MIN_TARGET_FRACTION / (1 - MIN_TARGET_FRACTION)
            weights[is_target] *= max(1, min_odds * weights[~is_target].sum() / weights[is_target].sum())
        self._probabilities = weights / weights.sum()

    @property
    def key(self) -> str:
        """A hash of the images, their labels, features and masks, and the cues."""
        cues = [(cue.target, compute_cue_hash(cue)) for cue in self.pairs.cues]
        sample_ids = [sample.id for sample in self.train_samples]
        annotations = self.dataset.annotation_hashes.get("masks")
        return compute_hash(super().key, self.pairs.images.key, annotations, sample_ids, self._labels, cues)

    @torch.no_grad()
    def sample_batch(self, step: int) -> Batch:
        """Sample the pairs of `step`. Nothing is mirrored, since the model's classes may depend on left and right."""
        rng = np.random.default_rng([self.seed, step])
        indices = rng.choice(len(self.train_samples), self.batch_size, p=self._probabilities)
        batch = self.pairs.images.load([self.train_samples[index] for index in indices])
        images = interleave_pairs(self.pairs.create_pairs(batch, rng))
        shift_x, shift_y = np.rint(rng.uniform(-1, 1, 2) * self.max_shift * min(images.shape[2:])).astype(int).tolist()
        images = F.pad(images, (shift_x, -shift_x, shift_y, -shift_y), mode="replicate")
        labels = upload(self._labels[indices].repeat(2), images.device)
        generator = torch.Generator().manual_seed(self.seed * SEED_STRIDE + step)
        return Batch(images.contiguous(memory_format=torch.channels_last), labels, step, generator)

    def val_dataloader(self) -> DataLoader:
        """Return an empty loader: the repair validates after each round."""
        return DataLoader([], batch_size=None)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Return `batch`, which is on the device already."""
        return batch
