"""`teams.*` and `selfplay.*`: who is in which team, and who plays it."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shoal.settings import syntax
from shoal.settings.sections import Config
from shoal.support.errors import UsageError, unknown

LEARN, RANDOM = "learn", "random"
MOST_TEAMS = 16
_OWN = ("algo", "net", "critic")
Rosters = dict[str, tuple[int, ...]]


def split(key: str) -> tuple[str, str]:
    """The team and the setting in `teams.NAME.KEY`."""
    team, _, setting = key.removeprefix("teams.").partition(".")
    return team, setting


def names_player(key: str) -> bool:
    return key == "eval.opponent" or (key.startswith("teams.") and split(key)[1] == "policy")


def check_key(key: str, known: Collection[str]) -> None:
    """Refuses a `teams.NAME.KEY` that a team cannot have. `known` are the run's keys."""
    team, setting = split(key)
    own = ["agents", "policy", *(name for name in known if name.partition(".")[0] in _OWN)]
    if setting not in own:
        remedy = "A team has agents, policy, and its own algo.*, net.* and critic.*."
        raise unknown("setting", key, [f"teams.{team}.{name}" for name in own], remedy)


def learning(config: Config) -> list[str]:
    return [name for name, team in config.teams.items() if team.policy == LEARN]


def own_settings(config: Config, team: str) -> dict[str, Any]:
    return syntax.flatten({section: getattr(config.teams[team], section) for section in _OWN})


def with_critic(config: Config, own: dict[str, Any]) -> dict[str, Any]:
    """A team's own settings, with a critic that follows its `net.*` wherever the run's critic follows the run's."""
    names = [key.removeprefix("net.") for key in own if key.startswith("net.")]
    follows = [name for name in names if getattr(config.critic, name) == getattr(config.net, name)]
    return {f"critic.{name}": own[f"net.{name}"] for name in follows} | own


def fixed_players(config: Config) -> set[str]:
    """The values of the settings that name one."""
    opponent = {config.eval.opponent} if len(learning(config)) > 1 else set()
    return {team.policy for team in config.teams.values() if team.policy != LEARN} | opponent


def settle(config: Config, declared: Mapping[str, Sequence[int]] | None, count: int) -> Rosters:
    """The teams of `count` agents: those that the user gave, or else those that the environment has `declared`."""
    given = {name: team.agents for name, team in config.teams.items() if team.agents is not None}
    teams = {name: tuple(map(int, agents)) for name, agents in (declared or {}).items()}
    for name in config.teams.keys() - given.keys() - teams.keys():
        listed = f"This environment's are {', '.join(teams)}." if teams else "This environment declares none."
        raise unknown("team", name, teams, f"{listed} To make your own, give teams.NAME.agents=[...] for each.")
    if given:
        teams = {name: teams[name] for name in config.teams if name not in given} | given
    check_members(teams, count)
    return dict(sorted(teams.items(), key=lambda team: min(team[1])))


def check_members(teams: Rosters, count: int) -> None:
    if len(teams) > MOST_TEAMS:
        raise UsageError(f"There are {len(teams)} teams, but at most {MOST_TEAMS} can play. Give teams.NAME.agents.")
    for name, agents in teams.items():
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise UsageError(f"A team cannot be called '{name}'. Use letters, digits, _ and -.")
        if not agents:
            raise UsageError(f"The team {name} has no agents. Give it some, or remove it.")
        if outside := [agent for agent in agents if not 0 <= agent < count]:
            raise UsageError(f"The team {name} lists agent {outside[0]}, but the agents are 0 to {count - 1}.")
    for agent in range(count) if teams else ():
        holders = [name for name, agents in teams.items() for member in agents if member == agent]
        if len(holders) != 1:
            where = f"both in {holders[0]} and in {holders[1]}" if holders else "in no team"
            raise UsageError(f"Agent {agent} is {where}. Put each agent in exactly one, with teams.NAME.agents.")


def check_players(config: Config) -> None:
    """Refuses a game in which nobody learns, or whose opponent does. `config.teams` must list every team."""
    if config.teams and not learning(config):
        raise UsageError("No team learns. Leave one of teams.NAME.policy as learn, or compare players with `versus`.")
    if config.eval.opponent == LEARN:
        raise UsageError("eval.opponent must be a fixed player: random, a run folder, or file.py:name.")


def open_values(config: Config, self_play: bool) -> dict[str, Any]:
    """Definite values for `selfplay.*`. `self_play` says that the environment suits one policy in every seat."""
    differ = any(own_settings(config, team) for team in learning(config))
    shared = self_play and not differ if config.selfplay.shared is None else config.selfplay.shared
    if len(learning(config)) < 2:
        return {"selfplay.shared": False, "selfplay.pool": 0}
    every = config.selfplay.every or max(1, config.steps // max(1, config.selfplay.pool))
    return {"selfplay.shared": shared, "selfplay.every": every}


def unused_keys(config: Config) -> dict[str, str]:
    reasons = {} if config.selfplay.pool else {"selfplay.every": "selfplay.pool is 0"}
    if len(learning(config)) < 2:
        alone = "only one team learns" if len(config.teams) > 1 else "all agents are in one team"
        named = ", and teams.NAME.policy names its opponents" * (len(config.teams) > 1)
        reasons = {"selfplay": alone, "eval.opponent": alone + named}
    for name, team in config.teams.items():
        if team.policy != LEARN or config.selfplay.shared or len(config.teams) == 1:
            shared = "one policy plays every team, and takes the run's settings"
            reason = shared if team.policy == LEARN else "that team does not learn"
            reasons |= {f"teams.{name}.{key}": reason for key in own_settings(config, name)}
    return reasons


def describe(config: Config) -> str:
    def plays(team: Any) -> str:
        return "learns" if team.policy == LEARN else f"is played by {team.policy}"

    teams = ", ".join(f"{name} {list(team.agents or ())} {plays(team)}" for name, team in config.teams.items())
    scored = f" Each is scored against {config.eval.opponent}." * (len(learning(config)) > 1)
    shared = " One policy plays them." * bool(config.selfplay.shared)
    partners = " They share one reward: for rivals, set env.team_reward=false." * bool(config.env.team_reward)
    return f"Teams: {teams}.{shared}{scored}{partners}"
