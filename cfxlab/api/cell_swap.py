"""The explainer for cell swaps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cfxlab.api.explainer import DataSource, Explainer, Model, copy_or_load_classifier, create_runtime
from cfxlab.cells import metrics as cell_metrics
from cfxlab.cells.method import CellSwapMethod
from cfxlab.cells.objective import CellLoss
from cfxlab.cells.search import CellSolver
from cfxlab.cells.swap import create_solver
from cfxlab.core.runtime import LazyFactory
from cfxlab.core.settings import ExampleSettings, MethodSettings, OwnPhotoSettings
from cfxlab.explanation import Explanation
from cfxlab.models.networks.auxiliary import Dino


class CellSwap(Explainer):
    """Explains a classifier by replacing cells of a feature map with cells from images of the target class."""

    def __init__(
        self,
        model: Model,
        photos: DataSource,
        *,
        keypoints: str | Path | None = None,
        groups: Mapping[str, Sequence[str]] | None = None,
        cache_dir: str | Path | None = None,
        device: str | torch.device | None = None,
        **dataset: Any,
    ) -> None:
        """Load the classifier and the dataset. Each image's features are computed once and cached.

        Args:
            model: The result of `load_classifier`, or a name, a module or a function for it to load.
            photos: The dataset that distractors are drawn from: anything that `as_dataset` accepts.
            keypoints: The path of the keypoint annotations, as in the config key `dataset.keypoints`.
            groups: The parts in each coarse group, by the group's name, as in `dataset.groups`.
            cache_dir: The cache directory. The default is `$CFXLAB_CACHE`, or else the user's cache directory.
            device: The device to compute on. The default is a GPU if there is one.
            **dataset: Any other `dataset.` config keys.
        """
        settings = ExampleSettings(
            model=copy_or_load_classifier(model),
            solver=create_solver("screened", 1.0, None),
            loss=CellLoss(),
            metric={"keypoints": cell_metrics.measure_keypoints, "pixel_flips": cell_metrics.measure_pixel_flips},
            aux=LazyFactory.from_function(Dino),
            distractors=OwnPhotoSettings.distractors,
        )
        runtime = create_runtime(photos, cache_dir, device, keypoints=keypoints, groups=groups, **dataset)
        super().__init__(CellSwapMethod, settings, runtime)

    def explain_many(
        self,
        photos: DataSource,
        target: str = MethodSettings.target,
        *,
        solver: str | CellSolver = "screened",
        distractors: int = OwnPhotoSettings.distractors,
        keep: float = 1.0,
        max_edits: int | None = None,
        seed: int = MethodSettings.seed,
        **loss: Any,
    ) -> list[Explanation]:
        """Find, for each image, the cell edits that change the model's prediction to `target`.

        Args:
            photos: A list of images in any form that `explain` accepts, or anything that `as_dataset` accepts.
            target: The target class, as in `explain`.
            solver: "greedy", "screened", "beam", or a solver instance.
            distractors: The number of images of the target class that are drawn for each query.
            keep: The fraction of cell pairs to consider. The most similar pairs are kept.
            max_edits: The maximum number of edits, or None for no limit.
            seed: The seed for drawing the distractors.
            **loss: The config keys of `loss=cells`, such as `lambda2`.

        Returns:
            An explanation for each image, in order.
        """
        return self._explain_with_overrides(
            photos,
            target=target,
            solver=create_solver(solver, keep, max_edits),
            loss=CellLoss(**loss),
            distractors=distractors,
            seed=seed,
        )
