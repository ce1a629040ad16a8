"""Decide whether a model can be repaired, and whether a cue can be edited apart from the object."""

from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.region import REMOVAL_MARGIN
from cfxlab.audit.cues.translucency import is_translucent
from cfxlab.audit.object_masks import load_object_coverage
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.last_layer.search import find_last_layer
from cfxlab.regions.morphology import dilate

MAX_OBJECT_FRACTION = 0.4  # that the removal of a cue may cover, for the rest of the object to show the class


def supports_fine_tuning(classifier: Classifier) -> bool:
    """Return whether `classifier` is an ordinary module with weights."""
    return not isinstance(classifier.network, BlackBoxNetwork | ExportedNetwork) and bool(list(classifier.parameters()))


def get_unrepairable_reason(classifier: Classifier) -> str | None:
    """Return why a repair cannot train `classifier`, or None if it can."""
    if classifier.labels:
        return "Training one label of a multi-label model would degrade the other labels."
    if not supports_fine_tuning(classifier) and not find_last_layer(classifier):
        return f"{classifier.name} is not an ordinary nn.Module, and has no last layer that can be refitted."
    return None


def get_inseparable_reason(cue: Cue) -> str | None:
    """Return why editing `cue` would, or might, replace the object itself. Return None if it would not."""
    if not cue.has_region or cue.on_object is False:
        return None
    masks = cue.get_masks(cue.examples)
    if cue.on_object:
        objects = load_object_coverage(cue.images, cue.examples)
        fraction = float((dilate(masks, REMOVAL_MARGIN) * objects).sum() / objects.sum())
        return (
            f"Its removal would erase {fraction:.0%} of the object."
            if fraction > MAX_OBJECT_FRACTION or not cue.is_small
            else None
        )
    if cue.is_small or is_translucent(cue):
        return None
    return f"It covers {float(masks.mean()):.0%} of the image, and may be the object. Audit with dataset.masks to tell."
