"""Random mutations of label and keypoint files."""

import random

import pytest
from PIL import Image

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.errors import UserError

FILES = {
    "labels.csv": 'image,labels,split\na.png,"cat,dog",train\nb,cat,test\n',
    "flags.csv": "id;cat;dog\na;1;1\nb;0;1\n",
    "dlc.csv": "scorer,,me,me\nindividuals,,i,i\nbodyparts,,nose,nose\ncoords,,x,y\nv,a.png,1.5,2\nv,b.png,,\n",
    "labels/a.txt": "0 .5 .5 1 1 .2 .3 2 .4 .5 2\n",
    "pose.yaml": "path: .\ntrain: images\nkpt_shape: [2, 3]\nflip_idx: [1, 0]\nkpt_names: {0: [nose, tail]}\n",
}
MUTATIONS = [*',;|\t\n "[]{}:-0\\/~\0²', "", "1e999", "nan", "x" * 300]


@pytest.mark.parametrize("name", FILES)
def test_load_image_directory_with_corrupt_file_loads_or_raises_user_error(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").mkdir()
    for file, text in FILES.items():
        (tmp_path / file).write_text(text)
    for image_name in ("a.png", "b.png"):
        Image.new("L", (8, 8)).save(image_name)
    root = name if name == "flags.csv" else "labels.csv"
    keypoints = name if name == "dlc.csv" else "pose.yaml"
    assert len(load_image_directory(root, keypoints).samples) == 2
    rng = random.Random(0)
    error_count = 0
    for _ in range(150):
        text = FILES[name]
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(text) + 1)
            text = text[:index] + rng.choice(MUTATIONS) + text[index + rng.randint(0, 5) :]
        (tmp_path / name).write_text(text, "utf-8")
        try:
            load_image_directory(root, keypoints)
        except UserError:
            error_count += 1
    assert 0 < error_count < 150
