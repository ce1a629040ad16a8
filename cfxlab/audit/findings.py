"""Tested cues as users receive them: a record for `findings.json`, a summary sentence, and a section of the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from PIL import Image

from cfxlab.audit.auditor import CueTestResult
from cfxlab.audit.cues.background import BACKGROUND
from cfxlab.audit.cues.base import Cue
from cfxlab.audit.declaration import MASKS_DIRECTORY
from cfxlab.audit.examples import get_example_masks, project_mask, select_examples
from cfxlab.audit.serialization import compute_cue_hash
from cfxlab.audit.significance import PairedTest
from cfxlab.audit.visualization import render_finding_figures
from cfxlab.data.base import Sample
from cfxlab.data.names import format_class_names
from cfxlab.report.card import Picture
from cfxlab.report.page import Section, render_sections

MAX_PREVALENCE_CLASSES = 10
LOCATIONS = {False: "Context", True: "Object", None: "Unknown"}
LOCATION_PHRASES = {
    False: "It is context: it lies off the object",
    True: "It lies on the object",
    None: "The masks can't tell whether it is part of the object",
}


def format_effect(effect: Sequence[float]) -> str:
    """Format an effect and its interval in percentage points."""
    value, low, high = (round(100 * fraction) for fraction in effect)
    return f"{value} points ({low} to {high})".replace("-", "−")


def format_log_odds(effect: Sequence[float]) -> str:
    """Format a change in log-odds and its interval."""
    value, low, high = effect
    return f"{value:+z.1f} ({low:z.1f} to {high:z.1f})".replace("-", "−")


def format_title(cue: Cue, name: str | None) -> str:
    """Return a short description of `cue`, with the guess `name`."""
    return f"{cue.describe()} (perhaps {name})" if name else cue.describe()


@dataclass(eq=False, repr=False)
class Finding:
    """A cue that the model relies on for one class. `finding["effect"]` returns an entry of its `record`.

    Attributes:
        id: Its identifier within its audit, such as F1 for the first.
        guessed_name: What an image-text model sees in its examples, or None if that was weak or not asked.
    """

    id: str
    tested: CueTestResult
    guessed_name: str | None = None
    suspect: list[int] | None = field(default=None, kw_only=True)  # the user's box, if the cue was not discovered

    @property
    def cue(self) -> Cue:
        """The cue that a repair adds and removes."""
        return self.tested.cue

    @property
    def class_name(self) -> str:
        """The model's name for the class."""
        return self.cue.images.classifier.classes[self.cue.target]

    @property
    def name(self) -> str | None:
        """The cue in words: measured for a whole-image cue, and otherwise `guessed_name`."""
        return self.guessed_name if self.cue.has_region else self.cue.describe().lower()

    @property
    def effect(self) -> float:
        """The fraction of other classes' images predicted as the class with the cue added, minus the control's."""
        return self.tested.addition.effect.value

    @property
    def title(self) -> str:
        """A short description of the cue."""
        return "What the box shows" if self.suspect else format_title(self.cue, self.guessed_name)

    @cached_property
    def area(self) -> float:
        """The mean fraction of the model's crop that the cue covers in its examples."""
        return float(self.cue.get_masks(self.cue.examples).mean())

    @property
    def sentence(self) -> str:
        """A summary, as stored in `findings.json`."""
        test = self.tested.addition
        location = "It affects the object and its context alike"
        if self.cue.has_region:
            location = f"{LOCATION_PHRASES[self.cue.on_object]}. It covers {self.area:.0%} of the model's input"
        return (
            f"{self.title}, added to {len(test.trials)} images of other classes, changes the log-odds of "
            f"{self.display_class_name} by {format_log_odds(test.logit_effect)}. It gets "
            f"{test.is_target_with_cue.mean():.0%} of them predicted as that class, against "
            f"{test.is_target_without_cue.mean():.0%} for the control. {location}."
        )

    @cached_property
    def display_class_name(self) -> str:
        """The class's name as a report shows it."""
        return format_class_names(self.cue.images.classifier.classes)[self.cue.target]

    @cached_property
    def examples(self) -> list[Sample]:
        """The clearest of the images in which the cue was discovered."""
        return select_examples(self.cue)

    def create_masks(self) -> dict[str, Image.Image]:
        """Return the region of each example as a 1-bit image of its own size, by its path in the run directory."""
        if not self.cue.has_region:
            return {}
        images = self.cue.images
        masks = {}
        regions = get_example_masks(self.cue, self.examples).cpu().numpy()
        for number, (sample, region) in enumerate(zip(self.examples, regions, strict=True), 1):
            size = images.dataset.get_image_size(sample)
            crop_box = images.classifier.preprocess.get_crop_box(*size)
            masks[f"{MASKS_DIRECTORY}/{self.id}-{number}.png"] = project_mask(region, crop_box, size)
        return masks

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its entry in `findings.json`."""
        result = self.tested
        classes = self.cue.images.classifier.classes
        examples: list[dict[str, Any]] = [{"photo": sample.id, "box": None} for sample in self.examples]
        for example, (path, mask) in zip(examples, self.create_masks().items(), strict=False):
            box = None if self.cue.kind == BACKGROUND else mask.getbbox()
            example |= {"box": self.suspect or (box and list(box)), "mask": path}
        return {
            "id": self.id,
            "class": self.class_name,
            "kind": self.cue.kind,
            "name": self.name,
            "name_is_guess": self.guessed_name is not None,
            "on_object": self.cue.on_object,
            "area": self.area,
            "sentence": self.sentence,
            **_serialize_effects(result.addition),
            **{test.direction: _serialize_test(test) for test in (result.addition, result.removal)},
            "unedited": result.evidence.to_json(),
            "misled": [sample.id for sample in result.misled],
            "prevalence": {
                classes[label]: fraction for label, fraction in list(result.prevalence.items())[:MAX_PREVALENCE_CLASSES]
            },
            "examples": examples,
            "cue_hash": compute_cue_hash(self.cue),
        }

    @cached_property
    def pictures(self) -> list[Picture]:
        """The examples, a heatmap of the cue's position, images before and after each edit, and the misled images."""
        return render_finding_figures(self.tested, self.examples)

    def build_section(self, *, with_figures: bool = True) -> Section:
        """Build the finding's section of a report."""
        tests = {"Added to other classes": self.tested.addition, "Removed from its class": self.tested.removal}
        rows = [
            [
                title,
                len(test.trials),
                f"{test.is_target_with_cue.mean():.0%}",
                f"{test.is_target_without_cue.mean():.0%}",
                format_effect(test.effect),
                format_log_odds(test.logit_effect),
            ]
            for title, test in tests.items()
            if test.trials
        ]
        class_name = self.display_class_name
        sentences = [self.sentence, self.tested.evidence.describe(class_name)]
        if count := _count_training_images(self.tested.addition):
            sentences.append(f"There were too few test images, so {count} of the edited ones are training images.")
        return Section(
            f"{self.id} · {class_name} · {self.title}",
            " ".join(sentences),
            ("Test", "Images", f"Predicted as {class_name} with the cue", "Without it", "Effect", "In log-odds"),
            rows,
            self.pictures if with_figures else (),
        )

    def __getitem__(self, key: str) -> Any:
        return self.record[key]

    def __repr__(self) -> str:
        return f"{self.id}: {self.sentence}"

    def _repr_html_(self) -> str:
        return render_sections([self.build_section()])


def build_overview(findings: Sequence[Finding], title: str = "Findings") -> Section:
    """Build a table with a row for each of `findings`."""
    rows = [
        [
            finding.id,
            finding.display_class_name,
            finding.title,
            LOCATIONS[finding.cue.on_object] if finding.cue.has_region else "Whole image",
            format_log_odds(finding.tested.addition.logit_effect),
            format_effect(finding.tested.addition.effect),
        ]
        for finding in findings
    ]
    return Section(title, header=("Id", "Class", "Cue", "Where", "Log-odds", "Predictions"), rows=rows)


def _count_training_images(test: PairedTest) -> int:
    return sum(trial.sample.split == "train" for trial in test.trials)


def _serialize_effects(test: PairedTest) -> dict[str, float]:
    return {
        name + suffix: value
        for name, effect in (("effect", test.effect), ("logit_effect", test.logit_effect))
        for suffix, value in zip(("", "_low", "_high"), effect, strict=True)
    }


def _serialize_test(test: PairedTest) -> dict[str, Any] | None:
    if not test.trials:
        return None
    return {
        "photos": len(test.trials),
        "training_photos": _count_training_images(test),
        "independent_trials": len(set(test.units)),
        "with_cue": float(test.is_target_with_cue.mean()),
        "without_cue": float(test.is_target_without_cue.mean()),
        **_serialize_effects(test),
    }
