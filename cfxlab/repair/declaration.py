"""The declaration of the repair: its settings, metrics and files."""

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import SHARE, Metric
from cfxlab.core.records import MODEL_FILE
from cfxlab.repair.settings import RepairSettings
from cfxlab.report.predictions import PREDICTIONS_FILE

REPAIR_FILE = "repair.json"
EXPORT_DIRECTORY = "edited"
EFFECTS_TABLE = "effects_table"  # in W&B

ACCURACY_BEFORE = Metric("accuracy_before", "Accuracy before", "The accuracy on the unedited test images", unit=SHARE)
ACCURACY_AFTER = Metric("accuracy", "Accuracy after", "The same for the repaired model", "higher", SHARE)
EFFECT_BEFORE = Metric("effect_before", "Effect before", "The largest magnitude of an ignored cue's effect", unit=SHARE)
EFFECT_AFTER = Metric("effect", "Effect after", "The same for the repaired model", "lower", SHARE)
LARGEST_EFFECT_BEFORE = Metric("largest_effect_before", "Any effect before", "The same over all findings", unit=SHARE)
LARGEST_EFFECT = Metric("largest_effect", "Any effect after", "The same for the repaired model", "lower", SHARE)
WORST_RECALL_BEFORE = Metric(
    "worst_class_recall_before", "Worst recall before", "The lowest recall of a class", unit=SHARE
)
WORST_RECALL = Metric("worst_class_recall", "Worst recall after", "The same for the repaired model", "higher", SHARE)
WORST_RECALL_CHANGE = Metric(
    "worst_recall_change", "Worst change", "The lowest change in a class's recall", "higher", SHARE
)
STEP_COUNT = Metric("steps", "Steps", "The steps of fine-tuning, over all rounds")

REPAIR = Declaration(
    title="Repair",
    settings=RepairSettings,
    metrics=(
        ACCURACY_BEFORE,
        ACCURACY_AFTER,
        EFFECT_BEFORE,
        EFFECT_AFTER,
        LARGEST_EFFECT_BEFORE,
        LARGEST_EFFECT,
        WORST_RECALL_BEFORE,
        WORST_RECALL,
        WORST_RECALL_CHANGE,
        STEP_COUNT,
    ),
    trade_offs=((ACCURACY_AFTER, EFFECT_AFTER),),
    per_query=False,
    files=(MODEL_FILE, REPAIR_FILE, PREDICTIONS_FILE, EXPORT_DIRECTORY),
    tables=(EFFECTS_TABLE,),
)
