"""The explainer for transplants, audits and repairs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from cfxlab.api.explainer import (
    DataSource,
    Explainer,
    Model,
    copy_or_load_classifier,
    create_runtime,
    require_known_options,
)
from cfxlab.audit.finding_list import Findings
from cfxlab.audit.findings import Finding
from cfxlab.audit.method import AuditMethod
from cfxlab.audit.serialization import NamedCue
from cfxlab.audit.settings import DEFAULT_LIMIT, AuditSettings, to_name_list
from cfxlab.core.conclusion import Scope
from cfxlab.core.runtime import LazyFactory
from cfxlab.core.settings import ExampleSettings, MethodSettings, OwnPhotoSettings
from cfxlab.data.base import ImageSource
from cfxlab.errors import require, require_number
from cfxlab.explanation import Explanation
from cfxlab.models.copying import copy_module
from cfxlab.models.networks.auxiliary import Dino
from cfxlab.repair.method import Repaired, RepairMethod
from cfxlab.repair.settings import RepairSettings, RepairTraining
from cfxlab.transplant import metrics as transplant_metrics
from cfxlab.transplant.method import TransplantMethod
from cfxlab.transplant.settings import TransplantLoss, TransplantSolver


class Transplant(Explainer):
    """Explains a classifier by transplanting regions from images of the target class. It also audits and repairs."""

    def __init__(
        self,
        model: Model,
        photos: DataSource,
        *,
        aux: nn.Module | Literal["dino", "none"] | None = "dino",
        cache_dir: str | Path | None = None,
        device: str | torch.device | None = None,
        **dataset: Any,
    ) -> None:
        """Load the networks and the dataset. Each image's features are computed once and cached.

        Args:
            model: The result of `load_classifier`, or a name, a module or a function for it to load.
            photos: The dataset that donors are drawn from: a directory with one subdirectory per class, a CSV file, or
                anything else that `as_dataset` accepts.
            aux: The network that matches regions between images: "dino" for DINOv2, a module that maps images in
                [0, 1] to feature maps, or None to use the model's own features and download nothing.
            cache_dir: The cache directory. The default is `$CFXLAB_CACHE`, or else the user's cache directory.
            device: The device to compute on. The default is a GPU if there is one.
            **dataset: The `dataset.` config keys, such as `keypoints`.
        """
        named_networks = {"dino": LazyFactory.from_function(Dino), "none": None, None: None}
        is_module = isinstance(aux, nn.Module)
        require(is_module or aux in named_networks, f"aux must be 'dino', None or a module, but is {aux!r}.")
        settings = ExampleSettings(
            model=copy_or_load_classifier(model),
            solver=TransplantSolver(),
            loss=TransplantLoss(),
            metric={
                "size": transplant_metrics.measure_size,
                "robustness": transplant_metrics.measure_robustness,
                "keypoints": transplant_metrics.measure_keypoints,
                "spill": transplant_metrics.measure_spill,
            },
            aux=copy_module(aux) if isinstance(aux, nn.Module) else named_networks[aux],
            distractors=OwnPhotoSettings.distractors,
        )
        super().__init__(TransplantMethod, settings, create_runtime(photos, cache_dir, device, **dataset))
        self._audits: list[Findings] = []  # a repair tests all findings of its audit again

    def explain_many(
        self,
        photos: DataSource,
        target: str = MethodSettings.target,
        *,
        distractors: int = OwnPhotoSettings.distractors,
        seed: int = MethodSettings.seed,
        **options: Any,
    ) -> list[Explanation]:
        """Find a counterfactual for each image.

        Args:
            photos: A list of images in any form that `explain` accepts, or anything that `as_dataset` accepts.
            target: The target class, as in `explain`.
            distractors: The number of images of the target class that are drawn as donors for each query.
            seed: The seed of that draw.
            **options: The config keys of `solver=transplant` and `loss=transplant`, such as `max_edits` or `second`.

        Returns:
            An explanation for each image, in order, with its `counterfactual` and `regions`.
        """
        solver_keys = vars(TransplantSolver()).keys()
        require_known_options(options, [*solver_keys, *vars(TransplantLoss())])
        solver = TransplantSolver(**{name: value for name, value in options.items() if name in solver_keys})
        loss = TransplantLoss(**{name: value for name, value in options.items() if name not in solver_keys})
        return self._explain_with_overrides(
            photos, target=target, distractors=distractors, seed=seed, solver=solver, loss=loss
        )

    def audit(
        self,
        classes: str | Sequence[str] | None = None,
        *,
        photo: ImageSource | None = None,
        box: Sequence[float] | None = None,
        limit: int = DEFAULT_LIMIT,
        seed: int = MethodSettings.seed,
        names: str = AuditSettings.names,
        saved: str | Path | None = None,
        ignore: str | Sequence[str] | None = None,
    ) -> Findings:
        """Find the cues that the model relies on for each class.

        Args:
            classes: The names of the classes to audit. The default is the most often confused ones.
            photo: With `box`, an image whose region is tested instead of searching for cues. If the region's effect is
                not significant, there is no finding.
            box: Left, top, right and bottom of that region, in pixels of the upright image.
            limit: The approximate number of images to use.
            seed: The seed for sampling those images.
            names: The image-text model that guesses the cues' names, as in the config key `names`.
            saved: The directory of an earlier audit, whose cues are tested instead of searching for any.
            ignore: With `saved`, the ids of the findings to test. The default is all.

        Returns:
            The findings, context first, with the audit's `verdict` and `metrics`.
        """
        require_number("limit", limit, 1, integer=True)
        settings = AuditSettings(
            **self._get_network_settings(),
            classes=None if classes is None else to_name_list(classes),
            box=None if box is None else list(box),
            names=names,
            audit=None if saved is None else str(saved),
            ignore=ignore,
            seed=seed,
        )
        method = AuditMethod.create(settings, self.method.runtime)
        sample = None if photo is None else method.dataset.create_query_sample(photo)
        findings = Findings(method.audit(Scope(limit=limit, photo=sample)))
        self._audits.append(findings)
        return findings

    def repair(self, ignore: Finding | Sequence[Finding], *, seed: int = MethodSettings.seed, **train: Any) -> Repaired:
        """Train a copy of the model to ignore the cues of some findings.

        Args:
            ignore: One or more of the findings that this explainer's `audit` returned.
            seed: The seed for the batches and the edits.
            **train: The `train.` config keys of `method=repair`, such as `rate` or `steps`.

        Returns:
            The repaired model, with its metrics.
        """
        findings = [ignore] if isinstance(ignore, Finding) else list(ignore)
        dataset = self.method.dataset
        require(
            findings and all(isinstance(item, Finding) and item.cue.images.dataset is dataset for item in findings),
            "ignore must be one or more of the findings that this explainer's audit() returned.",
        )
        require_known_options(train, vars(RepairTraining()))
        settings = RepairSettings(**self._get_network_settings(), seed=seed, train=RepairTraining(**train))
        method = RepairMethod.create(settings, self.method.runtime)
        siblings = [item for audit in self._audits if set(audit) & set(findings) for item in audit]
        # Each audit numbers its own findings, so ids may repeat. Append a prime for each earlier occurrence.
        id_counts: Counter[str] = Counter()
        ids = {}
        for finding in dict.fromkeys([*findings, *siblings]):
            ids[finding] = finding.id + "'" * id_counts[finding.id]
            id_counts[finding.id] += 1
        cues = {key: NamedCue(finding.cue, finding.guessed_name) for finding, key in ids.items()}
        return Repaired(*method.repair(cues, [ids[finding] for finding in findings], Scope()))

    def _get_network_settings(self) -> dict[str, Any]:
        return {"model": self.method.settings.model, "aux": self.method.settings.aux}
