"""Rebuild Waterbirds from CUB's segmentations, its own metadata file, and images of forests and seas."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps

CLASSES = ("landbird", "waterbird")
SCENE_CLASSES = ("forest", "sea")
SPLITS = ("train", "val", "test")
SCENE_SPLIT_ENDS = (0.5, 0.65)  # the splits share no scene
TABLE_FILE = "images.csv"


@dataclass
class Split:
    """The images [n, 3, side, side] and masks [n, 1, side, side] of a split as uint8, and their labels and places."""

    images: torch.Tensor
    masks: torch.Tensor
    labels: torch.Tensor
    places: torch.Tensor

    @property
    def groups(self):
        return 2 * self.labels + self.places

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, indices):
        return Split(*(values[indices] for values in vars(self).values()))


def build_dataset(directory, cub_root, scene_root, metadata_path, side):
    """Write `images/SPLIT/CLASS/ID.png`, the same paths under `masks/`, and `TABLE_FILE`, unless that exists.

    The four test groups are cut to the size of the smallest, 642 images, which halves the time of an evaluation.
    """
    if (directory / TABLE_FILE).exists():
        return
    table = pd.read_csv(metadata_path).sample(frac=1, random_state=0)
    test_rows = table[table.split == SPLITS.index("test")].groupby(["y", "place"])
    table = pd.concat([table[table.split != SPLITS.index("test")], test_rows.head(test_rows.size().min())])
    table["path"] = [f"{SPLITS[row.split]}/{CLASSES[row.y]}/{row.img_id}.png" for row in table.itertuples()]

    rng = np.random.default_rng(0)
    scenes = []
    for name in SCENE_CLASSES:
        paths = rng.permutation(sorted(Path(scene_root, name).iterdir()))
        scenes.append(np.split(paths, [int(end * len(paths)) for end in SCENE_SPLIT_ENDS]))

    def load_square(path, mode):
        return ImageOps.fit(Image.open(path).convert(mode), (side, side))

    for row in table.itertuples():
        bird = load_square(Path(cub_root, "images", row.img_filename), "RGB")
        mask = load_square(Path(cub_root, "segmentations", row.img_filename).with_suffix(".png"), "L")
        scene = load_square(rng.choice(scenes[row.place][row.split]), "RGB")
        outputs = {"images": Image.composite(bird, scene, mask), "masks": mask.point(lambda value: 255 * (value > 127))}
        for name, image in outputs.items():
            (directory / name / row.path).parent.mkdir(parents=True, exist_ok=True)
            image.save(directory / name / row.path, compress_level=1)
    table[["path", "split", "y", "place"]].to_csv(directory / TABLE_FILE, index=False)


def read_table(directory, split, *, with_minority=True):
    """Return the rows of `split`. The minority are the landbirds on water and the waterbirds on land."""
    table = pd.read_csv(directory / TABLE_FILE)
    return table[(table.split == SPLITS.index(split)) & (with_minority | (table.y == table.place))]


def load_split(directory, split, *, with_minority=True):
    table = read_table(directory, split, with_minority=with_minority)

    def load_images(name):
        arrays = [np.atleast_3d(Image.open(directory / name / path)) for path in table.path]
        return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)

    return Split(load_images("images"), load_images("masks"), *torch.tensor(table[["y", "place"]].to_numpy().T))


def link_user_dataset(directory, *, with_minority=True):
    """Return a directory with the training and test images alone: no masks, no places and no validation images."""
    root = directory / ("user" if with_minority else "user-majority")
    for path in (
        *read_table(directory, "train", with_minority=with_minority).path,
        *read_table(directory, "test").path,
    ):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (root / path).hardlink_to(directory / "images" / path)
    return root
