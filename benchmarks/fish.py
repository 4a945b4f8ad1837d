"""Steps a second of 64 `zebrafish/forage` worlds under a random policy: python benchmarks/fish.py [exact]

It times the collector that training uses, so resets and storing every observation are included.
"""

import json
import statistics
import sys
import timeit

import jax

import shoal
from shoal.training.playing.compiled_collector import CompiledCollector
from shoal.training.programs.compiling import Program, quick_to_run

ENVS, STEPS = 64, 250


class Random:
    def initial_carry(self):
        return {}

    def act(self, weights, carry, timestep, key, control):
        return carry, jax.random.randint(key, (1,), 0, 21), {}


collector = CompiledCollector(shoal.make_env("zebrafish/forage", exact="exact" in sys.argv), Random())
key = jax.random.PRNGKey(0)
collect = Program(lambda state: collector.steps(state, shoal.Behaviour({}), key, STEPS), quick_to_run(threads=False))
state, _ = collect(jax.tree.map(jax.numpy.copy, collector.init(key, ENVS)))  # It consumes each array.


def advance():
    global state
    state, _ = jax.block_until_ready(collect(state))


print(json.dumps({"speed": ENVS * STEPS / statistics.mean(timeit.repeat(advance, number=1, repeat=8))}))
