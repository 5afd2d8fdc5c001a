"""``model.ckpt-N.resume.zip``: the state that no saver covers, a ``TensorProto`` to an entry."""

from __future__ import annotations

import base64
import io
import zipfile
from typing import Mapping, Sequence

import numpy as np

from multigpu_tf._data.sources import Saved
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf


def packed(states: Sequence[Saved]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for rank, state in enumerate(states):
            archive.writestr(f"{rank}/", b"")
            for key, arrays in state.items():
                for index, array in enumerate(arrays):
                    entry = tf.make_tensor_proto(array).SerializeToString()
                    archive.writestr(f"{rank}/{key}/{index}", entry)
    return file.getvalue()


def unpacked(data: bytes) -> list[Saved]:
    states: list[Saved] = []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            key = name.partition("/")[2].rpartition("/")[0]
            if key:
                array = tf.make_ndarray(compat.TensorProto.FromString(archive.read(name)))
                states[-1].setdefault(key, []).append(array)
            else:
                states.append({})
    return states


def from_version_2(kept: Sequence[Mapping[str, str]]) -> list[Saved]:
    """That format held carried rows and metrics in its JSON, as ``.npy`` files in base64."""
    return [
        {key: [np.load(io.BytesIO(base64.b64decode(text)))] for key, text in state.items()}
        for state in kept
    ]
