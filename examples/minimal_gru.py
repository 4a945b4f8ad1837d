"""A recurrent core of one's own: the minimal gated unit (Zhou et al. 2016), a GRU with a single gate.

shoal train rec_ippo examples/corridor.py:Corridor net.core=examples/minimal_gru.py:MinimalGRU steps=6e4
"""

import flax.linen as nn
import jax.numpy as jnp


class MinimalGRU(nn.RNNCellBase):
    features: int
    """shoal passes `net.core_size`."""

    @nn.compact
    def __call__(self, hidden, inputs):
        forget = nn.sigmoid(nn.Dense(self.features, name="forget")(jnp.concatenate([hidden, inputs], -1)))
        candidate = nn.Dense(self.features, name="candidate")(jnp.concatenate([forget * hidden, inputs], -1))
        hidden = (1 - forget) * hidden + forget * jnp.tanh(candidate)
        return hidden, hidden  # The next carry, and the output.

    @nn.nowrap
    def initialize_carry(self, rng, input_shape):
        return jnp.zeros((*input_shape[:-1], self.features))

    @property
    def num_feature_axes(self):
        return 1
