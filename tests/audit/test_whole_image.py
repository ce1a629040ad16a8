import pytest
from scipy import ndimage

from cfxlab.audit.cues.whole_image import Saturation, Sharpness, Tone
from tests.audit.stores import create_store, generate_noise


def compute_distance(first, second):
    return float((first.pixels - second.pixels).square().mean().sqrt())


@pytest.mark.parametrize(
    ("cue_class", "plant_shortcut"),
    [
        (Tone, lambda pixels: pixels * (1.2, 1, 0.8)),
        (Saturation, lambda pixels: (pixels + (pixels @ (0.299, 0.587, 0.114))[..., None]) / 2),
        (Sharpness, lambda pixels: ndimage.gaussian_filter(pixels, (0.55, 0.55, 0))),
    ],
)
def test_filter_cue_held_out_images_reproduce_planted_filter_and_control_is_neutral(cue_class, plant_shortcut):
    arrays = [generate_noise(seed, 64, 64).astype(float) for seed in range(40)]
    store = create_store([*arrays, *map(plant_shortcut, arrays)])
    clean_samples = store.dataset.samples[:40]
    planted_samples = store.dataset.samples[40:]
    cue = cue_class(kind="", target=0, images=store, examples=planted_samples[:10], negatives=clean_samples[10:20])
    clean = store.load(clean_samples[20:])
    planted = store.load(planted_samples[20:])
    distance = compute_distance(clean, planted)

    assert compute_distance(cue.add_to(clean, None), planted) < 0.25 * distance
    assert compute_distance(cue.remove_from(planted, None), clean) < 0.25 * distance
    assert cue.detect(planted.samples).all()
    assert not cue.detect(clean.samples).any()

    # The control changes the pixels about as much. It goes neither toward the cue (1) nor the opposite way (-1).
    change = planted.pixels - clean.pixels
    control_change = cue.add_control_to(clean, None).pixels - clean.pixels
    assert control_change.norm() > 0.6 * change.norm()
    assert abs((control_change * change).sum() / change.square().sum()) < 0.6
