"""The settings that all methods share. Each method's dataclass extends them."""

from dataclasses import dataclass, field
from typing import Any

from cfxlab.data.base import Dataset
from cfxlab.errors import require, require_number
from cfxlab.training.settings import FineTuning

DEFAULT_MEMORY_GB = 2.0
MAX_INTEGER_SETTING = 1e9
# The splits of each pool. A pool is the set of images from which reference images of a class are drawn.
POOLS = {"test": ("test",), "all": ("test", "train"), "mirrored": ("test", "train", "mirrored")}


@dataclass(kw_only=True)
class MethodSettings:
    """Each field is a top-level key of the config.

    `solver` and `loss` hold instantiated objects. Any other config group holds either an object or a `LazyFactory`,
    which `Runtime.build` instantiates on demand.
    """

    model: Any = None  # the classifier
    solver: Any = None
    loss: Any = None
    metric: Any = None  # a mapping of metric functions
    # The class to reach. `runner_up` is the model's second choice, or the true class if the model is wrong; `confusion`
    # is the class that the query's class is most often mistaken for; anything else is the name of a class.
    target: str = "runner_up"
    seed: int = 0  # the seed of the run's random choices, such as its queries and their reference images
    train: FineTuning = field(default_factory=FineTuning)

    def __post_init__(self) -> None:
        require_number("seed", self.seed, 0, MAX_INTEGER_SETTING, integer=True)

    def check_data(self, dataset: Dataset) -> None:
        """Raise `UserError` if `dataset` is incompatible with these settings. It runs before any network is loaded."""
        require(
            dataset.parts or not getattr(self.loss, "lambda2", 0),
            "The parts loss needs keypoints, and this dataset has none. Set dataset.keypoints, or loss.lambda2=0.",
        )


@dataclass
class OwnPhotoSettings:
    """The defaults for users' own images, in the `folder` experiment and the Python classes.

    They override those of `ExampleSettings`, which are the papers'.
    """

    distractors: int = 10


@dataclass(kw_only=True)
class ExampleSettings(MethodSettings):
    """The settings of methods that take their edits from reference images of the target class."""

    aux: Any = None  # a self-supervised network whose features measure the similarity of image regions
    distractors: int = 20  # the number of images of the target class that are drawn for each query
    # The images to draw from: `test`, `all` (test and train), or `mirrored` (those and their mirror images).
    pool: str = "all"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("distractors", self.distractors, 1, MAX_INTEGER_SETTING, integer=True)
        require(self.pool in POOLS, f"pool must be test, all or mirrored, not {self.pool!r}.")
