"""Draw one bird on a branch, with its keypoints and mask.

The literals in the drawing functions are the shapes' coordinates and colors, and the ranges of the random pose. They
and the order of the random draws determine the pixels, and so the content hashes in stored runs.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter

from cfxlab.data.datasets.cub import KEYPOINTS

type Color = tuple[int, int, int]

IMAGE_SIZE = 224  # the side of an image, in pixels
OVERSAMPLE = 2  # shapes are drawn this much larger and then downsampled, which antialiases their edges
CANVAS_SIZE = (IMAGE_SIZE * OVERSAMPLE,) * 2
BACKGROUND_SIZE = 56  # the side at which the background is drawn, before it is upsampled
LEAF_COUNT = 14
FEATHER_COUNT = 3
ELLIPSE_POINT_COUNT = 32
MASK_THRESHOLD = 127  # half coverage
BODY_COLOR = (158, 142, 122)
BRANCH_COLOR = (92, 68, 48)
LEG_COLOR = (70, 55, 50)
BEAK_SHAPES = {"cone": (0.4, 0.09, (250, 170, 90)), "needle": (0.56, 0.035, (45, 40, 40))}  # tip x, half height, color


@dataclass(frozen=True)
class Plumage:
    """The appearance of one species. Each field is named after the part that it changes."""

    crown: Color
    beak: str  # "cone" or "needle"
    breast: Color
    wing: Color
    tail: str  # "short" or "forked"


def _get_rotation(angle: float) -> np.ndarray:
    """Return the matrix that rotates row vectors by `angle` radians."""
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _sample_ellipse(
    x: float, y: float, radius_x: float, radius_y: float, angle: float = 0, arc: tuple = (0, 360)
) -> np.ndarray:
    """Return [32, 2] points on an ellipse centered at (`x`, `y`), over the range `arc` in degrees."""
    angles = np.radians(np.linspace(arc[0], arc[1], ELLIPSE_POINT_COUNT))
    return np.stack([radius_x * np.cos(angles), radius_y * np.sin(angles)], axis=1) @ _get_rotation(angle) + (x, y)


@dataclass
class _Pen:
    """A drawing context in the bird's frame: it faces right, y points down, and its body is about one unit long."""

    canvas: ImageDraw.ImageDraw
    axes: np.ndarray  # [2, 2], from the bird's frame to pixels
    origin: np.ndarray
    brightness: float  # multiplies every color
    mask: ImageDraw.ImageDraw | None = None  # every shape is also drawn here, in white

    def to_pixels(self, points: ArrayLike) -> np.ndarray:
        """Map `points` from the bird's frame to the image's pixels."""
        return np.asarray(points) @ self.axes + self.origin

    def fill_polygon(self, points: ArrayLike, color: ArrayLike, shade: float = 1) -> None:
        """Draw a filled polygon with the vertices `points`, in `color` multiplied by `shade`."""
        shaded_color = np.clip(np.asarray(color) * self.brightness * shade, 0, 255).astype(int)
        vertices = (self.to_pixels(points) * OVERSAMPLE).ravel().tolist()
        self.canvas.polygon(vertices, fill=tuple(shaded_color.tolist()))
        if self.mask:
            self.mask.polygon(vertices, fill=255)

    def draw_line(self, start: ArrayLike, end: ArrayLike, width: float, color: ArrayLike) -> None:
        """Draw a line from `start` to `end`, with this `width` and `color`."""
        ends = np.array([start, end])
        offset = (ends[1] - ends[0]) @ _get_rotation(np.pi / 2) * width / 2 / np.linalg.norm(ends[1] - ends[0])
        self.fill_polygon([*(ends + offset), *(ends - offset)[::-1]], color)

    def rotate_about(self, pivot: ArrayLike, angle: float) -> _Pen:
        """Return a pen whose origin is `pivot` and whose frame is rotated by `angle`, for an articulated part."""
        return replace(self, axes=_get_rotation(angle) @ self.axes, origin=self.to_pixels(pivot))


def draw_bird(plumage: Plumage, rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """Return the image, and [15, 2] keypoints in CUB's order with NaN on the bird's far side."""
    return _draw_scene(plumage, rng, None)


def draw_mask(plumage: Plumage, rng: np.random.Generator) -> np.ndarray:
    """Return the bool mask [h, w] of the bird that `draw_bird` draws from the same state of `rng`, without its branch.

    An edge pixel belongs to the bird if the bird covers at least half of it.
    """
    mask = Image.new("L", CANVAS_SIZE)
    _draw_scene(plumage, rng, ImageDraw.Draw(mask))
    return np.asarray(mask.reduce(OVERSAMPLE)) >= MASK_THRESHOLD


def _draw_scene(
    plumage: Plumage, rng: np.random.Generator, mask: ImageDraw.ImageDraw | None
) -> tuple[Image.Image, np.ndarray]:
    image = _draw_background(rng)
    direction = rng.choice([-1, 1])
    axes = _get_rotation(rng.uniform(-0.3, 0.2)) * (direction, 1) * rng.uniform(88, 108)
    origin = IMAGE_SIZE / 2 + rng.uniform(-13, 13, 2) + (0, 4)
    pen = _Pen(ImageDraw.Draw(image), axes, origin, brightness=rng.uniform(0.88, 1.08))
    body_color = np.array(BODY_COLOR) + rng.uniform(-14, 14) + rng.uniform(-5, 5, 3)

    pen.draw_line((-3, 0.62), (3, 0.62), 0.09, BRANCH_COLOR)
    pen = replace(pen, mask=mask)
    for x in (-0.08, 0.08):  # the legs and feet
        pen.draw_line((x, 0.25), (x + 0.03, 0.59), 0.028, LEG_COLOR)
        pen.draw_line((x - 0.04, 0.585), (x + 0.11, 0.585), 0.028, LEG_COLOR)
    points = _draw_tail(pen.rotate_about((-0.42, 0.06), rng.uniform(-0.25, 0.3)), plumage, body_color)
    points |= _draw_body(pen, plumage, body_color)
    points |= _draw_head(pen.rotate_about((0.36, -0.36), rng.uniform(-0.3, 0.25)), plumage, body_color)

    visible_side = "right " if direction == 1 else "left "
    hidden = np.full(2, np.nan)
    keypoints = np.array([points.get(name, points.get(name.removeprefix(visible_side), hidden)) for name in KEYPOINTS])
    return image.reduce(OVERSAMPLE), keypoints


def _draw_background(rng: np.random.Generator) -> Image.Image:
    """Draw blurred leaves on a gradient from sky to ground, at the oversampled size."""
    sky_color = rng.uniform((150, 185, 200), (200, 220, 245))
    ground_color = rng.uniform((120, 160, 110), (190, 205, 165))
    gradient = np.linspace(sky_color, ground_color, BACKGROUND_SIZE).astype(np.uint8)
    image = Image.fromarray(np.repeat(gradient[:, None], BACKGROUND_SIZE, axis=1))
    canvas = ImageDraw.Draw(image, "RGBA")
    for _ in range(LEAF_COUNT):
        leaf = _sample_ellipse(
            x=rng.uniform(0, BACKGROUND_SIZE),
            y=rng.uniform(0, BACKGROUND_SIZE),
            radius_x=rng.uniform(3, 9),
            radius_y=rng.uniform(2, 4),
            angle=rng.uniform(0, 3),
        )
        leaf_color = tuple(rng.integers((50, 110, 50, 50), (130, 170, 100, 140)).tolist())
        canvas.polygon(leaf.ravel().tolist(), fill=leaf_color)
    return image.filter(ImageFilter.GaussianBlur(1)).resize(CANVAS_SIZE, Image.Resampling.BILINEAR)


def _draw_tail(pen: _Pen, plumage: Plumage, body_color: np.ndarray) -> dict[str, np.ndarray]:
    """Draw the tail, and return its keypoint."""
    if plumage.tail == "forked":
        pen.fill_polygon([(0.08, -0.08), (-0.5, -0.13), (-0.24, 0.02), (-0.48, 0.2), (0.08, 0.1)], body_color, 0.35)
    else:
        tip = _sample_ellipse(-0.26, 0.02, 0.08, 0.11, arc=(270, 90))
        pen.fill_polygon([(0.08, -0.08), *tip, (0.08, 0.1)], body_color, 0.7)
    return {"tail": pen.to_pixels((-0.24, 0.02))}


def _draw_body(pen: _Pen, plumage: Plumage, body_color: np.ndarray) -> dict[str, np.ndarray]:
    """Draw the body, breast and wing, and return their keypoints and those of the legs."""
    pen.fill_polygon(_sample_ellipse(0, 0, 0.52, 0.33, -0.25), body_color)
    pen.fill_polygon(_sample_ellipse(0, 0, 0.52, 0.33, -0.25, arc=(20, 150)), body_color, 1.25)
    pen.fill_polygon(_sample_ellipse(0.34, 0.03, 0.16, 0.2, 0.45), plumage.breast)
    pen.fill_polygon(_sample_ellipse(-0.14, -0.01, 0.29, 0.14, -0.3), plumage.wing, 0.72)
    for index in range(FEATHER_COUNT):
        feather = _sample_ellipse(-0.15 + 0.02 * index, -0.08 + 0.065 * index, 0.25, 0.034, -0.3)
        pen.fill_polygon(feather, plumage.wing, 1.15)
    keypoints = {"back": (-0.08, -0.26), "belly": (0.03, 0.26), "breast": (0.35, 0.04), "wing": (-0.14, -0.01)}
    keypoints |= {"left leg": (-0.06, 0.47), "right leg": (0.1, 0.47)}
    return {name: pen.to_pixels(point) for name, point in keypoints.items()}


def _draw_head(pen: _Pen, plumage: Plumage, body_color: np.ndarray) -> dict[str, np.ndarray]:
    """Draw the beak, head, crown and eye, and return their keypoints."""
    tip_x, half_height, beak_color = BEAK_SHAPES[plumage.beak]
    pen.fill_polygon([(0.17, 0.02 - half_height), (tip_x, 0.035), (0.17, 0.02 + half_height)], beak_color)
    pen.fill_polygon(_sample_ellipse(0, 0, 0.22, 0.21), body_color, 1.06)
    pen.fill_polygon(_sample_ellipse(-0.01, -0.02, 0.21, 0.23, arc=(195, 335)), plumage.crown)
    for radius, eye_color in ((0.048, (245, 245, 240)), (0.034, (15, 15, 18))):
        pen.fill_polygon(_sample_ellipse(0.08, -0.02, radius, radius), eye_color)
    keypoints = {"beak": (0.3, 0.03), "crown": (-0.02, -0.18), "forehead": (0.17, -0.1), "eye": (0.08, -0.02)}
    keypoints |= {"nape": (-0.18, 0.03), "throat": (0.11, 0.16)}
    return {name: pen.to_pixels(point) for name, point in keypoints.items()}
