"""Exact answers for two of pgx's games: a tic-tac-toe player that cannot lose, and a judge of Kuhn poker.

shoal eval RUN eval.opponent=examples/perfect_players.py:minimax
python examples/perfect_players.py POKER_RUN
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import shoal

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
DIGITS = 3 ** np.arange(9)


@functools.cache
def move_values(board):
    """What each move is worth with best play. A cell holds 1 for the player to move, 2 for the other, or 0."""
    values = [-2] * 9
    for cell in (cell for cell in range(9) if not board[cell]):
        after = (*board[:cell], 1, *board[cell + 1 :])
        if any(all(after[at] == 1 for at in line) for line in LINES):
            values[cell] = 1
        else:
            values[cell] = -max(move_values(tuple(-mark % 3 for mark in after))) if 0 in after else 0
    return values


MOVE_VALUES = np.array([move_values(board[::-1]) for board in itertools.product(range(3), repeat=9)], np.float32)


def minimax(observation, mask, key):
    """Picks at random among the best moves."""
    board = jnp.int32(observation[..., 0] + 2 * observation[..., 1]).ravel()
    return jnp.argmax(jnp.asarray(MOVE_VALUES)[board @ DIGITS] + 0.5 * jax.random.uniform(key, (9,)))


def first_players_gain(first, second):
    """In Kuhn poker. Each gives its chance of betting, by whether it faces a bet and by its card."""
    gain = 0
    for ours, theirs in itertools.permutations(range(3), 2):
        showdown = np.sign(ours - theirs)
        (opens, calls), (raises, answers) = first[:, ours], second[:, theirs]
        after_a_bet = answers * 2 * showdown + (1 - answers)
        after_a_pass = raises * (calls * 2 * showdown - (1 - calls)) + (1 - raises) * showdown
        gain += (opens * after_a_bet + (1 - opens) * after_a_pass) / 6
    return gain


def exploitability(first, second):
    """The mean over seats of what the best of all 64 pure strategies wins."""
    pure = np.reshape(list(itertools.product((0, 1), repeat=6)), (-1, 2, 3))
    return (
        max(first_players_gain(each, second) for each in pure) - min(first_players_gain(first, each) for each in pure)
    ) / 2


def betting_chances(run, team):
    """pgx shows a player its card, its own stake and the other's. Action 0 bets."""
    policy = shoal.load(run, team=team)

    def chance(faces_a_bet, card):
        observation = np.concatenate([np.eye(3)[card], [1, 0], np.eye(2)[faces_a_bet]])
        return jax.nn.softmax(policy.act(observation, policy.initial_carry())[2]["logits"][0])[0]

    return np.array([[chance(faces_a_bet, card) for card in range(3)] for faces_a_bet in range(2)])


if __name__ == "__main__":
    print(exploitability(*(betting_chances(sys.argv[1], team) for team in ("player_0", "player_1"))))
