"""The gain model, against the Gaussian process written out with full matrices."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfxlab.transplant.ranking import DONOR_STD, MASK_STD, MEAN_GAIN, NOISE_STD, GainModel


@given(seed=st.integers(0, 999))
def test_select_by_ucb_after_two_steps_matches_dense_posterior(seed):
    rng = np.random.default_rng(seed)
    evidence = rng.dirichlet(np.ones(30)).astype(np.float32)
    model = GainModel(SimpleNamespace(donor_margins=np.zeros(4), margin_range=1), evidence)
    covers = []
    donors = []
    gains = []
    for _ in range(2):
        alphas = rng.random((5, 30), np.float32) ** 3
        model.start_step(alphas)
        measured = rng.integers(0, 5, 3), rng.integers(0, 4, 3), rng.random(3)
        model.observe(*measured)
        for history, values in zip((covers, donors, gains), (alphas[measured[0]], *measured[1:]), strict=True):
            history.extend(values)
    masks, candidate_donors = np.divmod(np.arange(20), 4)
    offsets = rng.normal(0, 0.1, 20)
    actual = model.select_by_ucb(masks, candidate_donors, lambda values: values + offsets, 4)

    covers = np.concatenate([covers, alphas[masks]])
    donors = np.concatenate([donors, candidate_donors])
    overlaps = (covers * evidence) @ covers.T
    prior = overlaps * (MASK_STD**2 + DONOR_STD**2 * np.equal.outer(donors, donors))

    def get_weights(rows):
        return np.linalg.solve(prior[np.ix_(rows, rows)] + NOISE_STD**2 * np.eye(len(rows)), prior[rows])

    rows = list(range(6))
    means = MEAN_GAIN * overlaps.diagonal()
    means = means + (gains - means[rows]) @ get_weights(rows)
    for _ in range(4):
        bounds = (
            means + np.sqrt((prior - prior[:, rows] @ get_weights(rows)).diagonal().clip(0)) + np.r_[[0] * 6, offsets]
        )
        bounds[rows] = -np.inf
        rows.append(int(bounds.argmax()))
    assert actual == [row - 6 for row in rows[6:]]
