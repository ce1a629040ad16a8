"""The declaration of the audit: its settings, record, metrics and files."""

from dataclasses import dataclass, field

from cfxlab.audit.settings import AuditSettings
from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import ACCURACY, SHARE, Metric
from cfxlab.core.records import Record
from cfxlab.report.predictions import PREDICTIONS_FILE

FINDINGS_FILE = "findings.json"
CUES_FILE = "cues.safetensors"  # the data from which a repair reconstructs each finding's cue
MASKS_DIRECTORY = "masks"
FINDINGS_TABLE = "findings_table"  # in W&B


@dataclass(kw_only=True)
class AuditRecord(Record):
    """One test image. It is flipped if editing a reported cue changed the prediction and the control did not."""

    findings: list[str] = field(default_factory=list)  # the ids of the findings that changed the prediction


FLIP_RATE = Metric(
    "flip_rate", "Images flipped", "The fraction of test images whose prediction a finding's cue changes", unit=SHARE
)
FINDING_COUNT = Metric("findings", "Findings", "The number of cues with a significant effect", "lower")
TESTED_CUE_COUNT = Metric("cues_tested", "Cues tested", "The number of candidate cues tested on held-out images")
STRONGEST_EFFECT = Metric("strongest_effect", "Strongest effect", "The effect of the first finding", "lower", SHARE)
LARGEST_EFFECT = Metric("largest_effect", "Largest effect", "The largest effect of any finding", "lower", SHARE)
LARGEST_CONTEXT_EFFECT = Metric(
    "largest_context_effect", "Largest context effect", "The same without the findings on the object", "lower", SHARE
)
WORST_CLASS_RECALL = Metric("worst_class_recall", "Worst recall", "The lowest recall of a class", "higher", SHARE)
WORST_SLICE_ACCURACY = Metric(
    "worst_slice_accuracy", "Worst slice", "The accuracy on the first slice, or else on all images", "higher", SHARE
)
TRAINING_ACCURACY = Metric("training_accuracy", "Training accuracy", "The accuracy on training images", unit=SHARE)
BLANKED_ACCURACIES = (
    Metric("accuracy_without_object", "Object blanked", "The accuracy with the object blanked", "lower", SHARE),
    Metric("accuracy_object_only", "Object alone", "The accuracy with all but the object blanked", "higher", SHARE),
)
DATASET_ISSUE_COUNT = Metric("dataset_issues", "Faults of the data", "The number of faults found in the data", "lower")

AUDIT = Declaration(
    title="Audit",
    settings=AuditSettings,
    record=AuditRecord,
    metrics=(
        ACCURACY,
        WORST_CLASS_RECALL,
        WORST_SLICE_ACCURACY,
        TRAINING_ACCURACY,
        *BLANKED_ACCURACIES,
        LARGEST_EFFECT,
        LARGEST_CONTEXT_EFFECT,
        STRONGEST_EFFECT,
        FINDING_COUNT,
        TESTED_CUE_COUNT,
        FLIP_RATE,
        DATASET_ISSUE_COUNT,
    ),
    per_query=False,
    files=(FINDINGS_FILE, CUES_FILE, MASKS_DIRECTORY, PREDICTIONS_FILE),
    tables=(FINDINGS_TABLE,),
)
