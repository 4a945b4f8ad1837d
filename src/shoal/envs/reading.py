"""How shoal reads an environment, and which of its refusals the user has waived. This does not import JAX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.contracts.layout import notice
from shoal.settings import syntax
from shoal.settings.sections import Refusal
from shoal.support.errors import UsageError


class Views(NamedTuple):
    """An observation's space, divided between the policy and a critic."""

    policy: Any
    inside: str | None = None
    """The key that holds all that the policy sees, if one does."""
    privileged: tuple[str, ...] = ()

    def of_critic(self, parts: Any) -> Any:
        """The global state in an observation or in its space, or `None`. A lone array needs no key."""
        hidden = {key: parts[key] for key in self.privileged}
        return hidden if len(hidden) > 1 else next(iter(hidden.values()), None)


@dataclass(frozen=True)
class Reading:
    """The `env.*` settings that say how shoal reads an environment. Each field is the setting of its name."""

    one_hot_codes: bool = True
    hide_privileged: bool = True
    waive: Sequence[Refusal] = ()

    def refuse(self, reason: Refusal, cause: str, remedy: str) -> None:
        """Raises `UsageError`, or if `env.waive` names the reason, warns once."""
        if reason not in self.waive:
            waiver = syntax.show([*self.waive, reason])
            raise UsageError(f"{cause} {remedy} If it does no harm to your task, set env.waive={waiver}.")
        notice(f"Warning: {cause}")

    def views(self, observation: Any) -> Views:
        """Divides an observation's space: keys such as Playground's `privileged_state` are for the critic alone."""
        if not (self.hide_privileged and isinstance(observation, Mapping)):
            return Views(observation)
        privileged = tuple(key for key in observation if str(key).startswith("privileged"))
        if not privileged:
            return Views(observation)
        seen = {key: part for key, part in observation.items() if key not in privileged}
        if not seen:
            raise UsageError(
                f"The observation has only {', '.join(privileged)}, which the policy may not see. "
                "Rename that, or set env.hide_privileged=false."
            )
        return Views(seen["state"], "state", privileged) if list(seen) == ["state"] else Views(seen, None, privileged)
