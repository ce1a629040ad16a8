"""The cue that consists of everything outside the object."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from cfxlab.audit.cues.base import Donors
from cfxlab.audit.cues.pasting import erase_objects, get_kept_objects, load_negative_donors, load_positive_donors
from cfxlab.audit.cues.statistic import StatisticCue
from cfxlab.audit.images import ImageBatch
from cfxlab.audit.object_masks import load_object_surroundings
from cfxlab.data.base import Sample
from cfxlab.regions.geometry import resize

BACKGROUND = "background"


class Background(StatisticCue):
    """A donor's scene, placed behind the edited image's object. A control's scene comes from that image's own side."""

    def add_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Place each object in the scene of its positive donor."""
        return self._replace_background(batch, load_positive_donors(self, donors))

    def add_control_to(self, batch: ImageBatch, donors: Donors) -> ImageBatch:
        """Place each object in the scene of its negative donor."""
        return self._replace_background(batch, load_negative_donors(self, donors))

    remove_from = add_control_to
    remove_control_from = add_to

    def compute_statistic(self, samples: Sequence[Sample]) -> Tensor:
        """Return the direction [n, d] of the mean features of the background."""
        features = self.images.load_cell_features(samples)
        weights = resize(self.get_masks(samples), features.shape[1:3], "area")
        return F.normalize((features * weights[..., None]).sum((1, 2)))

    def get_masks(self, samples: Sequence[Sample]) -> Tensor:
        """Return the cells that keep clear of the object."""
        return 1 - load_object_surroundings(self.images, samples)

    def describe(self) -> str:
        """Name the cue."""
        return "The background"

    def _replace_background(self, batch: ImageBatch, scenes: ImageBatch) -> ImageBatch:
        return batch.blend(erase_objects(scenes).pixels, 1 - get_kept_objects(self, batch))
