"""Named arrays in orbax folders, under any path, and written without a second copy of them in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

Arrays = dict[str, np.ndarray]
_CHUNK_BYTES = 2**23


class _Chunked(ocp.PyTreeCheckpointHandler):
    """Writes a file for each chunk. Orbax's usual database would be built whole in memory."""

    def __init__(self) -> None:
        handlers = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, ocp.type_handlers.ArrayHandler()),
        )
        super().__init__(use_ocdbt=False, type_handler_registry=handlers)

    def finalize(self, directory: epath.Path) -> None:
        """There is no database to merge."""


def write(folder: Path, items: dict[str, Arrays], index: dict[str, Any]) -> None:
    """A subfolder for each item, and `index` as JSON. Every process of a run calls this, and the first writes."""
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    parts: dict[str, Any] = {"index": ocp.args.JsonSave(index)}
    for item, arrays in items.items():
        handlers.add(item, ocp.args.PyTreeSave, _Chunked())
        parts[item] = ocp.args.PyTreeSave(arrays, dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        _aliases(folder.parent) as plain,
        ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers)) as checkpointer,
    ):
        checkpointer.save(plain / folder.parent.name / folder.name, ocp.args.Composite(**parts))


def read(item: Path) -> Arrays:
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
