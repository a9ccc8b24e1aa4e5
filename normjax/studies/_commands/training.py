"""What `normjax train` does with its options."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from normjax.studies import _extra, _fit
from normjax.studies import _limits as limits
from normjax.studies._config import FactoryModel
from normjax.studies._config_file import find_config, load_config
from normjax.studies._data import Datasets, describe_all, load_folds
from normjax.studies._errors import StudyError, read_text
from normjax.studies._extension import extend
from normjax.studies._report.text import counted
from normjax.studies._run_folder import RunFolder, current_versions
from normjax.studies._sweep import Sweep


def dispatch(options: argparse.Namespace, command: str) -> int:
    if options.tensorboard:
        _extra.require("tensorboardX")
    source = options.source
    if not (source / "run.json").exists():
        source = find_config(source)
    if options.copy:
        return _copy(source, options, command)
    if source.is_dir():
        return _resume(source, options, command)
    config = load_config(source, options.set, options.data)
    data = _load(config)
    notices = _announce(config, data, [], options.check)
    if options.check:
        return 0
    path = options.out or Path("runs", source.stem)
    folder = RunFolder.create(path, config, data, numbered=not options.out)
    with folder.locked():
        return _train(folder, data, notices, options, command, extended=False)


def _copy(source: Path, options: argparse.Namespace, command: str) -> int:
    if options.out or options.data or options.set or options.check or options.tensorboard:
        raise StudyError("--copy only copies the config, and takes no other option.")
    text = read_text(source, limits.CONFIG_BYTES)
    try:
        with options.copy.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise StudyError(
            f"{options.copy} exists, and is never overwritten. Name a new file."
        ) from None
    print(f"Edit {options.copy}, then run: {command} {shlex.quote(str(options.copy))}")
    return 0


def _resume(path: Path, options: argparse.Namespace, command: str) -> int:
    if options.out:
        raise StudyError("A resumed run keeps its folder: leave out --out.")
    with contextlib.nullcontext() if options.check else RunFolder.open(path).locked():
        # Read again under the lock, as another process may just have extended it.
        old = RunFolder.open(path, options.data)
        config = extend(old.config, options.set) if options.set else old.config
        data = _load(config)
        old.check_data(data)
        changes = list(_changes(old, config, bool(options.set)))
        notices = _announce(config, data, changes, options.check)
        if options.check:
            return 0
        folder = dataclasses.replace(old, config=config)
        return _train(folder, data, notices, options, command, extended=config != old.config)


def _load(config: Sweep) -> Datasets:
    """Also finds every fault that can be found without training."""
    sections = dict.fromkeys(variant.data for variant in config.variants)
    limits.check("The variants of [data]", len(sections), limits.DATA_VARIANTS, "Sweep fewer.")
    data: Datasets = {}
    for section in sections:
        folds = section.in_each_fold()
        data.update(zip(folds, load_folds(section, [each.fold for each in folds]), strict=True))
    for variant in config.variants:
        for section in variant.data.in_each_fold():
            _fit.check_fit(variant, data[section])
    tried = []
    for variant, norm in itertools.product(config.variants, config.model.norm):
        model = variant.model
        if isinstance(model, FactoryModel) and (model, norm, variant.data) not in tried:
            from normjax.studies._models.trying import try_factory  # Only this needs Flax.

            try_factory(model, norm, config.train.batch_size[0], data[variant.data])
            tried.append((model, norm, variant.data))
    return data


def _changes(old: RunFolder, config: Sweep, has_settings: bool) -> Iterator[str]:
    changes = [
        f"{name} {old.versions.get(name)} is now {version}"
        for name, version in current_versions(config).items()
        if old.versions.get(name) != version
    ]
    if changes:
        yield f"Since this run started, {', '.join(changes)}. Results may differ."
    if has_settings and config == old.config:
        yield "--set changes nothing: the run has these values already."


def _announce(config: Sweep, data: Datasets, changes: list[str], in_full: bool) -> list[str]:
    """Prints what is about to be trained, and returns the notices among that."""
    print(f"{config.title}: {counted(len(config.trials()), 'trial')}")
    for line in describe_all(data):
        print(f"Data: {line}")
    of_data: list[str] = []
    for dataset in data.values():
        if not dataset.fold:  # The other folds' notices would be nearly the same.
            of_data += dataset.notices
    notices = list(dict.fromkeys([*of_data, *_fit.notices(config), *changes]))
    for notice in notices:
        print(f"Notice: {notice}")
    if in_full:
        resolved = config.as_dict()
        resolved["data"].pop("path", None)
        print(json.dumps(resolved, ensure_ascii=False, separators=(",", ":")))
    return notices


def _train(
    folder: RunFolder,
    data: Datasets,
    notices: list[str],
    options: argparse.Namespace,
    command: str,
    extended: bool,
) -> int:
    print(f"Run folder: {folder.path}", flush=True)
    tensorboard = options.tensorboard or (folder.path / "tensorboard").is_dir()
    if tensorboard:
        _extra.require("tensorboardX")
    try:
        # Imports Flax, Orbax and Matplotlib, which a check need not wait for.
        from normjax.studies._study import run_study

        run_study(folder, data, notices, extended=extended, tensorboard=tensorboard)
    except KeyboardInterrupt:
        print(f"\nStopped. Resume with: {command} {shlex.quote(str(folder.path))}", file=sys.stderr)
        return 130
    summary = (folder.path / "summary.md").read_text(encoding="utf-8")
    print("\n" + summary.partition("\n## Notices\n")[0])
    print("Plots:", ", ".join(str(plot) for plot in sorted(folder.path.glob("*.png"))))
    return 0
