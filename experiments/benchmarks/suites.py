"""The rows of every benchmark, and the flags that choose among them."""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from experiments.benchmarks.rows import DTYPES, GROUPS, PASSES, Network, Row

Shape = tuple[int, ...]
AnyRow = TypeVar("AnyRow", bound=Row | Network)


def _in_each_dtype(*rows: AnyRow) -> list[AnyRow]:
    return [replace(row, dtype=dtype) for dtype in DTYPES for row in rows]


def _grid(lines: list[Shape], images: list[Shape], features: Shape, maps: Shape) -> list[Row]:
    def in_both_orders(norm: str, shape: Shape) -> Iterator[Row]:
        return (Row(norm, shape, channels_first=first) for first in (False, True))

    rows = [Row(norm, shape) for norm in ("layer", "rms") for shape in lines]
    for norm in ("batch", "group", "instance"):
        for shape in images:
            if norm != "group" or shape[-1] % GROUPS == 0:
                rows += in_both_orders(norm, shape)
    rows.append(Row("batch", features))
    for norm in ("response-across", "response-within"):
        rows += in_both_orders(norm, maps)
    return _in_each_dtype(*rows)


def _steps(tokens: Shape, images: Shape, maps: Shape) -> list[Row]:
    """The steps around a norm, each as the models that need it have it."""
    rows = _in_each_dtype(
        Row("layer", tokens, affine="sample"),
        Row("layer", tokens, affine=None, modulated=True),  # DiT
        Row("group", maps, modulated=True, activation="silu"),  # diffusion U-Nets
        Row("batch", images, shortcut=True, activation="relu"),  # ResNet
        Row("group", maps, shortcut=True, activation="relu"),
        Row("rms", tokens, gate="after"),  # Qwen3-Next
        Row("rms", tokens, gate="before"),  # Mamba-2
    )
    return [*rows, Row("rms", tokens, "bfloat16", rounds=True)]  # Llama; a no-op in float32


def _networks(*shapes: Shape) -> list[Network]:
    models = ("decoder", "vit", "resnet", "unet", "mlp")
    return [Network(model, shape) for model, shape in zip(models, shapes, strict=True)]


_GRID = _grid(
    [(256, 256), (2048, 768), (4096, 4096), (65536, 64), (8, 131072)],
    [(64, 14, 14, 64), (32, 56, 56, 64), (8, 7, 7, 2048)],
    (256, 1024),
    (32, 27, 27, 96),
)
CPU: dict[str, list[Row]] = {
    "grid": _GRID,
    "masked": [replace(row, masked=True) for row in _GRID if not row.norm.startswith("response")],
    "off-grid": [
        *_grid(
            [(4099, 1127), (30011, 37)],
            [(1, 113, 111, 96), (33, 31, 29, 3)],
            (1009, 199),
            (7, 55, 53, 37),
        ),
        # Data far from 0 cost the kernel a second look at small sets.
        Row("layer", (2048, 768), mean=100),
        Row("batch", (32, 56, 56, 64), mean=100),
        Row("group", (64, 14, 14, 64), mean=100),
    ],
    "fused": [
        row
        for dtype, other in (DTYPES, DTYPES[::-1])
        for row in (
            Row("layer", (2048, 768), dtype, adds=True),
            Row("rms", (2048, 768), dtype, adds=True),
            Row("rms", (2048, 768), dtype, zero_centered=True),
            Row("layer", (2048, 768), dtype, output_dtype=other),
            Row("layer", (2048, 768), dtype, activation="gelu"),
            Row("batch", (32, 28, 28, 64), dtype, activation="relu"),
            Row("group", (32, 28, 28, 64), dtype, activation="silu"),
        )
    ],
    "steps": _steps((8, 256, 768), (32, 28, 28, 128), (8, 32, 32, 256)),
}
CPU_NETWORKS = _networks(
    (4, 128, 256), (8, 65, 192), (16, 28, 28, 128), (8, 32, 32, 64), (2048, 256)
)
# Deeper, at other shapes, and with two more kinds of block. Nothing was tuned on these.
CPU_DEEP_NETWORKS = [
    Network(model, shape, blocks=6)
    for model, shape in {
        "decoder": (4, 96, 128),
        "sandwich": (8, 48, 128),
        "vit": (16, 50, 96),
        "resnet": (8, 16, 16, 192),
        "unet": (4, 24, 24, 32),
        "modulated": (8, 16, 16, 32),
        "mlp": (4096, 128),
    }.items()
]
CPU_SCALING = [Row("layer", (8192, 1024)), Row("batch", (40, 56, 56, 64))]

_GPU_SWEPT = [
    Row("layer", (65536, 768), "bfloat16"),
    Row("layer", (16384, 4096), "bfloat16"),
    Row("batch", (256, 56, 56, 64), "bfloat16", activation="relu"),
    Row("group", (32, 64, 64, 320), "bfloat16", activation="silu"),
    Row("rms", (524288, 128), "bfloat16"),
]
_GPU = [
    *_GPU_SWEPT,
    Row("rms", (16384, 4096), "bfloat16"),
    Row("rms", (16384, 4096), "bfloat16", adds=True),
    Row("layer", (32768, 1024), "bfloat16", adds=True),
    Row("instance", (16, 256, 256, 64), "bfloat16"),
    Row("rms", (8192, 8192), "bfloat16"),
    Row("batch", (256, 14, 14, 1024), "bfloat16"),
    Row("layer", (4096, 16384), "bfloat16"),
    Row("layer", (2048, 768), "bfloat16"),
]
GPU = [
    *_GPU,
    *(replace(row, dtype="float32") for row in _GPU),
    Row("layer", (32768, 1128), "float16"),
]
GPU_REHEARSAL = [
    Row("rms", (8, 64), "bfloat16", adds=True),
    Row("layer", (8, 64)),
    Row("batch", (2, 4, 4, 64), "bfloat16", activation="relu"),
    Row("group", (2, 4, 4, 64), "bfloat16", activation="silu"),
    Row("instance", (2, 4, 4, 64)),
]
GPU_SWEPT = [*_GPU_SWEPT, GPU_REHEARSAL[0]]

_DEEP = [
    replace(each, blocks=6)
    for each in _networks(
        (32, 256, 2048), (64, 197, 768), (64, 56, 56, 256), (32, 32, 32, 256), (16384, 1024)
    )
]
_SCANNED = [
    replace(each, shape=(4 * each.shape[0], *each.shape[1:]), dtype="bfloat16", scanned=True)
    for each in _DEEP
]
ABSENT: dict[str, Sequence[Row | Network]] = {
    "main": _in_each_dtype(
        Row("layer", (8192, 4096)),
        Row("rms", (8192, 4096)),
        Row("batch", (64, 56, 56, 256)),
        Row("batch", (64, 56, 56, 256), frozen=True),
        Row("group", (16, 64, 64, 320)),
        Row("instance", (16, 128, 128, 64)),
    ),
    "awkward": _in_each_dtype(
        Row("layer", (63, 197, 1127)),
        Row("layer", (300007, 72)),
        Row("rms", (63, 197, 1127)),
        Row("rms", (8, 2048, 16, 128)),
        Row("batch", (50, 57, 55, 96)),
        Row("batch", (50, 57, 55, 96), frozen=True),
        Row("batch", (512, 7, 7, 2048)),
        Row("batch", (16411, 1000)),
        Row("group", (1, 250, 333, 192)),
        Row("group", (96, 9, 9, 1280)),
        Row("instance", (3, 301, 299, 48)),
    ),
    "parallel": _in_each_dtype(
        Row("batch", (256, 56, 56, 256), split_by="jit"),
        Row("batch", (256, 56, 56, 256), split_by="shard_map"),
    ),
    "networks": _in_each_dtype(*_DEEP),
    "others": _in_each_dtype(
        Network("sandwich", (16, 512, 1024), blocks=6),
        Network("modulated", (32, 32, 32, 256), blocks=6),
        Network("vit", (128, 65, 384), blocks=6),
        Network("resnet", (64, 28, 28, 512), blocks=6),
        Network("mlp", (8192, 2048), blocks=6),
    ),
    "scanned": [*(replace(each, pinned=True) for each in _SCANNED), *_SCANNED],
    # Too large for a TPU to keep on the chip, unlike the U-Net above, and minutes to compile there.
    "large": [Network("unet", (16, 64, 64, 320), "bfloat16", blocks=6)],
    "steps": _steps((16, 1024, 2048), (64, 56, 56, 256), (16, 64, 64, 320)),
}


def add_filters(parser: argparse.ArgumentParser, parts: Iterable[str]) -> None:
    parts = list(parts)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--match", type=re.compile, default="", help="a pattern for rows' names")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--pass", nargs="+", choices=PASSES, default=PASSES, dest="passes")
    parser.add_argument("--list", action="store_true", help="only name the chosen rows")


def chosen(
    suites: Mapping[str, Sequence[AnyRow]], filters: argparse.Namespace
) -> dict[str, list[AnyRow]]:
    """The rows that pass the flags of `add_filters`, without the suites that have none."""
    found = {
        name: [row for row in rows if filters.match.search(row.name) and row.dtype in filters.dtype]
        for name, rows in suites.items()
        if name in filters.parts
    }
    return {name: rows for name, rows in found.items() if rows}


def having(words: str, rows: Iterable[Row]) -> list[Row]:
    """The rows whose name has each of the words in it, in any order."""
    return [row for row in rows if all(word in row.name for word in words.split())]
