"""The top-level settings of the latent method."""

from dataclasses import dataclass
from typing import Any

from cfxlab.core.settings import MAX_INTEGER_SETTING, MethodSettings
from cfxlab.data.base import Dataset
from cfxlab.errors import require, require_number
from cfxlab.latent.solver_settings import PCGSettings
from cfxlab.latent.validation import require_enough_images


@dataclass(kw_only=True)
class LatentSettings(MethodSettings):
    """The keys of PCG and its baselines. `solver` is a `LatentSolver`, and `loss` a `LatentLoss`."""

    generator: Any = None  # a module from latents to images
    perceptual: Any = None  # the robust network that measures a path's length
    judge: Any = None  # another robust network, which only the metrics use
    geometry: Any = None  # maps latents to the layers in which a path's length is measured
    inversion: Any = None  # finds the latent at which the generator reconstructs an image
    batch: int = 32  # the number of queries that are solved together
    layers: list[str] | None = None  # the perceptual network's layers; null takes the last of each size
    energy_layers: int | None = 2  # the number of those layers in the energy, from the first, or null for all
    segments: int = PCGSettings.segments  # the number of segments in a path of PCG
    half: bool = False  # whether PCG computes energies in bfloat16 where the hardware supports it
    # The counterfactual: `photo` adds the generator's change to the query, and `generator` is the generated image.
    picture: str = "photo"
    # The number of typical images of the target class from which PCG takes the nearest, or null for all images.
    exemplars: int | None = 32
    check: bool = True  # whether to stop if the dataset is unsuitable for the method
    min_photos: int = 0  # the minimum number of training images for the generator

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("batch", self.batch, 1, MAX_INTEGER_SETTING, integer=True)
        require(self.picture in ("photo", "generator"), f"picture must be photo or generator, but is {self.picture!r}.")
        require_number("min_photos", self.min_photos, integer=True)
        if self.exemplars is not None:
            require_number("exemplars", self.exemplars, 1, integer=True)

    def check_data(self, dataset: Dataset) -> None:
        """Validate `dataset`, and reject one with fewer than `min_photos` training images."""
        super().check_data(dataset)
        if self.check:
            require_enough_images(sum(sample.split != "test" for sample in dataset.samples), self.min_photos)


@dataclass
class PhotoSettings:
    """The top-level defaults for natural images, where they differ from `LatentSettings`.

    The geometry there is `robust_unit`.
    """

    energy_layers: int = 3
    segments: int = 4


@dataclass
class PhotoLossSettings:
    """The loss's defaults for natural images, where they differ from `LatentLoss`.

    A large latent space contains adversarial changes, which flip the classifier without resembling the target. The
    robust network's class loss excludes most of them. That loss is hard to lower, so a small weight λ is enough.
    """

    weight: float = 10.0
    stages: int = 3
    robust: float = 3.0


@dataclass
class SingleModelLossSettings:
    """The loss's defaults for natural images with `second_model=none`, where they differ from `LatentLoss`.

    With few steps at a high λ, the search has little chance to find a change that only fools the classifier.
    """

    weight: float = 10000.0
    steps: int = 8
