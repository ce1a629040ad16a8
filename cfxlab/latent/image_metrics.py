"""FID and LPIPS, on the standard networks or with the classifier as a proxy."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cfxlab.core.metrics import Measures
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.latent.metrics import Counterfactuals, compute_perceptual_distance, to_measures
from cfxlab.models.graph.feature_extractor import FeatureExtractor
from cfxlab.models.networks.lpips import load_lpips

MIN_SAMPLES = 50  # of real and of generated images, for FID
LPIPS_BATCH_SIZE = 8  # LPIPS holds every stage of both images, which in a VGG at 256 px is 64 MB per pair
NETWORKS = ("standard", "lpips", "classifier")
ImageBatches = Callable[[], Iterable[Tensor]]  # yields batches [n, 3, h, w] in [0, 1]


class _PrecomputedFeatures(nn.Identity):
    """Lets torchmetrics take features that are already computed."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.num_features = feature_count


def compute_frechet_distance(real: Tensor, generated: Tensor) -> float:
    """Compute the Fréchet distance between normal distributions fitted to two sets of features, [n, d] and [m, d]."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    metric = FrechetInceptionDistance(_PrecomputedFeatures(real.shape[1]))
    metric.sync_on_compute = False
    metric.update(real.cpu().double(), real=True)
    metric.update(generated.cpu().double(), real=False)
    return max(0.0, float(metric.compute()))  # rounding can make an exact 0 negative


class Realism:
    """Measures LPIPS for each counterfactual, and FID for a whole run.

    Args:
        network: `standard` for the published networks, which are downloaded, `classifier` as a proxy for both, or
            `lpips` for the published LPIPS with the proxy for FID.
        vgg: timm's name for the VGG-16 of standard LPIPS. Without one, LPIPS uses torchvision's AlexNet.
    """

    def __init__(self, network: str, vgg: str | None = None) -> None:
        require(network in NETWORKS, f"metric.realism.network must be one of {', '.join(NETWORKS)}, not {network!r}.")
        try:
            self.inception = _load_inception() if network == "standard" else None
            self.lpips = None if network == "classifier" else load_lpips(vgg)
        except Exception as error:
            raise UserError(
                f"Could not get the FID and LPIPS networks ({summarize_error(error)}). metric=stand_in needs none."
            ) from error
        self.lpips_name = "VGG-16" if vgg else "AlexNet"

    @property
    def proxy_metrics(self) -> list[str]:
        """The metrics that are computed on the classifier's features."""
        return [name for name, network in (("fid", self.inception), ("lpips", self.lpips)) if network is None]

    def __call__(self, batch: Counterfactuals) -> list[Measures]:
        """Measure the LPIPS of each counterfactual."""
        return to_measures(lpips=self.compute_lpips(batch))

    def compute_lpips(self, batch: Counterfactuals) -> Tensor:
        """Return the distance [n] of each counterfactual from its query."""
        pairs = zip(batch.queries.split(LPIPS_BATCH_SIZE), batch.images.split(LPIPS_BATCH_SIZE), strict=True)
        return torch.cat([self._compute_pair_distances(*pair, batch.classifier) for pair in pairs])

    @torch.no_grad()
    def finish(
        self,
        real: ImageBatches,
        generated: ImageBatches,
        counts: tuple[int, int],
        classifier: FeatureExtractor,
        judge: FeatureExtractor,
    ) -> dict[str, Any]:
        """Compute the FID and R-FID of a whole run.

        Args:
            real: Yields the real images.
            generated: Yields the counterfactuals.
            counts: The numbers of real and of generated images.
            classifier: Provides FID's features if the standard networks are not used.
            judge: Provides R-FID's features.

        Returns:
            Entries of metrics.json: the values, with the network and the sample count of each.
        """
        real_count, generated_count = counts
        proxy_name = f"stand-in: {classifier.name}"
        metrics: dict[str, Any] = {
            "lpips_network": f"standard: {self.lpips_name}" if self.lpips else proxy_name,
            "fid_network": "standard: Inception v3" if self.inception else proxy_name,
            "r_fid_network": judge.name,
        }
        extractors = {
            "fid": self._compute_inception_features if self.inception else classifier.compute_hidden_features,
            "r_fid": judge.compute_hidden_features,
        }
        for name, extract in extractors.items():
            metrics |= {name: None, f"{name}_samples": generated_count}
            if min(counts) < MIN_SAMPLES:
                metrics[f"{name}_note"] = (
                    f"needs {MIN_SAMPLES} real and {MIN_SAMPLES} generated images; "
                    f"has {real_count} and {generated_count}"
                )
            else:
                real_features = torch.cat(list(map(extract, real())))
                generated_features = torch.cat(list(map(extract, generated())))
                metrics[name] = compute_frechet_distance(real_features, generated_features)
        return metrics

    def _compute_pair_distances(self, first: Tensor, second: Tensor, classifier: FeatureExtractor) -> Tensor:
        if self.lpips is None:
            return compute_perceptual_distance(*map(classifier.compute_feature_maps, (first, second)))
        return self.lpips.to(first.device)(2 * first - 1, 2 * second - 1).flatten()

    def _compute_inception_features(self, images: Tensor) -> Tensor:
        assert self.inception is not None
        return self.inception.to(images.device)((images * 255).round().byte())[0]


def _load_inception() -> nn.Module:
    """Return the network that maps uint8 images to a tuple that holds their pooled features."""
    # torchmetrics' own Inception resizes with half-pixel centers, unlike the TensorFlow graph that defines FID.
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    return FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
