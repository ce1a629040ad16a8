"""A cell-swap card's statements, checked with the user's pipeline."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from cfxlab.cells.composite import Compositor, scale_image
from cfxlab.cells.visualization import EditParts
from cfxlab.data.images.preprocess import Preprocess
from tests.support import COLOR_JOB, Colours, read_metrics, read_records, read_report_cards


class MirroredColors(Colours):
    """A classifier that mirrors its input, so that pasting a cell's pixels seldom has the effect of swapping it."""

    def forward(self, images):
        return self.fc(self.pool(self.cells(images.flip(3)) * torch.linspace(0.9, 1.1, 4)).flatten(1))


def test_card_and_pixel_flip_rate_match_prediction_on_composite(cli, image_root):
    for path in image_root.glob("*/*"):
        Image.open(path).resize((90, 60)).save(path)
    cli(
        *COLOR_JOB,
        f"dataset.root={image_root}",
        "model.preprocess.resize=40",
        "dataset.test_share=1",
        "pictures=null",
        f"model.network._target_={__name__}.MirroredColors",
        "hydra.run.dir=run",
    )
    transform = transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()])
    classes = sorted(path.name for path in image_root.iterdir())
    targets = {record["query"]: record["target"] for record in read_records("run")}
    flips = []
    for query, sentence, figures in read_report_cards("run"):
        (composite,) = (image for caption, image in figures.items() if caption.startswith("Composite"))
        probabilities = MirroredColors()(transform(composite)[None])[0].softmax(0)
        predicted_class = classes[probabilities.argmax()]
        flips.append(predicted_class == targets[query])
        match = re.search(r"On the composite image the model (also |still |)predicts (.*) \((\d+)%\)", sentence)
        assert (match[1] == "also ") == flips[-1]
        assert match[2] == predicted_class
        assert int(match[3]) == round(100 * probabilities.max().item())
    assert len(flips) == 36
    assert 0 < read_metrics("run")["pixel_flip_rate"] == np.mean(flips) < 1


@pytest.mark.parametrize("squash", [False, True])
def test_render_composite_different_image_sizes_pastes_at_model_cell(squash):
    preprocess = Preprocess((32, 32), 40, squash=squash)
    query = Image.new("RGB", (300, 200))
    distractor = Image.new("RGB", (150, 400))
    left, top, right, bottom = preprocess.get_crop_box(*distractor.size)
    first_cell_box = (round(left), round(top), round(left + (right - left) / 4), round(top + (bottom - top) / 4))
    distractor.paste("white", first_cell_box)
    images = [scale_image(image, preprocess) for image in (query, query, distractor)]
    composite = Compositor(images.__getitem__, preprocess, (4, 4)).render_composite([(6, 16)])
    cell_means = np.array(preprocess.crop(composite)).reshape(4, 8, 4, 8, 3).mean((1, 3, 4)).ravel()
    assert cell_means[6] > 200
    assert np.delete(cell_means, 6).max() < 40


@pytest.mark.parametrize(
    ("query_parts", "distractor_parts", "expected"),
    [
        (["crown", "eye"], ["eye"], "eye"),
        (["crown"], ["nape", "back"], "crown for the distractor's nape and back"),
        (["crown"], [], "crown for a cell with no keypoint"),
        ([], ["tail"], "a cell with no keypoint for the distractor's tail"),
        ([], [], ""),
    ],
)
def test_edit_parts_describe_names_both_parts_if_they_differ(query_parts, distractor_parts, expected):
    assert EditParts(query_parts, distractor_parts).describe() == expected
