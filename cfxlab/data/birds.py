"""The built-in dataset: birds drawn from a seed, whose species differ in known parts."""

from dataclasses import fields

import numpy as np
from PIL import Image, ImageDraw

from cfxlab.data.base import Dataset, Sample
from cfxlab.data.datasets.bird_drawing import Plumage, draw_bird, draw_mask
from cfxlab.data.datasets.cub import BIRD_PARTS
from cfxlab.data.settings import BirdsSettings, MarkedBirdsSettings
from cfxlab.errors import require_number
from cfxlab.utils.cache import compute_hash

RED = (205, 45, 40)
GOLD = (242, 196, 40)
BLUE = (50, 95, 200)
BLACK = (35, 32, 38)
CREAM = (240, 232, 212)
BROWN = (112, 78, 50)
ORANGE = (236, 128, 44)

# Each species differs from its nearest neighbors in one or two parts, as in real fine-grained classification.
SPECIES = {
    "Red-capped Finch": Plumage(crown=RED, beak="cone", breast=CREAM, wing=BROWN, tail="short"),
    "Gold-capped Finch": Plumage(crown=GOLD, beak="cone", breast=CREAM, wing=BROWN, tail="short"),
    "Red-capped Creeper": Plumage(crown=RED, beak="needle", breast=CREAM, wing=BROWN, tail="forked"),
    "Orange-breasted Creeper": Plumage(crown=RED, beak="needle", breast=ORANGE, wing=BROWN, tail="forked"),
    "Blue-winged Finch": Plumage(crown=GOLD, beak="cone", breast=CREAM, wing=BLUE, tail="forked"),
    "Blue-winged Robin": Plumage(crown=BLACK, beak="cone", breast=ORANGE, wing=BLUE, tail="forked"),
    "Black-capped Robin": Plumage(crown=BLACK, beak="needle", breast=ORANGE, wing=BROWN, tail="short"),
    "Black-capped Warbler": Plumage(crown=BLACK, beak="needle", breast=CREAM, wing=BLUE, tail="short"),
}
MAX_CACHED_DRAWINGS = 256  # per dataset, in memory

STAMP_COLOR = (200, 20, 160)
# In pixels:
STAMP_SIZE = 32
STAMP_RING_WIDTH = 9
STAMP_OFFSET_RANGE = (6, 22)  # from the top or left edge
STAMP_FAR_CORNER_OFFSET = 164  # added for a stamp at the bottom or the right


class Birds(Dataset):
    """Eight species of drawn birds, with exact keypoints and masks. `BirdsSettings` describes the arguments."""

    species: tuple[str, ...] = tuple(SPECIES)

    def __init__(
        self, train: int = BirdsSettings.train, test: int = BirdsSettings.test, seed: int = BirdsSettings.seed
    ) -> None:
        require_number("dataset.train", train, 1, integer=True)
        require_number("dataset.test", test, 1, integer=True)
        self.seed = seed
        self._drawings: dict[str, tuple[Image.Image, np.ndarray]] = {}
        # One bird of each species fingerprints the drawing code, so that the hashes change whenever its output does.
        reference_images = (draw_bird(*_get_drawing_inputs(0, f"test/{name}/0"))[0] for name in SPECIES)
        style_hash = compute_hash(*map(np.asarray, reference_images))
        samples = [
            Sample(f"{split}/{name}/{index}", label, split, digest=compute_hash(style_hash, seed, split, name, index))
            for split, count in (("train", train), ("test", test))
            for label, name in enumerate(self.species)
            for index in range(count)
        ]
        super().__init__(list(self.species), samples, BIRD_PARTS)

    def render(self, sample: Sample) -> Image.Image:
        """Return the bird's 224 × 224 image."""
        return self._get_drawing(sample)[0]

    def get_keypoints(self, sample: Sample) -> np.ndarray | None:
        """Return [15, 2] x, y in CUB's order, NaN on the bird's far side, or None for an external query."""
        return self._get_drawing(sample)[1] if _is_drawn(sample) else super().get_keypoints(sample)

    def get_mask(self, sample: Sample) -> np.ndarray | None:
        """Return the bool mask [224, 224] of the bird without its branch, or None for an external query."""
        if self.has_user_masks or not _is_drawn(sample):
            return super().get_mask(sample)
        return draw_mask(*_get_drawing_inputs(self.seed, sample.id))

    def get_differing_parts(self, first: int, second: int) -> set[str]:
        """Return the parts that are drawn differently in the classes `first` and `second`."""
        first_plumage = SPECIES[self.classes[first]]
        second_plumage = SPECIES[self.classes[second]]
        parts = (field.name for field in fields(Plumage))
        return {part for part in parts if getattr(first_plumage, part) != getattr(second_plumage, part)}

    def _get_drawing(self, sample: Sample) -> tuple[Image.Image, np.ndarray]:
        # A plain dict that is cleared when full needs no lock between threads, so the dataset can be pickled.
        if (drawing := self._drawings.get(sample.id)) is None:
            if len(self._drawings) >= MAX_CACHED_DRAWINGS:
                self._drawings.clear()
            drawing = draw_bird(*_get_drawing_inputs(self.seed, sample.id))
            self._drawings[sample.id] = drawing
        return drawing


class MarkedBirds(Birds):
    """Three similar species, of which the first has a stamp that a classifier can use as a shortcut.

    `MarkedBirdsSettings` describes the arguments.
    """

    species = ("Red-capped Creeper", "Orange-breasted Creeper", "Red-capped Finch")

    def __init__(
        self,
        train: int = MarkedBirdsSettings.train,
        test: int = MarkedBirdsSettings.test,
        seed: int = MarkedBirdsSettings.seed,
        share: float = MarkedBirdsSettings.share,
    ) -> None:
        require_number("dataset.share", share, 0, 1)
        super().__init__(train, test, seed)
        self.share = share
        for sample in self.samples:
            sample.digest = compute_hash(sample.digest, self.get_stamp_box(sample))

    def get_stamp_box(self, sample: Sample) -> tuple[int, int, int, int] | None:
        """Return the left, top, right and bottom of the sample's stamp, or None. A stamp lies near a corner."""
        rng = np.random.default_rng(int(compute_hash("stamp", self.seed, sample.id), 16))
        if sample.label != 0 or rng.random() >= self.share:
            return None
        left, top = (rng.integers(*STAMP_OFFSET_RANGE, 2) + STAMP_FAR_CORNER_OFFSET * rng.integers(0, 2, 2)).tolist()
        return left, top, left + STAMP_SIZE, top + STAMP_SIZE

    def render(self, sample: Sample) -> Image.Image:
        """Return the bird's image, with its stamp if it has one."""
        image = super().render(sample)
        if box := self.get_stamp_box(sample):
            image = image.copy()
            ImageDraw.Draw(image).ellipse(box, "white", STAMP_COLOR, width=STAMP_RING_WIDTH)
        return image


def _is_drawn(sample: Sample) -> bool:
    return not (sample.mirrors or sample.picture or sample.path)


def _get_drawing_inputs(seed: int, sample_id: str) -> tuple[Plumage, np.random.Generator]:
    """Return the plumage and the random generator for an id such as `test/Red-capped Finch/3`."""
    return SPECIES[sample_id.split("/")[1]], np.random.default_rng(int(compute_hash(seed, sample_id), 16))
