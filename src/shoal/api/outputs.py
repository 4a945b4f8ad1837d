"""Files that commands write at the user's request."""

from pathlib import Path

from shoal.errors import UsageError


def check_new(path: Path, suffix: str | None = None) -> None:
    """Makes sure that writing `path` loses nothing and can succeed."""
    if path.exists():
        raise UsageError(f"{path} already exists. Choose another --out, or remove it.")
    if suffix and path.suffix.lower() != suffix:
        raise UsageError(f"{path} should end in {suffix}.")
    make_folder(path.parent)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {path}: {error.strerror}.") from None


def export_folder(path: str | Path | None) -> Path | None:
    if path is None:
        return None
    if any(Path(path).glob("*.pdf")) or any(Path(path).glob("*.csv")):
        raise UsageError(f"{path} already holds PDF or CSV files, which could be overwritten. Choose another --export.")
    make_folder(Path(path))
    return Path(path)
