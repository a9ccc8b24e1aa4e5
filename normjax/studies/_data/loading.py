"""From a config's `[data]` table to a data set: read, labelled, split, encoded and scaled."""

from pathlib import Path

import numpy as np

from normjax.studies import _config as config
from normjax.studies import _extra
from normjax.studies import _limits as limits
from normjax.studies._data import builtin, encoding, splitting
from normjax.studies._data.dataset import Dataset, Examples, Source
from normjax.studies._data.images import read_images
from normjax.studies._data.labels import choose_task, number_classes
from normjax.studies._data.leaks import leak_notices
from normjax.studies._data.npz import read_npz
from normjax.studies._data.scaling import Scale, measure_scale, scaled


def load_data(data: config.DataConfig) -> Dataset:
    """Reads the data of a study, and splits it for training, validation and test.

    Args:
        data: a config's `[data]` table. `run.config.at(trial).data` is the one that a trial used.
            `run.config.data` is the first trial's, and so with `data.folds` the first fold.

    Returns:
        A data set with the splits `train`, `validation` and `test`, each of `inputs` and `labels`.
        The labels are indices into its `classes`. For regression there are no classes, and its
        `in_label_units` undoes the labels' standardization.

    Example:
        >>> import numpy as np, pathlib, tempfile
        >>> from normjax import studies
        >>> folder = pathlib.Path(tempfile.mkdtemp())
        >>> np.savez(folder / "pets.npz", x=np.eye(50), y=["cat", "dog"] * 25)
        >>> _ = (folder / "pets.toml").write_text('''data = {kind = "npz", path = "pets.npz"}
        ... model = {kind = "mlp", norm = "none", widths = 4}
        ... train.steps = 1''')
        >>> _ = studies.main([f"{folder}/pets.toml", f"--out={folder}/run"])
        pets: 1 trial...
        >>> data = studies.load_data(studies.RunFolder.open(folder / "run").config.data)
        >>> data.classes, data.test.inputs.shape
        (('cat', 'dog'), (10, 50))
    """
    return load_folds(data, [data.fold])[0]


def load_folds(data: config.DataConfig, folds: list[int]) -> list[Dataset]:
    """Reads the source once, for all of these folds. Without `data.folds`, there is only fold 0."""
    source = _read(data)
    notices = list(source.notices)
    source, classes = _settle_labels(source, data, notices)
    has_classes = bool(classes) and data.kind != "text"  # A text has many labels to an example.
    splits = splitting.split(source, data, has_classes, notices)
    fingerprint = splitting.fingerprint(source, splits, data.stratified)
    _check_size(source, len(folds))

    inputs, labels = source.examples
    if has_classes:
        notices += _missing_class_notices(labels, splits, len(classes))
    if isinstance(data, config.NpzData | config.CsvData):
        notices += leak_notices(source, splits[0].train, has_classes)

    datasets = []
    for fold in folds:
        split = splits[fold]
        features: tuple[str, ...] = ()
        of_fold: list[str] = []
        if isinstance(data, config.CsvData):
            columns = source.columns
            xs, features = encoding.encode(inputs, columns, split, data.standardize, of_fold)
        elif isinstance(data, config.NpzData | config.ImagesData):
            scale = measure_scale(inputs, split.train) if data.standardize else Scale()
            xs = [scaled(inputs, rows, scale) for rows in split]
        else:
            xs = [inputs[rows] for rows in split]
        if data.folds:
            of_fold = [f"Fold {fold}: {notice}" for notice in of_fold]

        if classes:
            label_scale = Scale()
            ys = [labels[rows] for rows in split]
        else:
            label_scale = measure_scale(labels, split.train)
            ys = [scaled(labels, rows, label_scale) for rows in split]

        train, validation, test = map(Examples, xs, ys)
        dataset = Dataset(
            train,
            validation,
            test,
            classes,
            fingerprint,
            notices=(*notices, *of_fold),
            features=features,
            label_mean=label_scale.mean,
            label_std=label_scale.std,
            fold=fold if data.folds else None,
            test_groups=None if source.groups is None else source.groups[split.test],
        )
        datasets.append(dataset)
    return datasets


def _read(data: config.DataConfig) -> Source:
    match data:
        case config.DigitsData():
            return builtin.read_digits()
        case config.FashionMnistData():
            return builtin.read_fashion_mnist(data.path)
        case config.TextData():
            return builtin.read_characters(data.path, data.context)
        case config.NpzData():
            return read_npz(data)
        case config.CsvData():
            _extra.require("pandas")  # which nothing else needs
            from normjax.studies._data.table import read_table

            return read_table(data)
        case config.ImagesData():
            return read_images(Path(data.path), data.size)


def _settle_labels(
    source: Source, data: config.DataConfig, notices: list[str]
) -> tuple[Source, tuple[str, ...]]:
    """The source with numbered classes, and their names; or with rows of quantities, and none."""
    task = "classification"
    if isinstance(data, config.NpzData | config.CsvData):
        task = choose_task(source, data.task, notices)
    if task == "classification":
        examples, classes = number_classes(source, characters=data.kind == "text")
        return source._replace(examples=examples), classes
    inputs, labels = source.examples
    quantities = labels.reshape(len(labels), -1).astype(np.float64, copy=False)
    return source._replace(examples=Examples(inputs, quantities)), ()


def _check_size(source: Source, folds: int) -> None:
    inputs = source.examples.inputs
    values = len(inputs) * encoding.most_inputs(source.columns) if source.columns else inputs.size
    what, fix = "The values in the inputs", "Use less data."
    if folds > 1:
        what, fix = f"{what}, with a copy for each fold", "Use less data, or fewer folds."
    limits.check(what, values * folds, limits.DATA_VALUES, fix)


def _missing_class_notices(
    labels: np.ndarray, splits: list[splitting.Split], classes: int
) -> list[str]:
    missing = classes - min(len(np.unique(labels[split.train])) for split in splits)
    if not missing:
        return []
    which = "A fold's training split" if len(splits) > 1 else "The training split"
    return [f"{which} lacks {missing} of the {classes} classes."]
