"""What a release offers, every later one must. `fixtures/public.txt` lists it: add lines, and change none."""

import inspect

from support import TESTS

import shoal
from shoal import cli
from shoal.api import resolve
from shoal.api.loading import LoadedPolicy
from shoal.api.training import Result
from shoal.settings import catalogue, schema

METHODS = {
    shoal.Algorithm: "init_weights init ask tell policies check unused derived useful_devices value",
    shoal.PPO: "policy_loss",
    shoal.StochasticPolicy: "init initial_carry act forward distribution",
    shoal.DeterministicPolicy: "init initial_carry act forward",
    LoadedPolicy: "initial_carry act apply",
}


def parameters(name, function):
    yield name
    if isinstance(function, type) and issubclass(function, Exception):
        return
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else place
        yield f"{name} {where} {parameter.name}"


def offered():
    for name in shoal.__all__:
        yield from parameters(f"shoal.{name}", getattr(shoal, name))
    yield from parameters("Result", Result)
    for owner, names in METHODS.items():
        for name in names.split():
            yield from parameters(f"{owner.__name__}.{name}", getattr(owner, name))
    for command, parser in cli._parsers()[1].items():
        yield from (f"shoal {command} {flag}" for action in parser._actions for flag in action.option_strings)
    for name in catalogue.presets():
        kind = resolve.algorithm_class(name)
        yield f"algorithm {name}"
        for key, _ in schema.fields(kind.Settings):
            yield f"setting {key} of {kind.__name__}" if key.startswith("algo.") else f"setting {key}"


def test_the_public_names_arguments_flags_and_settings_are_those_listed():
    assert set(offered()) == set((TESTS / "fixtures/public.txt").read_text().splitlines())
