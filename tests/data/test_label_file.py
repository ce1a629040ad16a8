"""CSV, Parquet and JSON Lines files of image paths and labels."""

import random

import pandas as pd
import pytest
from PIL import Image

from cfxlab.data.datasets.image_directory import load_image_directory
from cfxlab.data.prepare import prepare_dataset
from cfxlab.errors import UserError
from cfxlab.utils.cache import Cache
from tests.support import read_records

CLEAN = "image,label,split\npics/a 1.png,cat,train\npics/é.png,big dog,train\npics/c.png,cat,test\n"
EXPECTED = {"pics/a 1.png": ("cat", "train"), "pics/c.png": ("cat", "test"), "pics/é.png": ("big dog", "train")}


@pytest.fixture
def load_dataset(tmp_path):
    (tmp_path / "pics").mkdir()
    for shade, name in enumerate(("a 1", "é", "c", "d", "e")):
        Image.new("RGB", (20, 10), (shade, 0, 0)).save(tmp_path / f"pics/{name}.png")

    def load_dataset(content, **keys):
        (tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_image_directory(tmp_path / "labels.csv", **keys)

    return load_dataset


def get_rows(dataset):
    return {
        sample.id: (None if sample.label is None else dataset.classes[sample.label], sample.split)
        for sample in dataset.samples
    }


def get_label_sets(dataset):
    return {sample.path.stem: {dataset.classes[label] for label in sample.labels} for sample in dataset.samples}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        f"sep=;\n{CLEAN.replace(',', ';')};;\n".encode("cp1252"),
        f"Pets, spring\n,,\n\n{CLEAN}\nTotal,3,\n",
        CLEAN.replace("image,label,split", " File Name , Class_Name,Set"),
        CLEAN.replace("image,label,split", "Datei,Tier,Teil"),
        CLEAN.partition("\n")[2],
        "Pets\n" + CLEAN.partition("\n")[2],
        CLEAN.replace("pics/", "C:\\Users\\me\\PICS\\"),
        CLEAN.replace("pics/", ".\\pics\\"),
        CLEAN.replace("pics/", "").replace(".png", ""),
        CLEAN.replace("é", "e\u0301"),
        CLEAN + CLEAN,
        CLEAN.replace("train", "1").replace("test", "0").replace("split", "train"),
        f"```csv\n{CLEAN}```\n",
        CLEAN + "pics/c.png,Cat ,Testing\n",
        CLEAN.replace("train", "Training set").replace("test", "VAL"),
        CLEAN.replace("split", "is_valid").replace("train", "False").replace("test", "True"),
        ",split,label,width,path\n0,train,cat,20,pics/a 1.png\n1,train,big dog,20,pics/é.png\n2,dev,cat,9,pics/c.png\n",
    ],
)
def test_read_label_file_with_csv_dialects_returns_same_dataset(load_dataset, content):
    dataset = load_dataset(content)
    assert (get_rows(dataset), dataset.classes, dataset.damaged) == (EXPECTED, ["big dog", "cat"], {})
    assert dataset.digest == load_dataset(CLEAN).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "pics/c.png,big dog,test\n", "line 5: 'pics/c.png' is also on line 4, with another label"),
        (CLEAN + "pics/c.png,cat,train\n", "another split"),
        (CLEAN + "pics/d.png,cat,later\n", "line 5: the split 'later'"),
        (CLEAN + "pics/d.png,cat,test,more\n", "line 5: more values"),
        (CLEAN + ",cat,test\n", "line 5: the image path is missing"),
        (CLEAN.replace("pics/", "other/"), "dataset.image_folder"),
        ("image,age,sex\npics/c.png,3,m\npics/d.png,3,f\n", "dataset.label_column"),
        ("image,sea,sky\nc,1,1\nd,0,#REF!\n", "column 'sky', line 3 has '#REF!'"),
        ("image,tags\nc,sea sky\nd,sea sky sun\ne,fog\n", "dataset.label_separator=none or space"),
        (CLEAN.replace("big", '"big'), "never closed"),
        ("left,right,label\npics/c.png,pics/d.png,cat\n", "dataset.image_column"),
        ("image,label\nc,dog\nd,hot\ne,hot dog\n", "dataset.label_separator=none or space"),
        ("image,score\nc,0.1234\nd,0.5678\n", "not a class"),
        ("image,label\nc,0\nd,#DIV/0!\n", "not a class"),
        ("Path,Sex,No Finding,Edema\nc,Male,1.0,0.0\nd,Male,,maybe\n", "column 'Edema', line 3 has 'maybe'"),
        ("one,two\nthree,four\n", "no column of images"),
        ("", "no column of images"),
    ],
)
def test_read_label_file_with_ambiguous_content_raises(load_dataset, content, message):
    with pytest.raises(UserError, match=message):
        load_dataset(content)


def test_read_label_file_with_column_keys_uses_those_columns(load_dataset):
    table = "left,right,age,sex,split\npics/c.png,pics/d.png,3,m,0\npics/d.png,pics/e.png,4,f,1\n"
    dataset = load_dataset(table, image_column="right", label_column=4, split_column="none")
    assert get_rows(dataset) == {"pics/d.png": ("m", None), "pics/e.png": ("f", None)}


def test_read_label_file_with_numeric_labels_orders_by_value(load_dataset):
    assert load_dataset("pics/c.png 10\npics/d.png 2\npics/e.png 2.0\n").classes == ["2", "10"]
    assert get_rows(load_dataset("id,y\nc,1\nd,0\n", classes=["no", "yes"]))["pics/c.png"] == ("yes", None)
    assert load_dataset("path,class id,class\nc,1,ant\nd,0,zebra\n").classes == ["zebra", "ant"]
    with pytest.raises(UserError, match="'2' is none of the 2 classes"):
        load_dataset("id,y\nc,1\nd,2\n", classes=["no", "yes"])


def test_read_label_file_with_missing_images_keeps_their_classes(load_dataset, tmp_path):
    dataset = prepare_dataset(
        load_dataset(CLEAN + "pics/gone.png,ant,test\npics,ant,test\n"), Cache(tmp_path / "cache")
    )
    assert get_rows(dataset) == EXPECTED and dataset.classes == ["ant", "big dog", "cat"]
    assert "line 5" in dataset.damaged["pics/gone.png"] and "pics" in dataset.damaged


def test_read_label_file_with_duplicate_file_names_resolves_by_directory(tmp_path):
    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name)
    (tmp_path / "a.csv").write_text("id,label\n1,dog\n1.0,cat\n2,dog\n")
    assert get_rows(load_image_directory(tmp_path / "a.csv")) == get_rows(load_image_directory(tmp_path))
    (tmp_path / "a.csv").write_text("id,label\n2,cat\n1,dog\n")  # dog/2.png must not substitute for cat/2.png
    assert list(load_image_directory(tmp_path / "a.csv").damaged) == ["2"]
    (tmp_path / "a.csv").write_text("id,label\n1,2\n2,1\n")
    with pytest.raises(UserError, match=r"line 2: '1' matches both cat/1\.png and dog/1\.png"):
        load_image_directory(tmp_path / "a.csv")
    actual = get_rows(load_image_directory(tmp_path / "a.csv", image_folder=tmp_path / "dog"))
    assert actual == {"1.png": ("2", None), "2.png": ("1", None)}


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("image,label\nc,sea|sky\nd,sky\ne,\n", {}),
        ('image,label\nc,"sea, sky"\nd,sky\ne,\n', {"label_separator": "comma"}),
        ('image,labels\nc,"sea, sky"\nd,sky\ne,\n', {}),
        ("image,tags\nc,sea sky\nd,sky\ne,\n", {"label_separator": "space"}),
        ("image,labels\nc,\"['sea', 'sky']\"\nd,['sky']\ne,[]\n", {}),
        ("image,sea,sky\nc,1,1\nd,0,1.0\ne,0,\n", {}),
        ("image,sea,sky\nc,1.00e+00,1\nd,0.00e+00,1\ne,0,0\n", {}),
        ("image,sea,sky\nc,1,1\nd,-1,1\ne,-1,-1\n", {}),
        ("image,age,sea,sky\nc,7,yes,yes\nd,8,no,yes\ne,9,no,no\n", {"label_column": ["sea", "sky"]}),
        ("image,label\nc,sea\nc,sky\nd,sky\ne,\n", {"label_separator": "bar"}),
    ],
)
def test_read_label_file_with_multi_label_layouts_returns_label_sets(load_dataset, content, keys):
    dataset = load_dataset(content, **keys)
    assert get_label_sets(dataset) == {"c": {"sea", "sky"}, "d": {"sky"}, "e": set()}
    assert dataset.multi_label and {sample.label for sample in dataset.samples} == {None}
    assert [sample.labels for sample in dataset.mirrored] == [sample.labels for sample in dataset.samples]
    assert dataset.digest != load_dataset("image,sea,sky\nc,1,1\nd,1,0\ne,0,0\n").digest


def test_read_label_file_with_separators_in_names_returns_single_labels(load_dataset):
    assert get_rows(load_dataset("image,sky,sea\nc,0,1\nd,1,0\n")) == {
        "pics/c.png": ("sea", None),
        "pics/d.png": ("sky", None),
    }
    assert load_dataset("image,labels\nc,red car\nd,red bus\ne,blue van\n").classes == [
        "blue van",
        "red bus",
        "red car",
    ]
    assert load_dataset('image,label\nc,"tench, Tinca"\nd,None\n').classes == ["None", "tench, Tinca"]


@pytest.mark.parametrize("seed", range(20))
def test_read_label_file_from_pandas_round_trips(load_dataset, seed):
    rng = random.Random(seed)
    labels = {f"pics/{name}.png": rng.choice(["cat", 'a "b"', "Möwe", "7"]) for name in ("a 1", "é", "c", "d", "e")}
    frame = pd.DataFrame({"file": list(labels), "category": list(labels.values())}).sample(frac=1, random_state=seed)
    text = frame[rng.sample(list(frame), 2)].to_csv(sep=rng.choice(",;\t|"), index=rng.random() < 0.5)
    assert get_rows(load_dataset(text)) == {name: (label, None) for name, label in labels.items()}


@pytest.mark.parametrize("header_suffix", ["", ","])
def test_read_label_file_with_chest_xray14_header_returns_findings(load_dataset, header_suffix):
    header = (
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
        f"OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y]{header_suffix}\n"
    )
    findings = {"c": "Mass|Pleural_Thickening", "d": "No Finding", "e": "Mass"}
    rows = [f"{name}.png,{cell},0,1,58,M,PA,2682,2749,0.143,0.143\n" for name, cell in findings.items()]
    actual = get_label_sets(load_dataset(header + "".join(rows)))
    assert actual == {name: set(cell.split("|")) for name, cell in findings.items()}


@pytest.mark.parametrize(
    ("keys", "expected_classes"),
    [
        ({}, ["No Finding", "Edema", "Fracture", "Support Devices"]),
        ({"label_column": ["Support Devices", "Edema"]}, ["Support Devices", "Edema"]),
        ({"label_column": ["Edema"], "classes": ["Mass", "Edema"]}, ["Mass", "Edema"]),
    ],
)
def test_read_label_file_with_chexpert_values_marks_uncertain_labels(load_dataset, keys, expected_classes):
    table = (
        "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Fracture,Support Devices\n"
        "CheXpert-v1.0-small/pics/c.png,Female,68,Frontal,AP,,1.0,,\n"
        "CheXpert-v1.0-small/pics/d.png,Male,41,Lateral,,,-1.0,,0.0\n"
        "CheXpert-v1.0-small/pics/e.png,Male,20,Frontal,PA,1.0,0.0,,\n"
    )
    dataset = load_dataset(table, **keys)
    assert dataset.classes == expected_classes
    edema = dataset.classes.index("Edema")
    assert [edema in sample.labels for sample in dataset.samples] == [True, False, False]
    assert [sample.uncertain_labels for sample in dataset.mirrored] == [set(), {edema}, set()]


def test_read_label_file_with_numbered_splits_needs_three_way_numbering(load_dataset):
    table = "img_id,img_filename,y,split,place\n1,pics/c.png,1,0,1\n2,pics/d.png,0,1,1\n"
    actual = get_rows(load_dataset(table + "3,pics/e.png,0,2,0\n"))
    assert list(actual.values()) == [("1", "train"), ("0", "test"), ("0", "test")]
    with pytest.raises(UserError, match="line 2: the split '0'"):
        load_dataset(table)


@pytest.mark.shared
def test_read_label_file_with_waterbirds_matches_pandas(shared):
    path = shared / "data/waterbirds_metadata.csv"
    dataset = load_image_directory(path, image_folder=shared / "data/CUB_200_2011/images")
    frame = pd.read_csv(path, index_col="img_filename").loc[[sample.id for sample in dataset.samples]]
    assert [sample.label for sample in dataset.samples] == frame["y"].tolist()
    assert [sample.split == "train" for sample in dataset.samples] == (frame["split"] == 0).tolist()
    assert (len(dataset.samples), len(dataset.damaged)) == (2889, 11788 - 2889)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_read_label_file_with_typed_formats_matches_csv(load_dataset, tmp_path, suffix):
    def load_frame(frame):
        path = tmp_path / f"labels{suffix}"
        frame.to_parquet(path) if suffix == ".parquet" else frame.to_json(path, orient="records", lines=True)
        return load_image_directory(path)

    expected = load_dataset(CLEAN)
    assert load_frame(pd.read_csv(tmp_path / "labels.csv").iloc[[2, 0, 1]]).digest == expected.digest
    names = ["c", "d", "e"]
    dataset = load_frame(pd.DataFrame({"id": names, "label": [10, None, 2]}))
    assert [label for label, _ in get_rows(dataset).values()] == ["10", None, "2"]
    dataset = load_frame(pd.DataFrame({"id": names, "tags": [["sea", "bird's nest"], ["sea"], []]}))
    assert get_label_sets(dataset) == {"c": {"sea", "bird's nest"}, "d": {"sea"}, "e": set()}
    dataset = load_frame(pd.DataFrame({"id": names, "labels": [[1, 0, 1], [0, 1, 0], [0, 0, 0]]}))
    assert get_label_sets(dataset) == {"c": {"0", "2"}, "d": {"1"}, "e": set()}
    (tmp_path / f"labels{suffix}").write_text(CLEAN)
    with pytest.raises(UserError, match=r"not a Parquet file|line 1 is not valid JSON"):
        load_image_directory(tmp_path / f"labels{suffix}")


def test_read_label_file_with_hugging_face_parquet_uses_declared_classes(load_dataset, tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": ["pics/c.png", "pics/d.png", "pics/e.png"], "label": [2, 0, -1]})
    table.cast_column("label", datasets.ClassLabel(names=["zebra", "cat", "ant"])).to_parquet(tmp_path / "a.parquet")
    dataset = load_image_directory(tmp_path / "a.parquet")
    assert (dataset.classes, [sample.label for sample in dataset.samples]) == (["zebra", "cat", "ant"], [2, 0, None])
    pd.DataFrame({"image": [{"bytes": b"\x89PNG", "path": "c.png"}], "label": [0]}).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(UserError, match="embeds its images"):
        load_image_directory(tmp_path / "b.parquet")


def test_read_label_file_with_keypoints_attaches_them(load_dataset, tmp_path):
    (tmp_path / "k.csv").write_text("image,part,x,y\nc.png,beak,3,4\n")
    assert load_dataset(CLEAN, keypoints=tmp_path / "k.csv").samples[1].keypoints.tolist() == [[3, 4]]


@pytest.mark.slow
def test_cli_with_label_file_and_keypoints_explains_queries(cli, image_root, tmp_path):
    files = sorted(image_root.glob("*/*"))
    (tmp_path / "labels.csv").write_text(
        "file;age;kind\n" + "".join(f"{file.parent.name}\\{file.stem};3;{file.parent.name}\n" for file in files)
    )
    (tmp_path / "k.csv").write_text(
        "scorer,me,me\nbodyparts,nose,nose\ncoords,x,y\n"
        + "".join(f"labeled-data/{file.parent.name}/{file.name},12,12\n" for file in files)
    )
    keys = ["dataset.root=labels.csv", "dataset.label_column=3", "dataset.keypoints=k.csv", "loss.lambda2=0.5"]
    cli(
        "+experiment=folder",
        *keys,
        "+model.preprocess.size=64",
        "limit=2",
        "distractors=2",
        "solver.max_edits=2",
        "logger=none",
        "hydra.run.dir=run",
    )
    actual = read_records("run")
    assert len(actual) == 2 and all(record["query"].startswith(f"photos/{record['label']}/") for record in actual)
