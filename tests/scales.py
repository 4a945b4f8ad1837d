"""Tasks whose rewards, actions or values have awkward sizes."""

import jax
import jax.numpy as jnp

import shoal


class _Signals:
    """Eight rounds, each of which shows a fresh sign. The best return is 8."""

    def _shown(self, key, time, *rest):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (time, sign), shoal.TimeStep(sign.reshape(1, 1), *rest)

    def reset(self, key):
        return self._shown(key, jnp.int32(0))

    def step(self, state, action, key):
        time, sign = state
        return self._shown(key, time + 1, self.pay(sign, action), time == 7)


class Minefield(_Signals):
    """Naming the sign pays 1, and either of two other actions costs 5,000."""

    spec = shoal.EnvSpec(1, shoal.Discrete(4))

    def pay(self, sign, action):
        return jnp.where(action[0] > 1, -5000.0, action[0] == (sign > 0))


class Dial(_Signals):
    """The dial runs from -150 to 250, and the best settings are 19 and 21."""

    spec = shoal.EnvSpec(1, shoal.Box([-150.0], [250.0]))

    def pay(self, sign, action):
        return 1 - (action[0, 0] - 20 - sign) ** 2


class Drift:
    """Pays 1 at every step, so every value is 1 / (1 - gamma). The state flies outward until it times out."""

    spec = shoal.EnvSpec(1, shoal.Discrete(2), 20)

    def reset(self, key):
        place = jax.random.normal(key, (1, 2))
        return place, shoal.TimeStep(place)

    def step(self, place, action, key):
        return 1.1 * place, shoal.TimeStep(1.1 * place, 1.0)


class Wages:
    """Pays 300 on each of four steps, and shows which step it is."""

    spec = shoal.EnvSpec(1, shoal.Discrete(2))

    def reset(self, key):
        return jnp.int32(0), shoal.TimeStep(jax.nn.one_hot(0, 5)[None])

    def step(self, time, action, key):
        return time + 1, shoal.TimeStep(jax.nn.one_hot(time + 1, 5)[None], 300.0, time == 3)
