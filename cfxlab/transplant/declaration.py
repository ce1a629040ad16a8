"""The transplant method's settings, record type and metrics."""

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import FLIP_RATE, SHARE, Metric
from cfxlab.core.settings import ExampleSettings
from cfxlab.transplant.records import TransplantRecord
from cfxlab.transplant.settings import TransplantLoss, TransplantSolver

AREA = Metric(
    "area", "Area changed", "The mean fraction of a flipped image's pixels that change by over 8 of 255", "lower", SHARE
)
REGIONS = Metric("regions", "Regions", "The mean number of regions in a flipped image", "lower", "regions")
ROBUST_FLIP_RATE = Metric(
    "robust_flip_rate",
    "Still flipped",
    "The fraction of attempted queries that flip, and stay flipped after a held-out shift and JPEG compression",
    "higher",
    SHARE,
)
CONTROL_FLIP_RATE = Metric(
    "control_flip_rate",
    "Control flipped",
    "The fraction of counterfactuals that also flip when the same regions come from images of the query's own class",
    "lower",
    SHARE,
)
KEYPOINTS_LANDED = Metric(
    "keypoints_landed",
    "Keypoints landed",
    "The fraction of keypoints in a region's box on which the donor's keypoint of the same part lands",
    "higher",
    SHARE,
    needs_keypoints=True,
)
SPILL = Metric(
    "spill", "Spill", "The fraction of changed pixels that lie on neither object, where masks are known", "lower", SHARE
)

TRANSPLANTS = Declaration(
    title="Transplants",
    settings=ExampleSettings,
    record=TransplantRecord,
    metrics=(ROBUST_FLIP_RATE, CONTROL_FLIP_RATE, AREA, REGIONS, KEYPOINTS_LANDED, SPILL),
    trade_offs=((KEYPOINTS_LANDED, AREA), (ROBUST_FLIP_RATE, AREA), (FLIP_RATE, AREA)),
    steps=REGIONS,
    swept=("loss.lambda2", "loss.tolerance", "loss.simplify", "solver.margin"),
    compared=(FLIP_RATE, ROBUST_FLIP_RATE, AREA, KEYPOINTS_LANDED),
    draw_stored="cfxlab.transplant.visualization.render_stored_card",
    schemas={f"{cls.__module__}.{cls.__name__}": cls for cls in (TransplantSolver, TransplantLoss)},
)
