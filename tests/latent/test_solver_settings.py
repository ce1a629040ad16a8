"""The settings classes of the solvers and losses: their defaults, validation and use as structured configs."""

import subprocess
import sys
from dataclasses import asdict, fields

import pytest
from omegaconf import OmegaConf

import cfxlab
from cfxlab.cells.beam import Beam
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.objective import CellLoss
from cfxlab.latent import solver_settings
from cfxlab.latent.baselines import REVISE, RSGD, RSGDC, VSGD
from cfxlab.latent.inversion import Inversion
from cfxlab.latent.loss import LatentLoss
from cfxlab.latent.pcg import PCG
from tests.support import compose_config

# The defaults in the config reference of release 0.4. The tables in docs/geodesics.md rely on them.
DESCENT_DEFAULTS = {
    "rate": 0.02,
    "steps": 400,
    "confidence": 0.999,
    "marks": [0.5, 0.9, 0.99, 0.999, 0.9999],
    "segments": 8,
    "chunk": 64,
}
SOLVER_DEFAULTS = {
    "pcg": (PCG, {"segments": 8, "steps": 40, "tolerance": 0.01, "chunk": 64, "half": False}),
    "vsgd": (VSGD, DESCENT_DEFAULTS),
    "revise": (REVISE, DESCENT_DEFAULTS | {"distance": 300, "decay": 0.95}),
    "rsgd": (RSGD, DESCENT_DEFAULTS | {"damping": 0.1, "iterations": 6}),
    "rsgd_c": (RSGDC, DESCENT_DEFAULTS | {"damping": 1, "iterations": 6}),
}
SOLVERS = [PCG, VSGD, REVISE, RSGD, RSGDC, Inversion]
CONFIGS = [getattr(solver_settings, f"{solver.__name__}Settings") for solver in SOLVERS]
CONFIGS += [Greedy, Screened, Beam, CellLoss, LatentLoss]


def test_settings_import_in_new_process_does_not_import_torch():
    modules = ", ".join(sorted({config.__module__ for config in CONFIGS}))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("config", CONFIGS)
def test_settings_omegaconf_round_trip_preserves_defaults(config):
    assert repr(OmegaConf.to_object(OmegaConf.structured(config))) == repr(config())


@pytest.mark.parametrize("name", SOLVER_DEFAULTS)
def test_solver_defaults_in_python_and_config_match_release(name):
    solver_class, expected = SOLVER_DEFAULTS[name]
    assert asdict(solver_class()) == expected
    config = OmegaConf.create(compose_config("method=latent", "dataset=birds", "model=small_latent", f"solver={name}"))
    assert {key: config.solver[key] for key in expected} == expected


def test_inversion_and_loss_defaults_match_release():
    assert asdict(Inversion()) == {"steps": 15, "agreement": 0.02, "prior": 0.01}
    assert asdict(LatentLoss()) == {"weight": 1000, "stages": 4, "growth": 10, "steps": 20, "robust": 0}
    assert LatentLoss().schedule() == [1, 10, 100, 1000]


@pytest.mark.parametrize(
    ("experiment", "segments", "energy_layers", "robust", "geometry", "counterfactual"),
    [("mnist_pcg", 8, 2, 0, "robust", "generator"), ("folder_pcg", 4, 3, 3, "robust_unit", "photo")],
)
def test_experiment_defaults_match_manual(experiment, segments, energy_layers, robust, geometry, counterfactual):
    """The expected values are those that docs/geodesics.md states for MNIST and for natural images."""
    config = OmegaConf.create(compose_config(f"+experiment={experiment}", "dataset.root=unused"))
    assert config.solver.segments == segments
    assert config.geometry.depth == energy_layers
    assert config.geometry._target_ == f"cfxlab.latent.geometry.create_{geometry}_geometry"
    assert config.loss.robust == robust
    assert config.picture == counterfactual
    assert config.exemplars == 32


@pytest.mark.parametrize("solver", SOLVERS)
def test_solver_negative_setting_raises_with_key(solver):
    for field in fields(solver):
        if field.type is not bool:
            with pytest.raises(cfxlab.UserError, match=rf"\.{field.name} must be"):
                solver(**{field.name: [-1] if field.name == "marks" else -1})
