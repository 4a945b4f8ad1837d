"""Trains on games with the shipped settings, and judges each seed: python benchmarks/games.py [GAME ...]

Each game yields rows of (what, its value for one seed).
"""

import json
import sys

import numpy as np
from measure import HERE, command, shoal, train

PLAYERS = HERE.parent / "examples" / "perfect_players.py"
SEEDS = (0, 1, 2)


def trained(arguments, seed):
    return train(f"{arguments} seed={seed} devices=1 eval.absolute_episodes=0")


def scores(run, *settings):
    """On episodes that no evaluation during training played."""
    output = shoal("eval", run, *settings, "--episodes", 4000, "--seed", 1000, "--json").output
    return json.loads(output.splitlines()[-1])


def by_seat(run, *settings):
    return np.reshape(scores(run, *settings)["returns"], (-1, 2)).T


def tic_tac_toe(seed):
    run = trained("ppo pgx/tic_tac_toe", seed).run
    for name, opponent in (("random", "random"), ("minimax", f"{PLAYERS}:minimax")):
        for seat, returns in zip(("first", "second"), by_seat(run, f"eval.opponent={opponent}"), strict=True):
            yield f"% lost to {name}, moving {seat}", 100 * (returns < 0).mean()


def kuhn_poker(seed):
    run = trained("ppo pgx/kuhn_poker", seed).run
    yield "exploitability", float(command(sys.executable, PLAYERS, run).output.split()[-1])


def connect_four(seed):
    training = trained("ppo pgx/connect_four", seed)
    yield "% won against random", 100 * (by_seat(training.run) > 0).mean()
    yield "seconds to train", training.seconds


def tag(seed):
    """Each team learns beside the other. It is then compared with random play, against that same opponent."""
    run = trained("ff_mappo jaxmarl/MPE_simple_tag_v3", seed).run
    for ours, theirs in (("adversary", "agent"), ("agent", "adversary")):
        yield f"return of the trained {ours} team", scores(run, f"teams.{theirs}.policy={run}")["return"]
        yield f"return of a random {ours} team", scores(run, f"teams.{ours}.policy=random")["team_returns"][ours]


GAMES = {game.__name__: game for game in (tic_tac_toe, kuhn_poker, connect_four, tag)}

if __name__ == "__main__":
    if not set(names := sys.argv[1:] or GAMES) <= set(GAMES):
        sys.exit(f"Choose from: {' '.join(GAMES)}")
    for name in names:
        seeds = [dict(GAMES[name](seed)) for seed in SEEDS]
        for what in seeds[0]:
            print(f"| {name} | {what} | {', '.join(f'{seed[what]:.3g}' for seed in seeds)} |", flush=True)
