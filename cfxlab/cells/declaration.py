"""The declaration of the cell-swap method: its settings, records and metrics."""

from cfxlab.cells.beam import Beam
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.objective import CellLoss
from cfxlab.cells.records import CellSwapRecord
from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import FLIP_RATE, SHARE, Metric
from cfxlab.core.settings import ExampleSettings


def _create_keypoint_metric(name: str, label: str, definition: str) -> Metric:
    return Metric(name, label, definition, "higher", SHARE, needs_keypoints=True)


EDITS = Metric("edits", "Edits", "The mean number of cells swapped", "lower", "edits")
NEAR_KP = _create_keypoint_metric(
    "near_kp", "Near-KP", "The fraction of the swapped cells, on both sides, that contain a keypoint"
)
SAME_KP = _create_keypoint_metric("same_kp", "Same-KP", "The fraction of edits whose two cells contain the same part")
NEAR_KP_FIRST = _create_keypoint_metric("near_kp_first", "Near-KP, first edit", "Near-KP of each query's first edit")
SAME_KP_FIRST = _create_keypoint_metric("same_kp_first", "Same-KP, first edit", "Same-KP of each query's first edit")
TRUE_PART = _create_keypoint_metric(
    "true_part", "On a differing part", "The fraction of edits on a part in which the two classes are known to differ"
)
PIXEL_FLIP_RATE = Metric(
    "pixel_flip_rate",
    "Flips as pixels",
    "The fraction of flips in which the model also predicts the target on the composite image",
    "higher",
    SHARE,
)
# The columns of Table 5 in Böttger et al. (2023).
PUBLISHED_METRICS = (EDITS, NEAR_KP_FIRST, SAME_KP_FIRST, NEAR_KP, SAME_KP)

CELL_SWAPS = Declaration(
    title="Cell swaps",
    settings=ExampleSettings,
    record=CellSwapRecord,
    metrics=(*PUBLISHED_METRICS, TRUE_PART, PIXEL_FLIP_RATE),
    trade_offs=((SAME_KP, EDITS), (PIXEL_FLIP_RATE, EDITS), (FLIP_RATE, EDITS)),
    steps=EDITS,
    swept=("loss.lambda1", "loss.lambda2", "loss.tolerance", "loss.simplify"),
    compared=(FLIP_RATE, EDITS, NEAR_KP, SAME_KP),
    draw_stored="cfxlab.cells.visualization.render_stored_swap_card",
    schemas={f"{cls.__module__}.{cls.__name__}": cls for cls in (Greedy, Screened, Beam, CellLoss)},
)
