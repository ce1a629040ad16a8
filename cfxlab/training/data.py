"""The data module for all training: random batches that depend only on the seed and the step number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import lightning as L
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.images.preprocess import Preprocess, to_float_tensor
from cfxlab.inference.store import Store
from cfxlab.training.samples import get_labeled_samples, require_two_classes
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.transfer import upload

STEPS_PER_EPOCH = 100  # validation and a checkpoint follow each epoch
VALIDATION_IMAGE_COUNT = 128
SEED_STRIDE = 1_000_003  # separates the per-step seeds of consecutive values of `seed`


@dataclass
class Batch:
    """Labeled images."""

    images: Tensor  # [n, 3, h, w] in [0, 1]
    labels: Tensor  # [n]
    step: int = 0
    rng: torch.Generator | None = None  # for the step's other random draws


class TrainingDataModule(L.LightningDataModule):
    """Batches that are determined by the step number, so that resuming from a checkpoint needs no random state.

    Args:
        dataset: The training and test images. Unlabeled ones are ignored.
        preprocess: Crops and resizes the images.
        store: Caches the crops in memory.
        batch_size: The number of images in a batch.
        mirror: Whether half of each training batch is flipped horizontally.
        max_shift: The largest translation of a training batch, as a fraction of the image's shorter side.
        seed: The seed of the batches.
    """

    def __init__(
        self,
        dataset: Dataset,
        preprocess: Preprocess,
        store: Store,
        *,
        batch_size: int,
        mirror: bool,
        max_shift: float,
        seed: int,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.preprocess = preprocess
        self.store = store
        self.batch_size = batch_size
        self.mirror = mirror
        self.max_shift = max_shift
        self.seed = seed
        self.train_samples = get_labeled_samples(dataset, "train")
        self.test_samples = sorted(get_labeled_samples(dataset, "test"), key=lambda sample: compute_hash(sample.id))
        self._crop_key = compute_hash("crop", vars(preprocess))
        require_two_classes(self.train_samples, "Training")

    @property
    def key(self) -> str:
        """A hash of everything that the batches depend on."""
        return compute_hash(
            self.dataset.digest, vars(self.preprocess), self.batch_size, self.mirror, self.max_shift, self.seed
        )

    def load_batch(self, samples: Sequence[Sample]) -> Batch:
        """Load `samples` on the CPU, without augmentation."""
        crops = {sample: self.store.get((self._crop_key, sample)) for sample in samples}
        if missing := [sample for sample, pixels in crops.items() if pixels is None]:
            for sample, pixels in zip(missing, self.preprocess.load_batch(self.dataset, missing), strict=True):
                crops[sample] = pixels.permute(1, 2, 0).clone()
                self.store.put((self._crop_key, sample), crops[sample], pixels.nbytes)
        images = torch.stack([crops[sample] for sample in samples]).permute(0, 3, 1, 2)  # type: ignore[misc]
        return Batch(to_float_tensor(images, torch.device("cpu")), torch.tensor([sample.label for sample in samples]))

    def sample_batch(self, step: int) -> Batch:
        """Return the augmented training batch of `step`."""
        rng = torch.Generator().manual_seed(self.seed * SEED_STRIDE + step)
        indices = torch.randint(len(self.train_samples), (self.batch_size,), generator=rng)
        batch = self.load_batch([self.train_samples[index] for index in indices.tolist()])
        images = batch.images
        if self.mirror:
            images[::2] = images[::2].flip(3)
        if max_offset := round(self.max_shift * min(self.preprocess.size)):
            offset_y, offset_x = torch.randint(-max_offset, max_offset + 1, (2,), generator=rng).tolist()
            images = F.pad(images, (offset_x, -offset_x, offset_y, -offset_y), mode="replicate")
        return Batch(images.contiguous(memory_format=torch.channels_last), batch.labels, step, rng)

    def iterate_test_batches(self, count: int) -> Iterator[Batch]:
        """Yield batches of up to `count` test images in total, the same ones on every call."""
        return map(self.load_batch, batched(self.test_samples[:count], self.batch_size))

    def train_dataloader(self) -> DataLoader:
        """Return a loader of the current epoch's batches."""

        def sample_epoch_batch(index: int) -> Batch:
            assert self.trainer is not None
            return self.sample_batch(self.trainer.current_epoch * STEPS_PER_EPOCH + index)

        return DataLoader(range(STEPS_PER_EPOCH), batch_size=None, collate_fn=sample_epoch_batch)  # type: ignore[arg-type]

    def val_dataloader(self) -> DataLoader:
        """Return a loader of a few test images. They are used only for the curves, and never for model selection."""
        return DataLoader(list(self.iterate_test_batches(VALIDATION_IMAGE_COUNT)), batch_size=None)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        """Move the tensors of `batch` to `device`. Its `rng` stays on the CPU."""
        return Batch(upload(batch.images, device), upload(batch.labels, device), batch.step, batch.rng)
