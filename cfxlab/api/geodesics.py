"""The explainer for PCG and its baselines."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from cfxlab.api.explainer import DataSource, Explainer, Model, copy_or_load_classifier, create_runtime
from cfxlab.core.runtime import LazyFactory
from cfxlab.core.settings import MethodSettings
from cfxlab.explanation import Explanation
from cfxlab.latent import geometry
from cfxlab.latent import metrics as latent_metrics
from cfxlab.latent.inversion import Inversion
from cfxlab.latent.loss import LatentLoss
from cfxlab.latent.method import LatentMethod
from cfxlab.latent.pcg import PCG
from cfxlab.latent.problem import LatentSolver
from cfxlab.latent.settings import LatentSettings, PhotoLossSettings, PhotoSettings, SingleModelLossSettings
from cfxlab.models.classifier import Classifier
from cfxlab.models.copying import copy_module
from cfxlab.models.networks.stylegan2 import StyleGAN2, StyleSpace
from cfxlab.training.classifiers import train_small_classifier, train_small_judge, train_small_robust_network
from cfxlab.training.generators import train_small_generator
from cfxlab.training.settings import SmallGeneratorSettings


class Geodesics(Explainer):
    """Explains a classifier with PCG, which follows a geodesic in a generator's latent space."""

    def __init__(
        self,
        model: Model | None,
        photos: DataSource,
        *,
        generator: nn.Module | None = None,
        perceptual: Classifier | None = None,
        judge: Classifier | None = None,
        picture: Literal["photo", "generator"] = "photo",
        second_model: bool = True,
        check: bool = LatentSettings.check,
        cache_dir: str | Path | None = None,
        device: str | torch.device | None = None,
        **dataset: Any,
    ) -> None:
        """Load the networks and the dataset. Any network that is None is trained on the dataset once, and cached.

        The caller's networks are not modified.

        Args:
            model: The result of `load_classifier`, or a name, a module or a function for it to load.
            photos: The dataset for training and for the exemplars: anything that `as_dataset` accepts.
            generator: A module that maps latents to images, such as the result of `load_generator`.
            perceptual: The adversarially robust classifier in whose features a path's length is measured.
            judge: Another robust classifier, which only the metrics use.
            picture: "photo" adds the generator's change to the full-size query. "generator" uses the generated image
                itself as the counterfactual.
            second_model: Whether the class loss of `perceptual` guides the search too. False explains `model` alone,
                as `second_model=none` does.
            check: Whether to raise `UserError` if the dataset is unsuitable for PCG.
            cache_dir: The cache directory. The default is `$CFXLAB_CACHE`, or else the user's cache directory.
            device: The device to compute on. The default is a GPU if there is one.
            **dataset: The `dataset.` config keys.
        """
        if generator is not None:
            generator = StyleSpace(generator) if isinstance(generator, StyleGAN2) else copy_module(generator)

        def resolve_classifier(classifier: Model | None, train_default: Callable[..., Any]) -> Classifier | LazyFactory:
            if classifier is None:
                return LazyFactory.from_function(train_default)
            return copy_or_load_classifier(classifier)

        create_geometry = geometry.create_robust_unit_geometry if second_model else geometry.create_robust_geometry
        defaults = PhotoSettings if second_model else LatentSettings
        settings = LatentSettings(
            model=resolve_classifier(model, train_small_classifier),
            generator=LazyFactory.from_function(train_small_generator) if generator is None else generator,
            perceptual=resolve_classifier(perceptual, train_small_robust_network),
            judge=resolve_classifier(judge, train_small_judge),
            geometry=LazyFactory.from_function(create_geometry, depth=defaults.energy_layers),
            inversion=Inversion(),
            solver=PCG(segments=defaults.segments),
            loss=LatentLoss(**vars(PhotoLossSettings() if second_model else SingleModelLossSettings())),
            picture=picture,
            check=check,
            min_photos=SmallGeneratorSettings.latent if generator is None else 0,
            metric={"closeness": latent_metrics.measure_closeness, "faithfulness": latent_metrics.measure_faithfulness},
        )
        super().__init__(LatentMethod, settings, create_runtime(photos, cache_dir, device, **dataset))

    def explain_many(
        self,
        photos: DataSource,
        target: str = MethodSettings.target,
        *,
        solver: LatentSolver | None = None,
        **loss: Any,
    ) -> list[Explanation]:
        """Find, for each image, a latent path that changes the model's prediction to `target`.

        Args:
            photos: A list of images in any form that `explain` accepts, or anything that `as_dataset` accepts.
            target: The target class, as in `explain`.
            solver: A solver to use instead of PCG, such as `cfxlab.latent.baselines.VSGD()`.
            **loss: The config keys of `loss=latent`, such as `weight`.

        Returns:
            An explanation for each image, in order.
        """
        solver = solver or self.method.settings.solver
        latent_loss = LatentLoss(**vars(self.method.settings.loss) | loss)
        return self._explain_with_overrides(photos, target=target, solver=solver, loss=latent_loss)
