"""MNIST (LeCun, Cortes and Burges)."""

from pathlib import Path

import numpy as np
import torchvision
from PIL import Image

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.settings import MnistSettings
from cfxlab.data.verified_files import compute_bytes_hash
from cfxlab.errors import UserError, summarize_error
from cfxlab.utils.cache import Cache

PADDING = ((0, 0), (2, 2), (2, 2))  # makes the side 32, which a generator reaches by doubling


class Mnist(Dataset):
    """The digits with their official split, from the directory `root` or else downloaded into the cache."""

    def __init__(self, root: str | Path | None = MnistSettings.root, cache: Cache | None = None) -> None:
        cache = cache or Cache()
        directory = Path(root).expanduser() if root else cache.get_directory("downloads")
        try:
            with cache.lock("mnist"):
                sources = {
                    split: torchvision.datasets.MNIST(directory, train=split == "train", download=not root)
                    for split in ("train", "test")
                }
        except (RuntimeError, AssertionError, ValueError) as error:
            if root:
                cause = f"{directory} has no complete MNIST/raw"
            else:
                cause = f"The download failed ({summarize_error(error)})"
            raise UserError(f"{cause}. Set dataset.root to the directory that holds MNIST/.") from error
        self._digits = {split: np.pad(source.data.numpy(), PADDING) for split, source in sources.items()}
        samples = [
            Sample(f"{split}/{index}", label, split, digest=compute_bytes_hash(self._digits[split][index].tobytes()))
            for split, source in sources.items()
            for index, label in enumerate(source.targets.tolist())
        ]
        super().__init__([str(digit) for digit in range(10)], samples)

    def render(self, sample: Sample) -> Image.Image:
        """Return the digit as a 32 × 32 RGB image."""
        split, index = sample.id.split("/")
        return Image.fromarray(self._digits[split][int(index)]).convert("RGB")
