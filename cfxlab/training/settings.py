"""The keys and defaults of fine-tuning, and of the small networks that are trained on first use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from cfxlab.errors import require, require_number

CurveCallback = Callable[[Mapping[str, float]], None]  # receives one point of the training curves

MAX_EVALUATION_IMAGES = 1000  # the most test images that a trained network is evaluated on


@dataclass
class FineTuning:
    """The hyperparameters with which `task=train` fine-tunes a classifier."""

    epochs: float = 10.0  # the number of epochs of `task=train`
    rate: float = 0.0001  # the learning rate of `task=train`
    batch: int = 32  # the batch size of `task=train`
    layers: str = "all"  # what `task=train` trains: `all`, or the `head` after `model.cut`, on cached features

    def __post_init__(self) -> None:
        require_number("train.epochs", self.epochs)
        require_number("train.rate", self.rate)
        require_number("train.batch", self.batch, 2, integer=True)
        require(self.layers in ("all", "head"), f"train.layers must be all or head, but is {self.layers!r}.")


@dataclass(kw_only=True)
class SmallClassifierSettings:
    """A small convolutional classifier."""

    size: int = 64  # the height and width of its input, in pixels
    # The channels of each stage; every stage halves the resolution.
    widths: list[int] = field(default_factory=lambda: [16, 32, 48, 64])
    local: bool = False  # whether the receptive field of each last-stage cell is limited to about its own pixels
    cut: str | None = "stages"  # the last layer of its trunk
    steps: int = 1000  # the number of training steps
    rate: float = 0.01  # the peak learning rate
    epsilon: float = 0.0  # the radius of the L2 attack that it is trained against
    mirror: bool = True  # whether training flips half of the images horizontally
    seed: int = 0  # the seed of its initial weights and its batches

    def __post_init__(self) -> None:
        require_number("steps", self.steps, 1, integer=True)
        require_number("epsilon", self.epsilon)


@dataclass(kw_only=True)
class SmallRobustSettings(SmallClassifierSettings):
    """The adversarially trained network in whose feature space PCG measures path length."""

    epsilon: float = 1.0
    seed: int = 1


@dataclass(kw_only=True)
class SmallJudgeSettings(SmallRobustSettings):
    """The evaluation model: a second robust network, which differs in width and seed."""

    widths: list[int] = field(default_factory=lambda: [24, 48, 64, 80])
    seed: int = 2


@dataclass(kw_only=True)
class SmallGeneratorSettings:
    """A variational autoencoder."""

    size: int = 64  # the height and width of its images, in pixels
    latent: int = 512  # the dimension of the latent space
    widths: list[int] = field(default_factory=lambda: [24, 48, 96])  # the channels at each resolution
    spatial: bool = True  # whether the latent is a coarse grid
    grey: bool = False  # whether its images are grayscale
    steps: int = 6000  # the number of training steps
    rate: float = 0.002  # the peak learning rate
    prior: float = 2e-5  # the weight of the KL term
    critic: float = 0.005  # the weight of the patch critic
    mirror: bool = True  # whether training flips half of the images horizontally
    seed: int = 0  # the seed of its initial weights and its batches

    def __post_init__(self) -> None:
        require_number("generator.steps", self.steps, 1, integer=True)
        stride = 2 ** len(self.widths)
        require(self.size % stride == 0, f"generator.size must be a multiple of {stride}, but is {self.size}.")
        cell_count = (self.size // stride) ** 2
        require(
            not self.spatial or self.latent % cell_count == 0,
            f"A spatial generator.latent must be a multiple of {cell_count}, but is {self.latent}.",
        )
