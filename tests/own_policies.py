"""Algorithms whose policies are no `NetworkPolicy`, and heed more or less of a `Control`."""

from trivial import Trivial

import shoal


class Partial:
    """Passes on to a network only what `heed` makes of the control."""

    def __init__(self, inner, heed):
        self.init, self.initial_carry, self._inner, self._heed = inner.init, inner.initial_carry, inner, heed

    def act(self, weights, carry, timestep, key, control):
        return self._inner.act(weights, carry, timestep, key, self._heed(control)._replace(noise=control.noise))


def _drops_the_result(control):
    if control.intervene is not None:
        return shoal.Control(intervene=lambda carry: (control.intervene(carry), carry)[1])
    return shoal.Control()


HEEDS = {
    "nothing": lambda control: shoal.Control(),
    "intervene": lambda control: shoal.Control(intervene=control.intervene),
    "in_vain": _drops_the_result,
}


class Heeding(Trivial):
    """The run's `label` says what its policy heeds."""

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.policy = Partial(self.policy, HEEDS[config.label])
