"""Prints rejax's training steps per second at its defaults, without compiling, warm-up or evaluation."""

import json
import sys
import time

import jax
import rejax

name, env, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
algorithm = rejax.get_algo(name).create(env=env, total_timesteps=steps, eval_freq=steps)
algorithm = algorithm.replace(eval_callback=lambda *_: ())
train = jax.jit(lambda state: algorithm.train(train_state=state)[0])
state = jax.block_until_ready(train(train(algorithm.init_state(jax.random.PRNGKey(0)))))
rates = []
for _ in range(3):
    started, before = time.perf_counter(), int(state.global_step)
    state = jax.block_until_ready(train(state))
    rates.append((int(state.global_step) - before) / (time.perf_counter() - started))
print(json.dumps({"speed": sorted(rates)[1]}))
