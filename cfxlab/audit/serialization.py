"""Store an audit's cues, so that a later run can reconstruct them from the same images. The file contains no code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cfxlab.audit.cues.background import BACKGROUND, Background
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.region import REGION_KINDS, RegionCue
from cfxlab.audit.cues.whole_image import WHOLE_IMAGE_KINDS
from cfxlab.audit.declaration import CUES_FILE
from cfxlab.audit.images import ImageStore
from cfxlab.audit.object_masks import check_object_masks, locate_region
from cfxlab.data.base import Sample
from cfxlab.data.images.preprocess import Preprocess
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.regions.proposals import to_alpha
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.transfer import upload

FORMAT = "2"
SIGNED_DISTANCE_FORMAT = "1"  # it stores each example's `site` as a signed distance, and has no `on_object`
CUE_CLASSES: dict[str, type[Cue]] = {
    **dict.fromkeys(REGION_KINDS, RegionCue),
    BACKGROUND: Background,
    **WHOLE_IMAGE_KINDS,
}
PROBE_SIZES = ((1500, 1000), (1000, 1500))  # a landscape and a portrait image, whose crops identify a preprocessing
SAME_INPUTS_HINT = "Give the audit's model and dataset keys; the audit's report prints them."


class NamedCue(NamedTuple):
    """A cue, and the guess at its name."""

    cue: Cue
    name: str | None


def compute_cue_hash(cue: Cue) -> str:
    """Return a hash of what defines `cue`. It is the same after the cue is stored and loaded for another model."""
    masks = _quantize_masks(cue.masks).numpy() if isinstance(cue, RegionCue) else None
    hashes = [cue.images.dataset.get_content_hash(sample) for sample in cue.source_samples if sample.split]
    return compute_hash(cue.kind, cue.on_object, hashes, masks, list(map(compute_cue_hash, cue.confounders)))


def serialize_cues(cues: Mapping[str, NamedCue], images: ImageStore) -> bytes:
    """Return the content of `CUES_FILE` for `cues`, by finding id.

    Images are referenced by their content hash. Only an image from outside the dataset is embedded.
    """
    tensors: dict[str, Tensor] = {}

    def add_tensor(tensor: Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = tensor.contiguous().clone()
        return key

    def serialize_sample(sample: Sample) -> dict[str, Any]:
        entry = {"id": sample.id, "content": images.dataset.get_content_hash(sample)}
        if sample.split:
            return entry
        pixels = images.load_uncropped(sample).pixels[0].permute(1, 2, 0)
        return entry | {"pixels": add_tensor((255 * pixels).round().byte().cpu())}

    def serialize_cue(cue: Cue) -> dict[str, Any]:
        return {
            "kind": cue.kind,
            "class": images.classifier.classes[cue.target],
            "on_object": cue.on_object,
            "masks": add_tensor(_quantize_masks(cue.masks)) if isinstance(cue, RegionCue) else None,
            "examples": list(map(serialize_sample, cue.examples)),
            "counterexamples": list(map(serialize_sample, cue.counterexamples)),
            "others": list(map(serialize_sample, cue.negatives)),
            "apart_from": list(map(serialize_cue, cue.confounders)),
        }

    content = {
        "cues": {finding_id: serialize_cue(cue) | {"name": name} for finding_id, (cue, name) in cues.items()},
        "view": _compute_crop_signature(images.classifier.preprocess),
    }
    return safetensors.torch.save(tensors, {"format": FORMAT, "content": json.dumps(content)})


class StoredCues:
    """The cues in an audit's directory.

    Attributes:
        path: The cues file.
        entries: The description of each cue, by finding id.
    """

    def __init__(self, directory: str | Path) -> None:
        """Read the cues file. Raise a `UserError` if `directory` has none."""
        require(
            str(directory),
            "audit is not set. Name the audit's directory, as in audit=outputs/audit/RUN. Its report prints the "
            "command.",
        )
        path = Path(directory).expanduser()
        self.path = (path.parent if path.is_file() else path) / CUES_FILE
        require(self.path.is_file(), f"audit={directory} contains no finished audit: it has no {CUES_FILE}.")
        try:
            with safe_open(self.path, "pt") as file:
                self.format = file.metadata()["format"]
                require(self.format in (SIGNED_DISTANCE_FORMAT, FORMAT), f"A newer cfxlab wrote {self.path}.")
                content = json.loads(file.metadata()["content"])
                self.tensors = {key: file.get_tensor(key) for key in list(file.keys())}
            self.crop_signature = content["view"]
            self.entries: dict[str, Any] = dict(content["cues"])
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UserError(f"{self.path} is corrupt ({summarize_error(error)}). Run the audit again.") from error

    def load(self, images: ImageStore, finding_ids: Sequence[str]) -> dict[str, NamedCue]:
        """Reconstruct the cues of `finding_ids` from the dataset of `images`."""
        dataset = images.dataset
        classes = images.classifier.classes
        require(
            self.crop_signature == _compute_crop_signature(images.classifier.preprocess),
            f"model.preprocess resizes and crops images differently from the audit's model. {SAME_INPUTS_HINT}",
        )
        samples_by_hash = {dataset.get_content_hash(sample): sample for sample in dataset.samples}

        def load_sample(entry: Mapping[str, Any]) -> Sample:
            if "pixels" in entry:
                sample = dataset.create_query_sample(self.tensors[entry["pixels"]].numpy())
                sample.id = entry["id"]
                return sample
            require(
                entry["content"] in samples_by_hash,
                f"The audit used {entry['id']}, which this dataset lacks or has changed. {SAME_INPUTS_HINT}",
            )
            return samples_by_hash[entry["content"]]

        def load_cue(entry: Mapping[str, Any]) -> Cue:
            require(entry["class"] in classes, f"The model has no class {entry['class']!r}. {SAME_INPUTS_HINT}")
            fields: dict[str, Any] = (
                {"masks": self._load_masks(entry, images.device)} if entry["kind"] in REGION_KINDS else {}
            )
            cue = CUE_CLASSES[entry["kind"]](
                kind=entry["kind"],
                target=classes.index(entry["class"]),
                images=images,
                examples=list(map(load_sample, entry["examples"])),
                counterexamples=list(map(load_sample, entry.get("counterexamples", ()))),
                negatives=list(map(load_sample, entry["others"])),
                on_object=entry.get("on_object"),
                confounders=list(map(load_cue, entry["apart_from"])),
                **fields,
            )
            is_unlocated = self.format == SIGNED_DISTANCE_FORMAT and cue.has_region and len(cue.examples) > 1
            if is_unlocated and check_object_masks(images, cue.examples):
                cue.on_object = locate_region(images, cue.examples, cue.get_masks(cue.examples))
            return cue

        entries = {finding_id: self.entries[finding_id] for finding_id in finding_ids}
        return {finding_id: NamedCue(load_cue(entry), entry.get("name")) for finding_id, entry in entries.items()}

    def _load_masks(self, entry: Mapping[str, Any], device: torch.device) -> Tensor:
        if self.format == SIGNED_DISTANCE_FORMAT:
            return to_alpha(
                upload(torch.stack([self.tensors[example["site"]] for example in entry["examples"]]), device)
            )
        return upload(self.tensors[entry["masks"]], device) / 255


def resolve_finding_ids(requested_ids: Sequence[str], known_ids: Sequence[str]) -> list[str]:
    """Return the `known_ids` that are requested, in their own order. `f1` and `1` are accepted for `F1`."""
    hint = f"The audit's findings are {', '.join(known_ids)}." if known_ids else "The audit has no findings."
    normalized_ids = [f"F{str(requested).strip().upper().removeprefix('F')}" for requested in requested_ids]
    require(normalized_ids, f"ignore is empty. Name the findings to ignore, as in ignore=[F1]. {hint}")
    for normalized, requested in zip(normalized_ids, requested_ids, strict=True):
        require(normalized in known_ids, f"ignore: there is no finding {requested}. {hint}")
    return [finding_id for finding_id in known_ids if finding_id in normalized_ids]


def _quantize_masks(masks: Tensor) -> Tensor:
    return (255 * masks).round().byte().cpu()


def _compute_crop_signature(preprocess: Preprocess) -> list[list[int]]:
    """Return the crop boxes of `PROBE_SIZES`, in percent of the short side. Regions are valid only for that crop."""
    return [[round(coordinate / 10) for coordinate in preprocess.get_crop_box(*size)] for size in PROBE_SIZES]
