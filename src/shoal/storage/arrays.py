"""Named arrays in orbax folders, under any path, and written without a second copy of them in memory."""

import json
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


def _writer() -> ocp.PyTreeCheckpointHandler:
    """Writes a file for each chunk, from this process alone. Orbax's usual database would be built whole in memory."""
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=handlers, multiprocessing_options=alone)


def write(folder: Path, items: dict[str, Arrays], index: dict[str, Any]) -> None:
    """A subfolder for each item, and `index` as JSON. The caller makes it appear whole, by renaming."""
    (folder / "index").mkdir(parents=True)
    with _aliases(folder) as plain:
        for item, arrays in items.items():
            (folder / item).mkdir()
            chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
            _writer().save(epath.Path(plain, folder.name, item), args=ocp.args.PyTreeSave(arrays, chunked))
    (folder / "index" / "metadata").write_text(json.dumps(index))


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
