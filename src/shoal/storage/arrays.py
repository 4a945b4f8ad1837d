"""Named arrays as Zarr folders, under any path, and written without a second copy of them in memory."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

Arrays = dict[str, np.ndarray]
_CHUNK_BYTES = 2**23


def write(folder: Path, items: dict[str, Arrays], index: dict[str, Any]) -> None:
    """Writes a subfolder for each item, and `index` as JSON. The caller makes `folder` appear whole, by renaming.

    Orbax's writer takes several times as long for a small checkpoint, and many seeds may be waiting.
    """
    (folder / "index").mkdir(parents=True)
    with _aliases(folder) as plain:
        for item, arrays in items.items():
            for name, array in arrays.items():
                _write_array(plain / folder.name / item / name, array)
    (folder / "index" / "metadata").write_text(json.dumps(index))


def _write_array(path: Path, array: np.ndarray) -> None:
    """Writes a file for each chunk, so that no second copy of the array is held in memory."""
    spec = _zarr_spec(path) | {
        "metadata": {"compressor": {"id": "zstd", "level": 1}},
        "store_data_equal_to_fill_value": True,  # So that a missing chunk is damage.
    }
    layout = tensorstore.ChunkLayout(chunk_elements=_CHUNK_BYTES // array.itemsize)
    opening = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape, chunk_layout=layout)
    opening.result().write(array, can_reference_source_data_indefinitely=True).result()


def read(item: Path) -> Arrays:
    """The arrays that `write` put in an item's subfolder."""
    names = [path.name for path in item.iterdir() if (path / ".zarray").is_file()]
    with _aliases(item) as plain:
        return {name: _read_array(plain / item.name / name) for name in names}


def _read_array(path: Path) -> np.ndarray:
    spec = _zarr_spec(path) | {"fill_missing_data_reads": False}
    return tensorstore.open(spec, read=True).result().read().result()


def _zarr_spec(path: Path) -> dict[str, Any]:
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}}


def read_with_orbax(item: Path) -> Arrays:
    """The arrays of an item in checkpoint format 1 or 2, which are orbax's."""
    import orbax.checkpoint as ocp  # It is slow to import.
    from etils import epath

    # In format 1, a bracket in the path kept orbax from merging its database. The one part of that is whole.
    unmerged = [] if (item / "manifest.ocdbt").exists() else item.glob("ocdbt.process_0/*")
    with _aliases(*item.iterdir(), *unmerged) as plain:
        return ocp.PyTreeCheckpointHandler().restore(epath.Path(plain), args=ocp.args.PyTreeRestore())


@contextmanager
def _aliases(*paths: Path) -> Iterator[Path]:
    """A plainly named folder of links to `paths`. Orbax reads a path as a pattern, and TensorStore as a URL."""
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            Path(folder, path.name).symlink_to(path)
        yield Path(folder)
