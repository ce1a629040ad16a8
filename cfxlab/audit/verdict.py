"""The sentences that open an audit's report."""

from collections.abc import Sequence

from cfxlab.audit.accuracy import format_fraction
from cfxlab.audit.auditor import Auditor
from cfxlab.audit.error_analysis import ErrorAnalysis
from cfxlab.audit.findings import Finding, format_effect
from cfxlab.data.names import format_class_names

NO_FINDINGS_MESSAGE = "No cue has a significant effect relative to its control."
MIN_TRAINING_GAP = 0.1  # between the accuracy on training images and that on held-out ones
MAX_LISTED_CLASSES = 4


def format_verdict(auditor: Auditor, analysis: ErrorAnalysis, findings: Sequence[Finding]) -> str:
    """Return the accuracy, the worst class and slice, the first context cue, and the next step."""
    names = format_class_names(auditor.classifier.classes)
    blocking = [issue for issue in analysis.dataset_issues if issue.is_blocking]
    context = [finding for finding in findings if finding.cue.on_object is False or not finding.cue.has_region]
    unlocated = [finding for finding in findings if finding.cue.on_object is None]
    suspect = next((finding for finding in findings if finding in context or finding in unlocated), None)

    sentences = [f"This data can't support this model. {blocking[0].sentence}"] if blocking else []
    sentences += _describe_accuracy(auditor, analysis, names)
    sentences.append(_describe_cue(suspect, auditor, names) if findings else NO_FINDINGS_MESSAGE)
    if other_count := len(analysis.dataset_issues) - bool(blocking):
        sentences.append(
            f"The data has {other_count}{' more' * bool(blocking)} possible fault{'s' * (other_count > 1)}."
        )
    return " ".join([*filter(None, sentences), "Next:", _recommend_action(auditor, analysis, suspect)])


def _describe_accuracy(auditor: Auditor, analysis: ErrorAnalysis, names: Sequence[str]) -> list[str]:
    dataset = auditor.dataset
    subject = f"On a dataset of {len(dataset.samples):,} images, {auditor.classifier.name}"
    held_out = analysis.held_out
    if not held_out:
        return [f"{subject} has no known accuracy, because there are no labeled test images."]
    caveat = auditor.holdout.caveat
    worst_label, worst_class = next(iter(held_out.by_class.items()))
    sentences = [
        f"{subject} is right on {format_fraction(held_out.accuracy)} of {len(held_out):,} "
        f"{'test' if caveat else 'held-out'} images.",
        caveat,
    ]
    if _has_training_gap(analysis):
        accuracy = analysis.training.accuracy.value
        sentences.append(
            f"On training images it gets {accuracy:.0%}: it has memorized them, or the test images differ."
        )
    if held_out.errors:
        sentences.append(f"Its worst class is {names[worst_label]}, at {format_fraction(worst_class.accuracy)}.")
    for subset in analysis.slices[:1]:
        sentences.append(f"Its worst slice, at {format_fraction(subset.members.accuracy)}, is: {subset.description}.")
    return sentences


def _describe_cue(finding: Finding | None, auditor: Auditor, names: Sequence[str]) -> str:
    if not finding:
        audited = [names[label] for label in auditor.selection.positives]
        scope = ", ".join(audited) if len(audited) <= MAX_LISTED_CLASSES else f"the {len(audited)} audited classes"
        return f"All cues that were found for {scope} lie on the object."
    test = finding.tested.addition
    description = f"{finding.id}, {finding.title[0].lower()}{finding.title[1:]}"
    if finding.cue.on_object is False:
        opening = f"Its strongest context cue is {description}."
    else:
        doubt = ", which may be part of the object" * finding.cue.has_region
        opening = f"It relies on {description}{doubt}."
    consequence = f"makes {finding.display_class_name} more probable, but was not shown to change predictions"
    if test.effect.low > 0:
        consequence = f"raises their rate of {finding.display_class_name} by {format_effect(test.effect)}"
    return f"{opening} Added to other classes' images, it {consequence}."


def _has_training_gap(analysis: ErrorAnalysis) -> bool:
    if not (analysis.training and analysis.held_out):
        return False
    training = analysis.training.accuracy
    held_out = analysis.held_out.accuracy
    return training.low > held_out.high and training.value - held_out.value >= MIN_TRAINING_GAP


def _recommend_action(auditor: Auditor, analysis: ErrorAnalysis, suspect: Finding | None) -> str:
    issues = analysis.dataset_issues
    if issues and issues[0].is_blocking:
        return issues[0].advice[0].lower() + issues[0].advice[1:]
    if suspect:
        return f"look at {suspect.id} and the other findings, and repair those that the model should not rely on."
    if analysis.slices or _has_training_gap(analysis):
        return "add training images like those that it gets wrong."
    if not analysis.held_out or auditor.holdout.caveat:
        return "audit it on labeled images that it was not trained on, in a directory named test."
    return (
        "check the data's faults." if issues else "decide whether that accuracy is enough, and gate it with thresholds."
    )
