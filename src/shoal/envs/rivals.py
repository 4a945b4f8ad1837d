"""Who opposes whom in the suites' games."""

import re
from collections.abc import Callable, Sequence
from typing import Any

Teams = dict[str, tuple[int, ...]] | None


def grouped(agents: Sequence[Any], team_of: Callable[[str], str]) -> Teams:
    """The agents' indices by the name of their team, or `None` if all are in one team."""
    names = [team_of(str(agent)) for agent in agents]
    teams = {team: tuple(index for index, name in enumerate(names) if name == team) for team in names}
    return teams if len(teams) > 1 else None


def each_alone(agents: Sequence[Any]) -> Teams:
    return grouped(agents, lambda agent: re.sub(r"[^\w-]", "_", agent))


def of_particles(agents: Sequence[Any]) -> Teams:
    """The teams of an MPE task. The adversaries are the predators in tag, and Eve in crypto."""
    return grouped(agents, lambda agent: "adversary" if "adversary" in agent or agent.startswith("eve") else "agent")
