"""A trial's config is the one that Hydra would have composed for it."""

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf

from cfxlab.runs.config.catalog import CONFIG_DIR
from cfxlab.runs.config.schema import register_schemas
from cfxlab.study.composition import TrialConfigLoader

TRIAL_OVERRIDES = [
    ["+experiment=demo", "loss.lambda2=1", "++metric.own={_target_: a.b, sizes: [1,2]}", "hydra.sweep.subdir='0'"],
    ["+experiment=demo", "limit=${seed}", "~metric.keypoints", "hydra.sweep.subdir='1'"],  # the first must not leak
    ["+experiment=demo", "solver.keep=0.5", "solver=beam", "solver.width=2"],
    ["+experiment=demo", "loss.tau=1", "loss={tau: 2}", "seed=3"],  # a value under a group's name keeps its order
]


def test_trial_config_loader_cached_merge_matches_hydra(monkeypatch):
    register_schemas()
    with hydra.initialize_config_dir(str(CONFIG_DIR)):
        master = hydra.compose("config", ["+experiment=demo", "hydra.sweep.dir=there"], return_hydra_config=True)
        hydra_loader = GlobalHydra.instance().config_loader()
        expected = [hydra_loader.load_sweep_config(master, overrides) for overrides in TRIAL_OVERRIDES]
        loader = TrialConfigLoader(hydra_loader)
        actual = [loader.load_sweep_config(master, overrides) for overrides in TRIAL_OVERRIDES]
        assert list(map(OmegaConf.to_container, actual)) == list(map(OmegaConf.to_container, expected))

        monkeypatch.setattr(hydra_loader, "load_sweep_config", None)  # a further merge would now raise
        assert loader.load_sweep_config(master, ["+experiment=demo", "seed=7"]).seed == 7
        for invalid_override in ("loss.lamda2=1", "loss.lambda2=much", "seed=1,2"):
            with pytest.raises(ConfigCompositionException):
                loader.load_sweep_config(master, ["+experiment=demo", invalid_override])
