"""Named arrays in orbax folders, under any path, and written without a second copy of them in memory."""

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
    """A subfolder for each item, and `index` as JSON. The caller makes it appear whole, by renaming.

    Orbax reads these, but its own writer takes several times as long for a small one, and many seeds may be waiting.
    """
    (folder / "index").mkdir(parents=True)
    with _aliases(folder) as plain:
        for item, arrays in items.items():
            for name, array in arrays.items():
                _write_array(plain / folder.name / item / name, array)
            (folder / item / "_METADATA").write_text(json.dumps(_described(arrays)))
    (folder / "index" / "metadata").write_text(json.dumps(index))


def _write_array(path: Path, array: np.ndarray) -> None:
    """A file for each chunk. Orbax's usual database would be built whole in memory."""
    spec = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(path)},
        "metadata": {"compressor": {"id": "zstd", "level": 1}},
        "store_data_equal_to_fill_value": True,  # So that a missing chunk is damage.
    }
    layout = tensorstore.ChunkLayout(chunk_elements=_CHUNK_BYTES // array.itemsize)
    opening = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape, chunk_layout=layout)
    opening.result().write(array, can_reference_source_data_indefinitely=True).result()


def _described(arrays: Arrays) -> dict[str, Any]:
    """As orbax describes a flat dictionary of NumPy arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value} for name in arrays}
    return {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False}


def read(item: Path) -> Arrays:
    import orbax.checkpoint as ocp  # It is slow to import, and a new run does not need it to start.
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
