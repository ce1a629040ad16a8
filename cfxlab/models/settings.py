"""The keys and defaults of the config groups that load published networks or the user's own."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class PreprocessSettings:
    """Overrides of a classifier's preprocessing. A key that is null keeps the model's value."""

    size: Any = None  # the input's side, or `[height, width]`; here and below, null keeps the model's own value
    # The image's short side before the center crop, or `[height, width]` for both sides. Alone, it also sets `size`,
    # unless the model declares a size that is smaller than that short side.
    resize: Any = None
    mean: Any = None  # the mean that is subtracted from values in [0, 1]: one number, or one for each channel
    std: Any = None  # the standard deviation by which they are then divided
    interpolation: str | None = None  # the filter of the resize, such as `bilinear` or `bicubic`
    antialias: bool | None = None  # whether the resize is antialiased
    squash: bool | None = None  # whether both sides are resized, regardless of the image's aspect ratio
    color_mode: str | None = None  # the input's channels: `rgb`, `bgr` or `grey`; `mean` and `std` stay in RGB order
    transform: Any = None  # a `_target_` that returns your own transform, instead of the other keys of `preprocess`


@dataclass
class ClassifierSettings:
    """The arguments of `cfxlab.load_classifier`."""

    name: str | None = None  # a timm name, torchvision/NAME, a Hugging Face name or directory, or an ONNX file
    network: Any = None  # a `_target_` that returns an `nn.Module`, instead of a name
    checkpoint: str | None = None  # a path, a URL or `hf://owner/repo/file`; null loads the published weights
    # Whether to fit the last layer to the dataset; null does so for the ImageNet weights of a plain name,
    # unless the classes are ImageNet's ids.
    fit: bool | None = False
    cut: str | None = None  # the trunk's last layer, for cell swaps; null detects it
    # The number of positions of that layer along a cell's side; null selects 2 for a transformer, otherwise 1.
    merge: int | None = None
    classes: Any = None  # the class names in the model's order, as a list or a file
    output: Any = None  # which of several outputs holds the class scores; null detects it
    probabilities: bool | None = None  # whether those scores are probabilities; null detects it
    # Whether each score is an independent binary label; null detects it, except from raw logits.
    multi_label: bool | None = None
    label: str | None = None  # the label of a multi-label model to explain, if the target names none
    weights: str | None = None  # the weight set to load from a checkpoint that holds several
    arguments: dict[str, Any] = field(default_factory=dict)  # the arguments of a named model's constructor
    preprocess: PreprocessSettings = field(default_factory=PreprocessSettings)


@dataclass
class DinoSettings:
    """DINOv2, as the auxiliary network."""

    name: str = "vit_small_patch14_dinov2.lvd142m"  # the network's name in timm
    size: int = 224  # the side of its input


@dataclass
class StyleGAN2Settings:
    """A published StyleGAN2, as the generator."""

    checkpoint: str = "???"  # a .pt, .pkl or .safetensors file, or its URL
    space: str = "w"  # the latent space in which paths run: `w` or `z`
    size: int | None = 256  # the side to which larger images are downsampled by averaging
    # The mapping network's learning rate multiplier; null uses the file's value, or else 0.01.
    lr_multiplier: float | None = None
