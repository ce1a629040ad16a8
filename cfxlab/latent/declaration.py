"""The declaration of PCG (Perceptual Counterfactual Geodesics) and its baselines: settings, records and metrics.

The judge is an adversarially robust classifier that only the metrics use. The perceptual network is another one, in
whose layers PCG measures a path's length.
"""

from cfxlab.core.declaration import Declaration
from cfxlab.core.metrics import FLIP_RATE, SHARE, Metric
from cfxlab.latent import solver_settings
from cfxlab.latent.loss import LatentLoss
from cfxlab.latent.records import PathRecord
from cfxlab.latent.sections import build_comparison_sections
from cfxlab.latent.settings import LatentSettings, PhotoLossSettings, PhotoSettings, SingleModelLossSettings
from cfxlab.training.settings import MAX_EVALUATION_IMAGES

FID = Metric("fid", "FID", "The Fréchet distance between the features of counterfactuals and of real images", "lower")
R_FID = Metric("r_fid", "R-FID", "FID on the judge's robust features", "lower")
LPIPS = Metric("lpips", "LPIPS", "The perceptual distance between query and counterfactual", "lower")
R_LPIPS = Metric("r_lpips", "R-LPIPS", "LPIPS on the judge's robust features, with equal weights", "lower")
COUT = Metric("cout", "COUT", "How early the class changes as pixels are copied in, from -1 to 1", "higher")
SEMANTIC_MARGIN = Metric(
    "semantic_margin",
    "Semantic margin",
    "How much nearer to the target's images than to others, from -1 to 1",
    "higher",
)
JUDGE_AGREEMENT = Metric(
    "judge_agreement", "Judge agreement", "The fraction that the judge also assigns to the target", "higher", SHARE
)
L1 = Metric("l1", "L1", "The mean absolute change of a pixel in [0, 1]", "lower")
L2 = Metric("l2", "L2", "The root mean square change of a pixel in [0, 1]", "lower")
_TEST_SET = f"up to {MAX_EVALUATION_IMAGES:,} test images"
# These describe the networks, and not the counterfactuals.
NETWORK_METRICS = (
    Metric(
        "changed_by_generator",
        "Changed by generator",
        "Skipped because the reconstruction has another class",
        unit="queries",
    ),
    Metric("reconstruction_error", "Reconstruction error", f"The generator's mean absolute error on {_TEST_SET}"),
    Metric("perceptual_accuracy", "Perceptual accuracy", f"The robust network's accuracy on {_TEST_SET}", unit=SHARE),
    Metric(
        "perceptual_accuracy_under_attack",
        "Perceptual accuracy under attack",
        "The same under an L2 attack",
        unit=SHARE,
    ),
    Metric("judge_accuracy", "Judge accuracy", f"The judge's accuracy on {_TEST_SET}", unit=SHARE),
    Metric("judge_accuracy_under_attack", "Judge accuracy under attack", "The same under an L2 attack", unit=SHARE),
)

GEODESICS = Declaration(
    title="Geodesics",
    settings=LatentSettings,
    record=PathRecord,
    metrics=(FID, R_FID, LPIPS, R_LPIPS, COUT, SEMANTIC_MARGIN, JUDGE_AGREEMENT, L1, L2, *NETWORK_METRICS),
    trade_offs=((SEMANTIC_MARGIN, R_LPIPS),),
    swept=("loss.weight", "loss.stages", "loss.growth"),
    compared=(FLIP_RATE, R_LPIPS, SEMANTIC_MARGIN, COUT, JUDGE_AGREEMENT),
    incidental=("solver.chunk", "check", "min_photos"),
    schemas={
        "cfxlab.latent.loss.LatentLoss": LatentLoss,
        "cfxlab.latent.pcg.PCG": solver_settings.PCGSettings,
        "cfxlab.latent.baselines.VSGD": solver_settings.VSGDSettings,
        "cfxlab.latent.baselines.REVISE": solver_settings.REVISESettings,
        "cfxlab.latent.baselines.RSGD": solver_settings.RSGDSettings,
        "cfxlab.latent.baselines.RSGDC": solver_settings.RSGDCSettings,
        "cfxlab.latent.inversion.Inversion": solver_settings.InversionSettings,
    },
    presets=(PhotoSettings, PhotoLossSettings, SingleModelLossSettings),
    draw_stored="cfxlab.latent.visualization.render_stored_path_card",
    compare=build_comparison_sections,
)
