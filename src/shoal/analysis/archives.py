"""The picture and the table of an archive, which are saved in its run folder."""

from pathlib import Path

import numpy as np

from shoal.analysis import tables
from shoal.ops.archive import Archive
from shoal.support.sharing import without_paths


def _held(archive: Archive) -> np.ndarray:
    """Which cells hold an elite, counting one whose fitness is NaN because every fresh episode's was."""
    return ~np.isneginf(archive.fitness)


def save_table(archives: list[Archive], path: Path) -> None:
    """Writes a CSV file with a row for each elite, the fittest first."""
    rows = [
        {
            **({"archive": number} if len(archives) > 1 else {}),
            "policy": f"cell:{','.join(map(str, np.unravel_index(cell, archive.shape)))}",
            "fitness": archive.fitness[cell],
            **{f"info.{name}": "" for each in archives for name in each.names},
            **{f"info.{name}": value for name, value in zip(archive.names, archive.descriptors[cell], strict=True)},
        }
        for number, archive in enumerate(archives)
        for cell in np.argsort(-archive.fitness, kind="stable")
        if not np.isneginf(archive.fitness[cell])
    ]
    if rows:
        path.write_bytes(tables.as_csv(rows))


def save_picture(archives: list[Archive], title: str, path: Path) -> None:
    """Draws fitness over the first two descriptors. Where there are more, each square shows the fittest behind it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6 * len(archives), 4.6), layout="constrained")
    figure.suptitle(without_paths(title)[-60:], parse_math=False, fontsize=11)
    for number, archive in enumerate(archives):
        axes, grid = figure.add_subplot(1, len(archives), number + 1), archive.fitness.reshape(archive.shape)
        best = np.ma.masked_invalid(np.fmax.reduce(grid, tuple(range(2, grid.ndim))))
        edges = [np.linspace(low, high, archive.cells + 1) for low, high in archive.ranges]
        if best.ndim == 1:
            axes.hlines(best, edges[0][:-1], edges[0][1:], linewidth=2)
            axes.set(ylabel="fitness", xlim=archive.ranges[0])
        else:
            figure.colorbar(axes.pcolormesh(*edges[:2], best.T), label="fitness")
            axes.set_ylabel(archive.names[1], parse_math=False)
        axes.set_xlabel(archive.names[0], parse_math=False)
        axes.locator_params(nbins=5)
        which = f"archive {number}: " * (len(archives) > 1)
        axes.set_title(f"{which}{_held(archive).sum():,} of {grid.size:,} cells are filled", fontsize=9)
    figure.savefig(path, dpi=110)
