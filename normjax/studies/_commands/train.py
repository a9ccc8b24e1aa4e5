"""`normjax train SOURCE`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from normjax.studies import _extra
from normjax.studies._commands import exit_status

_COMMAND = "normjax train"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `normjax train`, which starts the study of a config or resumes a run folder.

    Args:
        argv: the command's arguments. The default is those of this process.

    Returns:
        The exit status: 0 when the sweep has ended, 2 for a fault in the config, data or folder,
        and 130 after Ctrl-C.

    Example:
        >>> from normjax.studies import main
        >>> main(["digits", "--set", "train.seed=[0, 1]", "--check"])
        A conv net with batch norm on digits: 2 trials
        ...
        0
    """
    return main_as(_COMMAND, argv)


def main_as(command: str, argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(command, description="Starts a study, or resumes one.")
    add_arguments(parser)
    return run(parser.parse_args(argv), command)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        help="a TOML config, the name of a shipped one such as digits, or a run folder to resume",
    )
    parser.add_argument("--out", type=Path, help="a new folder for the run (default: runs/NAME)")
    parser.add_argument("--data", type=Path, help="the data's file or folder, for data.path")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="replace a value of the config, as in --set train.steps=100, or extend a run",
    )
    parser.add_argument("--check", action="store_true", help="only validate the config and data")
    parser.add_argument("--copy", type=Path, metavar="FILE", help="only copy the config, to edit")
    parser.add_argument("--tensorboard", action="store_true", help="write TensorBoard logs too")


def run(options: argparse.Namespace, command: str = _COMMAND) -> int:
    def work() -> int:
        _extra.require()
        from normjax.studies._commands.training import dispatch

        return dispatch(options, command)

    return exit_status(work)
