"""Guess a name for a cue, by comparing its examples with a list of phrases in an image-text model."""

import logging
from collections.abc import Sequence
from importlib import resources, util
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional as F

from cfxlab.audit.cues.base import Cue
from cfxlab.audit.cues.pasting import to_alpha
from cfxlab.audit.examples import select_examples
from cfxlab.audit.images import ImageStore
from cfxlab.errors import UserError, summarize_error
from cfxlab.models.loading.optional_imports import import_extra
from cfxlab.regions.geometry import resize
from cfxlab.regions.morphology import dilate
from cfxlab.utils.cache import Arrays, compute_hash
from cfxlab.utils.console import log_message, silence_loggers, track_progress
from cfxlab.utils.transfer import upload

DEFAULT_MODEL = "google/siglip-base-patch16-224"
PROMPT = "a photo of {}"
PROMPT_BATCH_SIZE = 16
MOSAIC_SIDE = 2  # examples a side; the model sees them as one image
MASK_MARGIN = 1  # in cells of the region grid
MIN_CROP_FRACTION = 0.3  # of the crop's side that a mosaic's tile shows
MIN_PROBABILITY = 0.5  # of the best phrase among all


class CueNamer:
    """Names cues with a SigLIP model of the transformers library.

    Args:
        model_name: The model's name on the Hub, or its directory.
        images: The store of the cues' images.
    """

    def __init__(self, model_name: str, images: ImageStore) -> None:
        transformers = import_extra("transformers", "transformers", "Naming cues")
        self.model_name = model_name
        self.images = images
        self.phrases = resources.files(__package__).joinpath("vocabulary.txt").read_text("utf-8").splitlines()
        try:
            with silence_loggers(logging.getLogger("transformers")), torch.random.fork_rng(devices=[]):
                self.model = transformers.SiglipModel.from_pretrained(model_name, use_safetensors=True)
                self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_name)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Could not load names={model_name} ({summarize_error(error)}).") from error
        self.model.to(images.device).eval()
        self._phrase_embeddings = self._embed_phrases()

    def compute_probabilities(self, cue: Cue) -> Tensor:
        """Return the probability [phrases] that each phrase is the best description of the examples of `cue`."""
        embedding = self.model.vision_model(pixel_values=2 * self.create_mosaic(cue) - 1).pooler_output
        return (self.model.logit_scale.exp() * self._phrase_embeddings @ F.normalize(embedding)[0]).softmax(0)

    def guess_name(self, cue: Cue) -> str | None:
        """Return the phrase that describes `cue`, or None if no phrase stands out."""
        probability, index = self.compute_probabilities(cue).max(0)
        return self.phrases[int(index)] if probability >= MIN_PROBABILITY else None

    def create_mosaic(self, cue: Cue) -> Tensor:
        """Return [1, 3, side, side]: squares around the cue's examples, with their mean color outside its region."""
        examples = (select_examples(cue) * MOSAIC_SIDE**2)[: MOSAIC_SIDE**2]
        pixels = self.images.load(examples).pixels
        alpha = to_alpha(dilate(cue.get_masks(examples), MASK_MARGIN), self.images.size)
        mean_colors = (pixels * alpha).sum((2, 3), keepdim=True) / alpha.sum((2, 3), keepdim=True).clamp(min=1)
        side = self.model.config.vision_config.image_size // MOSAIC_SIDE
        tiles = [
            resize(_crop_around(image, mask.cpu()), (side, side), "area")
            for image, mask in zip(mean_colors.lerp(pixels, alpha), alpha[:, 0], strict=True)
        ]
        return torch.cat([torch.cat(row, 2) for row in batched(tiles, MOSAIC_SIDE)], 1)[None]

    def _embed_phrases(self) -> Tensor:
        cache = self.images.store.cache
        prompts = list(map(PROMPT.format, self.phrases))
        key = compute_hash(
            "phrases", self.model_name, self.model.text_model.head.weight.detach().cpu().numpy(), prompts
        )

        def embed_prompts() -> Arrays:
            length = self.model.config.text_config.max_position_embeddings
            tokens = self.tokenizer(prompts, padding="max_length", max_length=length, return_tensors="pt").input_ids
            batches = upload(tokens, self.images.device).split(PROMPT_BATCH_SIZE)
            progress = track_progress("Reading the names", batches, len(batches))
            embeddings = torch.cat([self.model.text_model(input_ids=batch).pooler_output for batch in progress])
            return {"embeddings": F.normalize(embeddings).cpu().numpy()}

        return upload(cache.get_or_compute("features", key, embed_prompts)["embeddings"], self.images.device)


def guess_names(cues: Sequence[Cue], setting: str, images: ImageStore) -> list[str | None]:
    """Return a name or None for each of `cues`, with the model that the config key `names` selects as `setting`."""
    unnamed: list[str | None] = [None] * len(cues)
    if setting == "none" or (setting == "auto" and not images.extractor.aux) or not any(cue.has_region for cue in cues):
        return unnamed
    if setting == "auto" and not util.find_spec("transformers"):
        log_message("For a guess at each cue's name, install transformers: pip install 'cfxlab[transformers]'")
        return unnamed
    try:
        namer = CueNamer(DEFAULT_MODEL if setting == "auto" else setting, images)
    except UserError as error:  # names are optional, so the test results are kept
        log_message(f"{error} The findings have no names.")
        return unnamed
    return [namer.guess_name(cue) if cue.has_region else None for cue in track_progress("Naming cues", cues, len(cues))]


def _crop_around(image: Tensor, mask: Tensor) -> Tensor:
    """Return the part of `image` [3, h, w] that contains `mask` [h, w], with the image's own aspect ratio."""
    size = torch.tensor(mask.shape)
    positions = (mask >= mask.max() / 2).nonzero()
    start, end = positions.aminmax(dim=0)
    window = (size * ((end + 1 - start) / size).max().clamp(min=MIN_CROP_FRACTION)).round().long().clamp(min=1)
    top, left = torch.minimum(((start + end + 1 - window) // 2).clamp(min=0), size - window).tolist()
    return image[:, top : top + window[0], left : left + window[1]]
