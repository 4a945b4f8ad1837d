"""What a run folder of an earlier format means in today's terms."""

from typing import Any


def implied_settings(version: int, stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that came after this format, at the values that keep the behaviour of a run with `stored`."""
    implied: dict[str, Any] = {}
    if version < 2:
        implied |= {"conventions": 1, "eval.info": [], "non_finite": "stop"}
        implied |= {"matmul_precision": "default", "deterministic_kernels": False}
        implied |= {f"{net}.image_axis": 0 for net in ("net", "critic") if stored.get(f"{net}.encoder") == "cnn"}
    return implied


def checkpoint_notes(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 noted the log's length in bytes, which an editor can change. Its last step says the same."""
    return {name: value for name, value in stored.items() if name != "log_bytes"}
