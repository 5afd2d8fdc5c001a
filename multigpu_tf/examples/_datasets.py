"""The labelled images that the classifier and the GAN train on."""

from __future__ import annotations

import argparse
import gzip
import struct
import zlib
from pathlib import Path
from typing import Dict

import numpy as np

from ._reporting import require

Rows = Dict[str, np.ndarray]

CLASSES = 10
DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"

_HOW_TO_GET_IT = (
    "Install Fashion-MNIST with `sudo apt-get install dataset-fashion-mnist`, or download its four "
    ".gz files from https://github.com/zalandoresearch/fashion-mnist and pass their folder as "
    "--data-dir."
)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --data and --data-dir, the arguments of `load`."""
    add = parser.add_argument
    add("--data", choices=["digits", "fashion-mnist"], default="digits", help="(%(default)s)")
    add("--data-dir", metavar="DIR", default=DEBIAN_FOLDER, help="Fashion-MNIST (%(default)s)")


def load(name: str, folder: str = DEBIAN_FOLDER) -> tuple[Rows, Rows]:
    """The training and test rows: "image" (uint8, rows x height x width) and "label" (int32)."""
    if name == "digits":
        return _digits()
    return _fashion_mnist(Path(folder), "train"), _fashion_mnist(Path(folder), "t10k")


def hold_out(rows: Rows, share: float) -> tuple[Rows, Rows]:
    """Splits off a share of each class. No seed moves the split, so that runs can be compared."""
    labels = rows["label"]
    held = np.zeros(len(labels), bool)
    random = np.random.RandomState(0)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        held[members[: round(share * len(members))]] = True
    return (
        {name: column[~held] for name, column in rows.items()},
        {name: column[held] for name, column in rows.items()},
    )


def _digits() -> tuple[Rows, Rows]:
    digits = require("sklearn.datasets", "examples").load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)
    return hold_out({"image": images, "label": digits.target.astype(np.int32)}, 0.25)


def _fashion_mnist(folder: Path, part: str) -> Rows:
    images = _read_idx(folder / f"{part}-images-idx3-ubyte.gz", rank=3)
    labels = _read_idx(folder / f"{part}-labels-idx1-ubyte.gz", rank=1)
    if len(images) != len(labels) or not len(labels):
        raise SystemExit(
            f"The {part} files in {folder} hold {len(images)} images and {len(labels)} labels. "
            + _HOW_TO_GET_IT
        )
    if labels.max() >= CLASSES:
        raise SystemExit(
            f"The {part} files in {folder} hold the label {labels.max()}; "
            f"expected 0 to {CLASSES - 1}."
        )
    return {"image": images, "label": labels.astype(np.int32)}


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads an IDX file of bytes, or its unpacked form, which some browsers leave."""
    unpacked = path.with_suffix("")
    if not path.exists() and unpacked.exists():
        path = unpacked
    try:
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + rank}I", content)
        if magic != 0x800 + rank:
            raise ValueError(f"not an IDX file of bytes with {rank} axes")
        return np.frombuffer(content, np.uint8, offset=4 * (1 + rank)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise SystemExit(f"Cannot read {path}: {reason}. {_HOW_TO_GET_IT}") from error
