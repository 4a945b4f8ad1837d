"""What the setting `conventions` changes. A run in format 1 has the value 1, and so behaves as it was trained to.

Any other change of behaviour is an ordinary setting, which a migration gives its old value. These are not, because
nobody would choose their old values.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

CONVENTIONS = 2
"""The value that new runs have."""


class Conventions:
    """The part of `Config` that says what follows from its `conventions`."""

    if TYPE_CHECKING:  # `Config` declares it, in its place among the settings.
        conventions: int

    @property
    def format_1_adapters(self) -> bool:
        """Whether environments are read by the adapters of format 1, which scale and end some of them otherwise."""
        return self.conventions == 1

    @property
    def frames_once(self) -> bool:
        """Whether replay stores an image once, rather than with both of the steps that it belongs to."""
        return self.conventions > 1

    @property
    def relative_epsilon(self) -> bool:
        """Whether the variance that standardising takes for rounding shrinks with the values, rather than is 1e-8."""
        return self.conventions > 1

    @property
    def checks_masks(self) -> bool:
        """Whether a mask that leaves an agent no legal action stops the run."""
        return self.conventions > 1


def as_setting(stored: Mapping[str, Any]) -> str:
    """What to type to give a new run the conventions of a stored one."""
    return f"conventions={stored['conventions']}"
