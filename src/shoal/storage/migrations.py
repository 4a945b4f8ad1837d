"""What a run folder of an earlier format means in today's terms."""

from typing import Any


def implied_settings(version: int, stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that `stored` lacks because they came after its format, at the values that keep its behaviour."""
    implied: dict[str, Any] = {}
    if version < 2:
        implied["conventions"] = 1
    return {key: value for key, value in implied.items() if key not in stored}
