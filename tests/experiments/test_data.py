import itertools
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from normjax.studies._config import CsvData, FashionMnistData, ImagesData, NpzData, TextData
from normjax.studies._data import Examples, builtin, csv_file, load_data
from normjax.studies._data.table import read_table
from normjax.studies._errors import StudyError

TABLE = "width,kind,mass\n1.5,oak,-20\n2.25,élm,3e2\n4,oak,0.125\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = read_table(CsvData(kind="csv", path=str(path), **{"label": "kind", **keys}))
        inputs, labels = source.examples
        return Examples(inputs, np.array(source.label_names)[labels])

    return read


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.replace("\n", "\n\n,,\n"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace("kind", "KIND"),
        ",width,kind,mass\n0,1.5,oak,-20\n1,2.25,élm,3e2\n2,4,oak,0.125\n",
        TABLE + "Total,,280.125\n",
        "Trees, by kind\n\n" + TABLE,
        TABLE.replace("\n", "\r"),
        TABLE.replace(",oak", ', "oak"'),
        TABLE.replace("0.125", "0.125,,,"),
        TABLE.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        TABLE + "7,,8\n9,NA,1\n3\n",
    ],
)
def test_a_table_reads_the_same_however_saved(read, content):
    inputs, labels = read(content)
    assert inputs.tolist() == [[1.5, -20], [2.25, 300], [4, 0.125]]
    assert labels.tolist() == ["oak", "élm", "oak"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace("kind", "sort"), "no header row has a column 'kind'.*width,sort,mass"),
        (TABLE.replace("2.25", "inf"), "line 3, column 'width': 'inf' is not"),
        (TABLE.replace("2.25", "2.2S"), "line 3, column 'width': '2.2S' is not.*data.categories"),
        ("a,kind\n$5,x\n$7,y\n$9,x\n", "line 2, column 'a': '.5' is not a plain"),
        (TABLE.replace("2.25", '"1,234.5"'), "line 3, column 'width': '1,234.5' is not"),
        (TABLE.replace(".", ","), "line 2 .* no name.*decimal commas"),
        ("a,kind\n1,\n2,NA\n", "no row has a label"),
        ('a,b,kind\n1,"x\ny",u\n\n2,z,u\n3O,z,v\n', "line 6, column 'a': '3O' is not"),
        (TABLE.replace("élm", '"élm'), "Is a quote not closed"),
        (TABLE.partition("\n")[2], "If it has no header, set data.header = false"),
        (TABLE.replace("élm", "Oak"), "'Oak' and 'oak' on line 2 are nearly the same"),
        (TABLE.replace("élm", "oak."), "nearly the same label"),
        (TABLE.replace("élm", "ｏａｋ"), "nearly the same label"),
        (TABLE.replace("mass", "Width"), "two columns are named 'width'"),
        (TABLE.encode("cp1252"), "line 3: not UTF-8"),
        ("a,kind\n", "no rows below the header"),
    ],
)
def test_a_faulty_table_names_the_cause(read, content, message):
    with pytest.raises(StudyError, match=message):
        read(content)


def test_a_possible_thousands_separator_is_not_guessed(read):
    content = "a;kind\n1,234;x\n7;y\n"
    with pytest.raises(StudyError, match=r"line 2.*Set data.decimal"):
        read(content)
    assert read(content, decimal=",").inputs.tolist() == [[1.234], [7]]


def test_a_table_may_have_no_header(read):
    content = TABLE.partition("\n")[2]
    assert read(content, header=False, label=2, ignore=1).inputs.tolist() == [[-20], [300], [0.125]]
    keys = {"header": False, "names": ["width", "kind", "mass"]}
    assert read(content, **keys).labels.tolist() == ["oak", "élm", "oak"]
    assert read(content.replace(",", ";"), delimiter=";", **keys).inputs[0].tolist() == [1.5, -20]
    with pytest.raises(StudyError, match=r"Set data\.delimiter"):
        read(content.replace(",", ";").replace(".", ","), header=False, label=1)
    with pytest.raises(StudyError, match=r"data.label names '0', but the columns are \['1', "):
        read(content, header=False, label=0)


def test_a_table_reads_the_same_in_many_pieces(read, monkeypatch):
    monkeypatch.setattr(csv_file, "_FEWEST_CELLS_IN_A_PIECE", 1)
    rows = [f"{n / 2},{'ab'[n % 2]},{n % 7}" + "," * (n % 3) + "\n" * (n % 2) for n in range(300)]
    content = "a,kind,b\n" + "\n".join(rows)
    inputs, labels = read(content)
    assert inputs.tolist() == [[n / 2, n % 7] for n in range(300)]
    assert labels.tolist() == ["a", "b"] * 150
    with pytest.raises(StudyError, match="line 451 has '9' in column 9"):
        read(content + "1,a,1,,,,,,9")


@pytest.mark.parametrize("form", ["%d", "%.4f"])
def test_a_table_takes_under_ten_times_its_size_in_memory(tmp_path, form):
    path = tmp_path / "table.csv"
    table = np.random.RandomState(0).uniform(0, 10, (30_000 if form == "%d" else 12_000, 16))
    np.savetxt(path, table, form, ",")
    data = CsvData(kind="csv", path=str(path), header=False, label=1)
    read_table(data)  # What it imports must not count.
    tracemalloc.start()
    try:
        load_data(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * path.stat().st_size


def test_columns_can_be_ignored(read):
    assert read(TABLE, ignore=["Mass"]).inputs.tolist() == [[1.5], [2.25], [4]]
    with pytest.raises(StudyError, match=r"data.ignore names 'id'"):
        read(TABLE, ignore=["id"])


def test_splits_share_nothing_and_are_standardized_by_the_training_one(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,same,y\n" + "".join(f"{1e9 + n},0.1,{n % 2}\n" for n in range(50)))
    data = load_data(CsvData(kind="csv", path=str(path), label="y"))
    assert [split.size for split in data[:3]] == [36, 4, 10]
    assert len(np.unique(np.concatenate([split.inputs[:, 0] for split in data[:3]]))) == 50
    np.testing.assert_allclose(data.train.inputs.mean(0), [0, 0], atol=1e-6)
    np.testing.assert_allclose(data.train.inputs.std(0), [1, 0], atol=1e-6)


def test_an_epoch_sees_each_example_once_and_can_be_entered_at_any_step():
    examples = Examples(np.arange(12), np.arange(12))

    def labels(seed, start):
        return [b.labels.tolist() for b in itertools.islice(examples.batches(4, seed, start), 6)]

    order = labels(seed=0, start=0)
    assert sorted(np.ravel(order[:3])) == sorted(np.ravel(order[3:])) == list(range(12))
    assert order[:3] != order[3:]
    assert labels(seed=0, start=4)[:2] == order[4:]
    assert labels(seed=1, start=0) != order


def test_idx_images_stay_with_their_labels(idx_folder):
    data = load_data(FashionMnistData(kind="fashion-mnist", path=str(idx_folder)))
    assert [split.size for split in data[:3]] == [90, 10, 20]
    for inputs, labels in data[:3]:
        np.testing.assert_allclose(inputs[:, 0, 0] * 255, labels, rtol=1e-6)


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte"])
def test_a_cut_off_idx_file_is_named(idx_folder, name):
    (idx_folder / name).write_bytes((idx_folder / name).read_bytes()[:-9])
    with pytest.raises(StudyError, match=f"{name}.*Download it again"):
        load_data(FashionMnistData(kind="fashion-mnist", path=str(idx_folder)))


def test_debians_fashion_mnist_is_found_or_asked_for(idx_folder, monkeypatch):
    monkeypatch.setattr(builtin, "DEBIAN_FASHION_MNIST", idx_folder)
    assert load_data(FashionMnistData(kind="fashion-mnist")).test.size == 20
    monkeypatch.setattr(builtin, "DEBIAN_FASHION_MNIST", idx_folder / "absent")
    with pytest.raises(StudyError, match="apt-get install dataset-fashion-mnist"):
        load_data(FashionMnistData(kind="fashion-mnist"))


def test_missing_text_says_how_to_get_some(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StudyError, match="apt-get install bible-kjv"):
        load_data(TextData(kind="text"))


def test_text_is_labelled_with_its_next_character(text_file):
    data = load_data(TextData(kind="text", path=str(text_file), context=12))
    for inputs, labels in zip(*data.train, strict=True):
        assert inputs[1:].tolist() == labels[:-1].tolist()
        assert "".join(data.classes[i] for i in (inputs[0], *labels)) in text_file.read_text("utf8")


def test_npz_keeps_its_own_test_split(tmp_path):
    x, y = np.arange(24).reshape(12, 2), np.array(["b", "a"] * 6)
    np.savez(tmp_path / "d.npz", x_train=x[:9], y_train=y[:9], x_test=x[9:], y_test=y[9:])
    data = load_data(NpzData(kind="npz", path=str(tmp_path / "d.npz"), standardize=False))
    assert data.test.inputs.tolist() == x[9:].tolist()
    assert [data.classes[label] for label in data.test.labels] == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.eye(4)}, r"must hold arrays named x and y.*\['images'\]"),
        ({"x": np.eye(4), "y": np.eye(4)}, "not one-hot"),
        ({"x": np.eye(4), "y": [0, 1, 2, np.inf]}, "finite real numbers or strings"),
        ({"x": np.eye(4), "y": np.zeros(4)}, "two or more classes"),
        ({"x": np.diag([1, np.nan]), "y": np.arange(2)}, r"x\[1, 1\] is nan"),
        ({"x": np.eye(2), "y": np.arange(2)}, "leaves none to train on"),
    ],
)
def test_a_faulty_npz_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(StudyError, match=message):
        load_data(NpzData(kind="npz", path=str(tmp_path / "d.npz")))


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_data_is_never_unpickled(tmp_path):
    witness = tmp_path / "unpickled"
    np.savez(tmp_path / "objects.npz", x=np.array([TouchesWhenUnpickled(witness)]), y=[0])
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(TouchesWhenUnpickled(witness)))
    for name in ("objects.npz", "pickle.npz"):
        with pytest.raises(StudyError, match="pickled objects are never loaded"):
            load_data(NpzData(kind="npz", path=str(tmp_path / name)))
    assert not witness.exists()


@pytest.fixture
def load_table(tmp_path):
    def load_table(columns, **keys):
        path = tmp_path / "table.csv"
        rows = [columns, *zip(*columns.values(), strict=True)]
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return load_data(CsvData(kind="csv", path=str(path), label="y", **keys))

    return load_table


def rows_of_splits(count):
    """The training and test rows, as every release has drawn them."""
    test, rest = np.split(np.random.RandomState(0).permutation(count), [round(0.2 * count)])
    return rest[np.random.RandomState(0).permutation(len(rest))][round(0.1 * len(rest)) :], test


def test_categories_and_empty_cells_are_fitted_on_the_training_split(load_table):
    train, test = rows_of_splits(40)
    size, colour = (
        np.arange(40, dtype=object) ** 2,
        np.array(["red", "red", "blue", "red"] * 10, "O"),
    )
    size[test] = 10**6
    size[[train[0], test[0]]] = "", "NA"
    colour[test[:2]] = "", "green"
    flag = np.array(["TRUE", "False", "true", "FALSE"] * 10)
    columns = {"size": size, "colour": colour, "flag": flag, "y": np.arange(40) % 2}
    data = load_table(columns, standardize=False)
    assert data.features == ("size", "colour=blue", "colour=red", "flag=false", "flag=true")
    median = np.median(train[1:] ** 2)
    assert data.test.inputs[:2, :3].tolist() == [[median, 0, 1], [10**6, 0, 0]]
    assert data.train.inputs[:, 1].tolist() == (train % 4 == 2).tolist()
    assert data.train.inputs[:, 4].tolist() == (train % 2 == 0).tolist()
    said = "\n".join(data.notices)
    assert f"'size': imputed 2 empty cells with {median:g}" in said
    assert "'colour': imputed 1 empty cell with 'red'" in said
    assert "'colour': 2 categories" in said

    scaled = load_table(columns).train.inputs
    assert scaled[:, 0].std() == pytest.approx(1)
    assert scaled[:, 1:].tolist() == data.train.inputs[:, 1:].tolist()


def test_identifiers_and_remarks_are_left_out_with_a_notice(load_table):
    n = np.arange(30)
    useless = {
        "Unnamed: 0": 2 * n,
        "PassengerId": 7.0 * n + 1000,
        "row": n + 1,
        "name": [f"P-{i}" for i in n],
        "remark": ["", "", "", "", "late"] * 2 + [f"see note {i}" for i in n[10:]],
        "blank": [""] * 30,
    }
    columns = {"": n, **useless, "paid": 3 * n, "zone_id": n % 2, "y": n % 3}
    data = load_table(columns)
    assert data.features == ("paid", "zone_id")
    assert [notice.split("'")[1] for notice in data.notices[1:]] == list(useless)
    assert "pandas' index" in data.notices[0]
    kept = load_table(columns, keep=["ROW"], categories=["zone_id"])
    assert kept.features == ("row", "paid", "zone_id=0", "zone_id=1")


def test_whole_number_prices_do_not_become_classes(load_table):
    columns = {"area": np.arange(80) / 2, "y": 1000 * np.minimum(np.arange(80), 73)}
    with pytest.raises(StudyError, match=r"74 classes in 80 examples.*data.task"):
        load_table(columns)
    assert len(load_table(columns, task="classification").classes) == 74
    data = load_table(columns, task="regression")
    train, test = rows_of_splits(80)
    assert (data.classes, data.label_mean) == ((), pytest.approx(columns["y"][train].mean()))
    np.testing.assert_allclose(
        data.in_label_units(data.test.labels)[:, 0], columns["y"][test], atol=0.01
    )


def test_prices_that_recur_do_not_become_classes_either(load_table):
    prices = np.random.RandomState(0).lognormal(5, 0.5, 2000).round()
    with pytest.raises(StudyError, match="look like quantities"):
        load_table({"a": np.arange(2000) % 3, "y": prices})
    for classes in (np.arange(2000) % 200, np.arange(2000) % 20 * 110):
        assert load_table({"a": np.arange(2000) % 3, "y": classes}).classes


def test_rows_with_no_label_are_left_out_with_a_notice(load_table, tmp_path):
    labels = np.arange(40, dtype=object) / 4
    labels[[3, 5, 8]] = "", "?", "NaN"
    data = load_table({"a": np.arange(40) % 3, "y": labels})
    assert sum(split.size for split in data[:3]) == 37
    assert data.notices[0] == "Left out the rows with no label: 3 of 40, on the lines [5, 7, 10]."

    np.savez(tmp_path / "d.npz", x=np.arange(12)[:, None], y=[0, 1, np.nan] * 4)
    data = load_data(NpzData(kind="npz", path=str(tmp_path / "d.npz"), standardize=False))
    assert all((split.inputs[:, 0] % 3 == split.labels).all() for split in data[:3])
    assert "y is NaN: 4 of 12" in data.notices[0]


def test_past_a_hundred_categories_the_rarest_share_an_input(load_table):
    towns = np.array([f"t{n:03}" for n in [*range(100)] * 12 + [*range(100, 130)]])
    data = load_table({"town": towns, "y": np.arange(1230) % 7})
    train, _ = rows_of_splits(1230)
    named = np.array(data.features)[data.train.inputs.argmax(axis=1)]
    assert named.tolist() == [f"town={t if t < 't100' else '(rare)'}" for t in towns[train]]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_column_that_gives_the_label_is_a_possible_leak(load_table, task):
    random = np.random.RandomState(0)
    price = random.lognormal(size=200)
    label = price if task == "regression" else np.digitize(price, [0.7, 1.5])
    columns = {
        "noise": random.randn(200),
        "useful": np.log(price) + 0.4 * random.randn(200),
        "tax": 0.2 * price,
        "band": [f"b{n}" for n in np.digitize(price, [0.7, 1.5])],
        "y": label,
    }
    leaks = [n.split("'")[1] for n in load_table(columns).notices if "possible leak" in n]
    assert leaks == (["tax"] if task == "regression" else ["tax", "band"])


def test_a_column_that_is_filled_for_one_class_only_is_a_possible_leak(load_table):
    left = np.arange(100) % 2
    columns = {"day_left": [n / 2 if n % 2 else "" for n in range(100)], "y": left}
    assert "'day_left' is a possible leak" in load_table(columns).notices[0]


@pytest.mark.parametrize(
    ("labels", "classes", "notice"),
    [(np.arange(80) / 7, 0, "the task is regression"), (np.arange(80) % 20, 20, "as 20 classes")],
)
def test_a_task_that_was_not_given_is_said(load_table, labels, classes, notice):
    data = load_table({"a": np.arange(80) / 2, "y": labels})
    assert len(data.classes) == classes
    assert notice in data.notices[0] and "data.task" in data.notices[0]


def test_channels_first_are_noticed(tmp_path):
    x, y = np.random.RandomState(0).rand(10, 3, 6, 8).astype("f"), np.arange(10) % 2

    def load(x, **keys):
        np.savez(tmp_path / "d.npz", x=x, y=y)
        return load_data(NpzData(kind="npz", path=str(tmp_path / "d.npz"), **keys))

    usual, guessed = load(x.transpose(0, 2, 3, 1)), load(x)
    np.testing.assert_allclose(guessed.test.inputs, usual.test.inputs, rtol=1e-6)
    assert "data.channels" in guessed.notices[0]
    assert usual.notices == load(x, channels="first").notices == ()
    assert load(x, channels="last").input_shape == (3, 6, 8)


def test_an_npz_may_have_several_numbers_to_predict(tmp_path):
    y = np.arange(20).reshape(10, 2)
    np.savez(tmp_path / "d.npz", x=y, y=y)
    keys = {"task": "regression", "standardize": False}
    data = load_data(NpzData(kind="npz", path=str(tmp_path / "d.npz"), **keys))
    np.testing.assert_allclose(data.in_label_units(data.test.labels), data.test.inputs, atol=1e-5)


def load_images(folder, images, **keys):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return load_data(ImagesData(kind="images", path=str(folder), standardize=False, **keys))


def test_images_of_any_size_and_mode_stay_with_their_class(tmp_path):
    images = {
        "red/a.PNG": Image.new("RGB", (5, 9), "red"),
        "red/more/b.gif": Image.new("RGB", (4, 4), "red").convert("P"),
        "white/clear.png": Image.new("RGBA", (3, 3)),
        "white/grey.jpg": Image.new("L", (8, 8), 255),
        "dim/deep.png": Image.new("I;16", (6, 2), 13107),
        ".cache/a.png": Image.new("L", (1, 1)),
    }
    (tmp_path / "README.txt").touch()
    data = load_images(tmp_path, images, size=4)
    colours = {"dim": [0.2] * 3, "red": [1, 0, 0], "white": [1, 1, 1]}
    assert (data.classes, data.input_shape) == (tuple(colours), (4, 4, 3))
    assert sum(split.size for split in data[:3]) == 5
    for inputs, labels in data[:3]:
        expected = np.array(list(colours.values()))[labels, None, None]
        np.testing.assert_allclose(inputs, np.broadcast_to(expected, inputs.shape), atol=1e-6)
    assert "README.txt" in data.notices[0]
    assert "64 x 64. See data.size" in load_images(tmp_path, {}).notices[1]
    (tmp_path / "red/a.PNG").write_bytes(b"")
    with pytest.raises(StudyError, match=r"Cannot read the image .*a.PNG"):
        load_images(tmp_path, {})


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("suffix", "options"), [("png", {}), ("tif", {}), ("tif", {"compression": "tiff_lzw"})]
)
def test_an_image_is_turned_upright_once(tmp_path, mode, suffix, options):
    upright = np.arange(24, dtype=np.uint8).reshape(4, 6)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)]
    for orientation, pixels in enumerate(stored, 1):
        exif, folder = Image.Exif(), tmp_path / str(orientation % 2)
        exif[0x0112] = orientation
        folder.mkdir(exist_ok=True)
        image = Image.fromarray(pixels).convert(mode)
        image.save(folder / f"{orientation}.{suffix}", exif=exif, **options)
    for inputs, _ in load_images(tmp_path, {})[:3]:
        assert (np.round(255 * inputs[..., 0]) == upright).all()


def test_folders_named_train_and_test_are_splits_and_not_classes(tmp_path):
    names = ["train/a/1", "train/a/2", "train/b/1", "train/b/2", "test/b/1"]
    data = load_images(tmp_path, {f"{name}.png": Image.new("L", (3, 2)) for name in names})
    assert (data.classes, data.input_shape, data.test.labels.tolist()) == (
        ("a", "b"),
        (2, 3, 1),
        [1],
    )
    data = load_images(tmp_path, {"val/a/1.png": Image.new("L", (3, 2))})
    assert [split.labels.tolist() for split in data[:3]] == [[0, 0, 1, 1], [0], [1]]
    with pytest.raises(StudyError, match="this data has its own"):
        load_images(tmp_path, {}, folds=2)
    (tmp_path / "test").rename(tmp_path / ".test")
    data = load_images(tmp_path, {})
    assert ([split.size for split in data[:3]], data.test.labels.tolist()) == ([3, 1, 1], [0])
    assert "val is the test split" in data.notices[0]
    with pytest.raises(StudyError, match="look like splits"):
        load_images(tmp_path, {"cats/1.png": Image.new("L", (3, 2))})
