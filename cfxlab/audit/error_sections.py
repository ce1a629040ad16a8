"""The sections of an audit's report that show the model's errors."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from cfxlab.audit.accuracy import Predictions, format_fraction
from cfxlab.audit.auditor import Auditor
from cfxlab.audit.error_analysis import ErrorAnalysis
from cfxlab.audit.findings import Finding
from cfxlab.audit.significance import ADDED, REMOVED, Trial, edit_images
from cfxlab.audit.slices import Slice, split_by_attributes
from cfxlab.audit.visualization import create_figure, get_prediction_names
from cfxlab.core.reference_index import get_top_classes
from cfxlab.data.base import Sample
from cfxlab.report.card import Picture
from cfxlab.report.page import Section

MAX_ROW_COUNT = 30
MAX_MATRIX_SIDE = 12
SLICE_FIGURE_COUNT = 4
MAX_COUNTERFACTUAL_ATTEMPTS = 12  # for each slice


def build_error_sections(
    analysis: ErrorAnalysis, auditor: Auditor, findings: Sequence[Finding], *, with_figures: bool
) -> list[Section]:
    """Build the tables of `analysis`, and a section for each slice, whose counterfactual edits a cue of `findings`."""
    if not (held_out := analysis.held_out):
        return []
    names = get_prediction_names(auditor.classifier)
    sections = [
        Section(
            "Accuracy", auditor.holdout.caveat, ("Images", "Count", "Accuracy (95% interval)"), _list_rows(analysis)
        ),
        _build_recall_section(held_out, names),
        _build_confusion_section(held_out, names),
    ]
    for number, subset in enumerate(analysis.slices, 1):
        text = (
            f"The model's accuracy on these {len(subset.members)} images is "
            f"{format_fraction(subset.members.accuracy)}, "
            f"against {format_fraction(subset.rest.accuracy)} on the other {len(subset.rest)}."
        )
        figures = []
        if with_figures:
            errors = subset.members.errors
            counterfactual = _render_counterfactual(subset, auditor, findings)
            text += "" if counterfactual else " No edit of a finding's cue corrected the images that were tried."
            figures = [_render_error(auditor, errors, index) for index in range(min(SLICE_FIGURE_COUNT, len(errors)))]
            figures += counterfactual
        sections.append(Section(f"Slice {number} · {subset.description}", text, pictures=figures))
    return sections


def _list_rows(analysis: ErrorAnalysis) -> list[list[object]]:
    held_out = analysis.held_out
    subsets = {"Test": held_out, "Training (a sample)": analysis.training}
    if analysis.blanked:
        subsets["Test, with the object blanked"], subsets["Test, with all but the object blanked"] = analysis.blanked
    attributes = {
        f"Test, {column} = {value}": held_out.select(mask)
        for (column, value), mask in split_by_attributes(held_out).items()
    }
    subsets |= sorted(attributes.items(), key=lambda item: item[1].is_correct.mean())[:MAX_ROW_COUNT]
    return [[title, len(subset), format_fraction(subset.accuracy)] for title, subset in subsets.items() if subset]


def _build_recall_section(held_out: Predictions, names: Sequence[str]) -> Section:
    rows = []
    for label, subset in islice(held_out.by_class.items(), MAX_ROW_COUNT):
        mistakes = [f"{names[other]} ({count})" for other, count in Counter(subset.errors.predicted).most_common(1)]
        rows.append([names[label], len(subset), format_fraction(subset.accuracy), "".join(mistakes)])
    class_count = len(held_out.by_class)
    text = f"These are the worst {len(rows)} of {class_count:,} classes." if class_count > len(rows) else ""
    return Section(
        "Recall by class", text, ("Class", "Images", "Recall (95% interval)", "Most often mistaken for"), rows
    )


def _build_confusion_section(held_out: Predictions, names: Sequence[str]) -> Section:
    """Build the confusion matrix of the classes that the most frequent errors involve."""
    counts = held_out.count_confusions()
    confused = [label for pair, _ in held_out.errors.count_confusions().most_common() for label in pair]
    ranked = list(dict.fromkeys([*confused, *held_out.by_class]))
    columns = sorted(ranked[:MAX_MATRIX_SIDE])
    labels = [label for label in columns if label in held_out.by_class]
    text = "Rows are labels, and columns are predictions."
    if len(ranked) > len(columns):
        text += f" Only the {len(columns)} most confused classes are shown."
    return Section(
        "Confusion matrix",
        text,
        ["", *(names[column] for column in columns)],
        [[names[label], *(counts[label, column] for column in columns)] for label in labels],
        shading=[
            [
                0,
                *(
                    (1 if column == label else -1) * counts[label, column] / len(held_out.by_class[label])
                    for column in columns
                ),
            ]
            for label in labels
        ],
    )


def _render_error(auditor: Auditor, errors: Predictions, index: int) -> Picture:
    names = get_prediction_names(auditor.classifier)
    caption = f"Label: {names[errors.labels[index]]}. Prediction: {names[errors.predicted[index]]}"
    return create_figure(caption, auditor.images.load([errors.samples[index]]).to_pil()[0])


def _render_counterfactual(subset: Slice, auditor: Auditor, findings: Sequence[Finding]) -> list[Picture]:
    """Render a mistake in `subset`, and an edit of one cue that corrects it. Return nothing if none is found."""
    errors = subset.members.errors
    ranked = sorted(findings, key=lambda finding: finding.id != subset.finding_id)

    def select_direction(finding: Finding, sample: Sample, index: int) -> str | None:
        if finding.cue.target == errors.labels[index]:
            return ADDED
        return REMOVED if finding.cue.target == errors.predicted[index] and finding.cue.detect([sample])[0] else None

    attempts = (
        (index, finding, direction)
        for finding in ranked
        for index, sample in enumerate(errors.samples[:SLICE_FIGURE_COUNT])
        if (direction := select_direction(finding, sample, index))
    )
    for index, finding, direction in islice(attempts, MAX_COUNTERFACTUAL_ATTEMPTS):
        trials = finding.tested.addition.trials
        trial = Trial(errors.samples[index], *trials[index % len(trials)][1:])
        edited, _ = edit_images(finding.cue, direction, [trial])
        if (prediction := get_top_classes(auditor.compute_logits(edited.pixels))[0]) == errors.labels[index]:
            name = get_prediction_names(auditor.classifier)[prediction]
            caption = f"Counterfactual of image {index + 1}, with {finding.id} {direction}. Prediction: {name}"
            return [create_figure(caption, edited.to_pil()[0])]
    return []
