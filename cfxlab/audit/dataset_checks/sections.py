"""Render dataset issues as sections of a report."""

from collections.abc import Sequence

from PIL import ImageOps

from cfxlab.audit.dataset_checks.issues import DatasetIssue
from cfxlab.data.base import Dataset
from cfxlab.report.card import Picture
from cfxlab.report.page import Section

IMAGE_SIDE = 280  # four images, and so two pairs, fill a row of the page
TITLES = {
    "duplicates": "duplicate images",
    "group_leak": "groups on both sides of the split",
    "source_confound": "the files predict the label",
    "label_error": "likely label errors",
}


def build_issue_sections(
    issues: Sequence[DatasetIssue], dataset: Dataset, *, with_images: bool = True
) -> list[Section]:
    """Build a section for each of the `issues` of `dataset`, with its examples if `with_images`."""
    return [
        Section(
            f"Data fault: {TITLES[issue.kind]}",
            f"{issue.sentence} {issue.advice}",
            pictures=[
                Picture.of(caption, ImageOps.pad(dataset.image(sample), (IMAGE_SIDE, IMAGE_SIDE), color="gray"))
                for sample, caption in (issue.examples if with_images else ())
            ],
        )
        for issue in issues
    ]
