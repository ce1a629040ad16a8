"""The result of explaining one image, as the Python API returns it."""

import io
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from cfxlab.core.records import ReadFile, Result
from cfxlab.data.base import Sample
from cfxlab.errors import UserError, require, summarize_error
from cfxlab.report.card import FIGURE_FORMATS, Card, Picture
from cfxlab.report.page import Section, render_card, render_page
from cfxlab.utils.files import read_json, write_atomic

if TYPE_CHECKING:
    from cfxlab.core.method import QueryMethod

JSON_FORMAT_VERSION = 1
IMAGE_ATTRIBUTES = ("counterfactual", "second", "control")


class Explanation:
    """A method's result for one image. A notebook displays it as HTML.

    Attributes:
        record: The image's line of `explanations.jsonl`. If it didn't flip, `record["reason"]` says why.
        counterfactual: The edited image at full size, or None if the method produced none.
        second: The edited image of a second explanation, if one was requested and found.
        control: A transplant's control: the same regions, filled from images of the query's own class.
    """

    def __init__(
        self,
        record: dict[str, Any],
        card: Card | Callable[[], Card],
        counterfactual: Image.Image | None = None,
        second: Image.Image | None = None,
        control: Image.Image | None = None,
    ) -> None:
        self.record = record
        self._card = card
        self.counterfactual = counterfactual
        self.second = second
        self.control = control

    @classmethod
    def from_record(cls, record: dict[str, Any], card: Card | Callable[[], Card], read: ReadFile) -> Explanation:
        """Create the explanation of a stored `record` and its `card`, loading its counterfactuals with `read`."""
        paths = [(entry or {}).get("counterfactual") for entry in (record, record.get("second"), record.get("control"))]
        images = [Image.open(io.BytesIO(read(path)), formats=["PNG"]) if path else None for path in paths]
        return cls(record, card, *images)

    @classmethod
    def from_result(cls, method: QueryMethod[Any, Any], sample: Sample, result: Result[Any]) -> Explanation:
        """Create the explanation of the `result` that `method` returned for `sample`."""
        record = result.record
        card: Card | Callable[[], Card]
        if record.measures is None:
            preview = Picture.create_preview("Query", method.dataset.image(sample))
            card = Card.of(record, f"There is no explanation: {record.reason}.", [preview])
        else:
            card = method.defer_card(record, sample, result.files.__getitem__)
        stored = json.loads(json.dumps(record.to_json()))  # so that it is equal after `save` and `load`
        return cls.from_record(stored, card, result.files.__getitem__)

    @property
    def card(self) -> Card:
        """The sentence and the images that a report shows. They are rendered on first access."""
        if callable(self._card):
            self._card = self._card()
        return self._card

    @property
    def flipped(self) -> bool:
        """Whether the model predicts the target class for the counterfactual."""
        return self.record["status"] == "flipped"

    @property
    def regions(self) -> list[dict[str, Any]]:
        """The edited regions. Each has a `box`, and one that was copied from another image also has a `donor`."""
        return self.record.get("regions", [])

    @property
    def boxes(self) -> list[tuple[int, ...]]:
        """Left, top, right and bottom of each region, in pixels of the upright image."""
        return [tuple(region["box"]) for region in self.regions]

    def image(self) -> Image.Image:
        """Return the card's images side by side, as one PIL image."""
        return self.card.image()

    def save(self, path: str | Path) -> None:
        """Write the explanation to a file.

        Args:
            path: The output file, whose suffix selects the format: `.json` for `load`, `.html` for a web page, or
                `.png`, `.jpg`, `.pdf` or `.svg` for a figure with captions.

        Raises:
            UserError: If the suffix is none of these.
        """
        path = Path(path).expanduser()
        file_format = path.suffix.lower().removeprefix(".")
        if file_format == "json":
            write_atomic(path, json.dumps(self._to_json()))
        elif file_format in ("html", "htm"):
            write_atomic(path, render_page(self.card.query, "", [Section("Explanation", cards=[self.card])]))
        elif file_format in FIGURE_FORMATS:
            write_atomic(path, self.card.render_figure(file_format))
        else:
            suffixes = ", ".join(f".{name}" for name in ("json", "html", *FIGURE_FORMATS))
            raise UserError(f"Cannot tell which format path={path.name!r} means. End it in one of {suffixes}.")

    @classmethod
    def load(cls, path: str | Path) -> Explanation:
        """Load an explanation from a `.json` file that `save` wrote.

        Raises:
            UserError: If the file is not a saved explanation.
        """
        content = read_json(Path(path).expanduser())
        try:
            require(content["format"] == JSON_FORMAT_VERSION, f"its format is not {JSON_FORMAT_VERSION}")
            card = Card(**content["card"])
            card.pictures = [Picture(**fields) for fields in content["card"]["pictures"]]
            card.steps = [(str(step), float(probability)) for step, probability in card.steps]
            images = {name: Picture(**content[name]).image() for name in IMAGE_ATTRIBUTES if name in content}
            return cls(dict(content["record"]), card, **images)
        except (KeyError, TypeError, ValueError, OverflowError, OSError) as error:
            raise UserError(f"{path} is not a saved explanation: {summarize_error(error)}") from error

    def _to_json(self) -> dict[str, Any]:
        content = {"format": JSON_FORMAT_VERSION, "record": self.record, "card": asdict(self.card)}
        for name in IMAGE_ATTRIBUTES:
            if image := getattr(self, name):
                content[name] = asdict(Picture.of(name, image, "png"))
        return content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Explanation) and (self.record, self.card) == (other.record, other.card)

    def __reduce__(self) -> tuple[type, tuple]:
        return Explanation, (self.record, self.card, self.counterfactual, self.second, self.control)

    def __repr__(self) -> str:
        return str(self.card.sentence)

    def _repr_html_(self) -> str:
        return render_card(self.card)
