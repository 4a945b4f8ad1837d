"""What the games between entrants add up to, and the page that shows it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from shoal.analysis import ratings
from shoal.analysis.pages import Section, shortened
from shoal.analysis.statistics import Estimate, mean_with_interval

_MOST_NUMBERED = 12
"""The most entrants for which the matrix's cells show their numbers."""


class Games(NamedTuple):
    """The returns of one entrant in one seat, with another in all the rest. Every such set has the same seeds."""

    own: np.ndarray
    rest: np.ndarray
    """The mean return of the other agents, in each episode. Both are NaN for an episode that only repeats another."""
    opened: bool = False
    """Whether the games began with random moves."""


@dataclass
class Tournament:
    names: list[str]
    seats: list[str]
    games: dict[tuple[int, int, int], Games]
    """The games by entrant, other entrant and seat. Those that could not be played are absent."""
    cooperative: bool

    def _meeting(self, first: int, second: int) -> dict[int, Games]:
        found = {seat: self.games.get((first, second, seat)) for seat in range(len(self.seats))}
        return {seat: games for seat, games in found.items() if games}

    @cached_property
    def payoff(self) -> Estimate:
        """Each entrant's mean return with each other, over seats, with its 95% interval over episodes."""
        by_seat = [
            [games.own for (*_, at), games in self.games.items() if at == seat] for seat in range(len(self.seats))
        ]
        extremes = {seat: (np.nanmin(seen), np.nanmax(seen)) for seat, seen in enumerate(by_seat) if seen}
        table = np.full((len(self.names), len(self.names), 3), np.nan)
        for pair in np.ndindex(table.shape[:2]):
            if meeting := self._meeting(*pair):
                returns = np.mean([games.own for games in meeting.values()], 0)
                table[pair] = mean_with_interval(_counted(returns), *np.mean([extremes[seat] for seat in meeting], 0))
        return Estimate(*np.moveaxis(table, -1, 0))

    @cached_property
    def _zero_sum(self) -> bool:
        opposed = (np.allclose(each.own, -each.rest, equal_nan=True) for each in self.games.values())
        return len(self.seats) == 2 and all(opposed)

    def _scores(self, first: int, second: int) -> np.ndarray | None:
        """The first entrant's share of the wins in each episode.

        Unless the game is zero-sum, seats cannot be compared, so the winner is whoever does better in the same seat.
        """
        ours, theirs = self._meeting(first, second), self._meeting(second, first)
        leads = [games.own for games in ours.values() if len(ours) == len(self.seats)]  # A seat may be the better one.
        if not self._zero_sum:
            leads = [ours[seat].own - theirs[seat].own for seat in ours.keys() & theirs.keys()]
        return np.mean((np.sign(leads) + 1) / 2, 0) if leads else None

    @cached_property
    def ratings(self) -> Estimate | None:
        """Elo ratings, or `None` unless the entrants are rivals that have all met."""
        pairs = list(itertools.combinations(range(len(self.names)), 2))
        scores = [own for pair in pairs if (own := self._scores(*pair)) is not None]
        if self.cooperative or len(scores) < len(pairs):
            return None
        return ratings.with_intervals(len(self.names), pairs, scores)

    def sections(self) -> Iterator[Section]:
        yield self._matrix()
        if self.ratings:
            yield self._rating_table(self.ratings)
        yield self._by_seat()

    def _matrix(self) -> Section:
        value, count = self.payoff.value, len(self.names)
        other = "partner" if self.cooperative else "opponent"
        labels = [f"{number}" for number in range(1, count + 1)]
        figure = Figure((4.2 + 0.55 * min(count, _MOST_NUMBERED), 1.6 + 0.5 * min(count, _MOST_NUMBERED)))
        axes, limit = figure.subplots(), np.nanmax(np.abs(value)) or 1
        colours = {"cmap": "RdBu", "vmin": -limit, "vmax": limit} if self._zero_sum else {"cmap": "viridis"}
        image = axes.imshow(value, aspect="auto", **colours)  # A fixed aspect pushes long names off the figure.
        axes.set_xticks(range(count), labels)
        axes.set_yticks(
            range(count), [f"{_short(name)}  {label}" for name, label in zip(self.names, labels, strict=True)]
        )
        axes.set(xlabel=other)
        axes.spines[:].set_visible(False)
        figure.colorbar(image, label="mean return")
        for row, column in np.argwhere(np.isfinite(value)) if count <= _MOST_NUMBERED else ():
            ink = "black" if np.dot(image.to_rgba(value[row, column])[:3], (0.3, 0.59, 0.11)) > 0.5 else "white"
            axes.text(column, row, f"{value[row, column]:.3g}", ha="center", va="center", color=ink, fontsize=8)
        table = [
            {"entrant": f"{label}: {name}"}
            | {labels[at]: _with_interval(self.payoff, (row, at)) for at in range(count)}
            for row, (name, label) in enumerate(zip(self.names, labels, strict=True))
        ]
        numbers = [
            {"entrant": self.names[pair[0]], other: self.names[pair[1]]}
            | {name: float(part[pair]) for name, part in zip(("return", "low", "high"), self.payoff, strict=True)}
            for pair in map(tuple, np.argwhere(np.isfinite(value)))
        ]
        caption = (
            f"The mean return of each row's entrant with each column's as its {other}, over seats, [95% interval]."
        )
        return Section("payoff", "Cross-play" if self.cooperative else "Payoff", caption, figure, numbers, table)

    def _rating_table(self, rated: Estimate) -> Section:
        numbers = [
            {
                "entrant": self.names[index],
                "rating": rated.value[index],
                "low": rated.low[index],
                "high": rated.high[index],
            }
            for index in np.argsort(-rated.value, kind="stable")
        ]
        table = [
            {
                "entrant": row["entrant"],
                "rating": f"{row['rating']:.0f}",
                "95% interval": "none" if np.isnan(row["low"]) else f"{row['low']:.0f} to {row['high']:.0f}",
            }
            for row in numbers
        ]
        caption = (
            "Elo ratings, with a mean of zero. A lead of 400 means ten wins to each loss. One number cannot show a "
            "cycle, as in rock-paper-scissors, so read the matrix too."
        )
        if np.isnan(rated.low).any():
            caption += (
                f" There are no intervals, because some entrants won under {ratings.FEWEST_WINS} different games "
                "against each of the rest, which says little of how far behind they are."
            )
        return Section("ratings", "Ratings", caption, None, numbers, table)

    def _by_seat(self) -> Section:
        numbers = []
        for (first, second, seat), games in sorted(self.games.items()):
            own = _counted(games.own)
            shares = {"won": own > 0, "drawn": own == 0, "lost": own < 0} if self._zero_sum else {}
            numbers.append(
                {"entrant": self.names[first], "as": self.seats[seat], "with": self.names[second]}
                | {"games": len(own), "opening": "random" if games.opened else "own"}
                | {name: float(np.mean(values)) for name, values in ({"return": own} | shares).items()}
            )
        table = [
            {name: f"{cell:.3g}" if isinstance(cell, float) else _short(str(cell)) for name, cell in row.items()}
            for row in numbers
        ]
        return Section("seats", "Each seat", "The same games, seat by seat.", None, numbers, table)

    def facts(self) -> Iterator[str]:
        value = self.payoff.value
        if any(games.opened for games in self.games.values()):
            yield "Pairs that would play one game over and over began with random moves, the same in each seat."
        if any(np.isnan(games.own).any() for games in self.games.values()):
            yield "Where neither the game nor the players use chance, identical games count once."
        if self.cooperative:
            apart = np.nanmean(value[~np.eye(len(value), dtype=bool)])
            together = np.nanmean(value.diagonal())
            yield f"With itself an entrant earns {together:.4g} on average, and with another {apart:.4g}."
        elif not self.ratings:
            yield "There are no ratings, because some entrants cannot take each other's seats."


def _short(name: str) -> str:
    return shortened(name, 28)


def _counted(returns: np.ndarray) -> np.ndarray:
    return returns[~np.isnan(returns)]


def _with_interval(estimate: Estimate, at: tuple[int, int]) -> str:
    value, low, high = (part[at] for part in estimate)
    return "" if np.isnan(value) else f"{value:.3g}" if np.isnan(low) else f"{value:.3g} [{low:.3g}, {high:.3g}]"
