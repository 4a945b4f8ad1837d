"""The public names, which `fixtures/public.txt` lists. A line that is lost needs its upgrade step in the changelog."""

import ast
import dataclasses
import doctest
import inspect
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
import pytest
from support import TESTS, slow

import shoal
from shoal import cli, networks, ops
from shoal.contracts.spaces import ArraySpec
from shoal.settings import catalogue, schema
from shoal.setup import requests

PACKAGES = [shoal, shoal.algorithms, shoal.networks, shoal.ops, shoal.ops.trees, shoal.settings, shoal.zebrafish]
PUBLIC = {f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__}
CALLABLES = {
    name: value
    for name, value in PUBLIC.items()
    if (inspect.isfunction(value) or inspect.isclass(value))
    and value.__module__.startswith("shoal.")
    and not typing.get_origin(value)
}
INHERITED = {
    shoal.StochasticPolicy: "init initial_carry act forward",
    shoal.DeterministicPolicy: "init initial_carry act forward",
}


def arguments(function):
    """Settings are listed apart, and these other classes are not built by users."""
    kinds = Exception | pydantic.BaseModel | shoal.LoadedPolicy
    if inspect.isclass(function) and (issubclass(function, kinds) or typing.Protocol in function.__bases__):
        return []
    return list(inspect.signature(function).parameters.values())


def methods(kind):
    own = [name for name, value in vars(kind).items() if inspect.isfunction(value) or isinstance(value, classmethod)]
    return [name for name in [*own, *INHERITED.get(kind, "").split()] if not name.startswith(("_", "model_"))]


def signature(name, function):
    yield name
    for place, parameter in enumerate(arguments(function)):
        where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else place
        yield f"{name} {where} {parameter.name}"


def offered():
    yield from PUBLIC
    yield from signature("Result", shoal.Result)
    for name, value in CALLABLES.items():
        yield from signature(name, value)
        for method in methods(value) if inspect.isclass(value) else ():
            yield from signature(f"{value.__name__}.{method}", getattr(value, method))
    for command, parser in cli.parsers()[1].items():
        yield from (f"shoal {command} {flag}" for action in parser._actions for flag in action.option_strings)
    for name in catalogue.presets():
        kind = requests.algorithm_class(name)
        yield f"algorithm {name}"
        for key, _ in schema.fields(kind.Settings):
            yield f"setting {key} of {kind.__name__}" if key.startswith("algo.") else f"setting {key}"


def test_the_public_names_arguments_flags_and_settings_are_those_listed():
    assert set(offered()) == set((TESTS / "fixtures/public.txt").read_text().splitlines())


def private_names(source):
    """What the source imports from shoal, or reads from it or from any object but `self`, that is not public."""
    tree, modules = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            modules |= {
                alias.asname or alias.name: f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names
            }
        elif isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
    names = list(modules.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            head, dot, rest = owner.partition(".")
            if (full := f"{modules.get(head)}{dot}{rest}") in [package.__name__ for package in PACKAGES]:
                names.append(f"{full}.{node.attr}")
            elif re.match("_[^_]", node.attr) and node.attr != "_replace" and owner != "self":
                names.append(f"shoal: {owner}.{node.attr}")
    return {name for name in names if name.startswith(("shoal.", "shoal:", ".")) and name not in PUBLIC}


@pytest.mark.parametrize(
    "path",
    [*sorted(Path(shoal.algorithms.__file__).parent.glob("[a-z]*.py")), *sorted(TESTS.parent.glob("examples/*.py"))],
    ids=lambda path: path.name,
)
def test_algorithms_and_examples_use_only_public_names(path):
    assert not private_names(path.read_text())


@pytest.mark.parametrize(
    "path", sorted(Path(shoal.zebrafish.__file__).parent.glob("[a-z]*.py")), ids=lambda path: path.name
)
def test_the_zebrafish_uses_only_public_names_and_its_own_files(path):
    assert not [name for name in private_names(path.read_text()) if not re.match(r"\.\w", name)]


def test_a_private_name_would_be_noticed():
    source = "import shoal.ops.replay\nfrom shoal import ops\nfrom .ppo import PPO\nops.kernels, ops.gae, policy._input"
    assert private_names(source) == {"shoal.ops.replay", ".ppo.PPO", "shoal.ops.kernels", "shoal: policy._input"}


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """What the examples in docstrings take as given."""
    monkeypatch.chdir(tmp_path)
    spec = shoal.EnvSpec(1, shoal.Box([-1.0], [1.0]), observation=ArraySpec((3,)))
    no, yes = np.zeros((), bool), np.ones(1, bool)
    timestep = shoal.TimeStep(np.ones((1, 3), "f"), np.ones(1, "f"), no, no, yes, yes[None])
    step = shoal.Transition(timestep, no, {}, np.zeros((1, 1), "f"), {}, timestep)
    return {
        **{
            "jax": jax,
            "jnp": jnp,
            "np": np,
            "optax": optax,
            "dataclasses": dataclasses,
            "NamedTuple": typing.NamedTuple,
        },
        **{"shoal": shoal, "ops": ops, "networks": networks, "key": jax.random.PRNGKey(0), "spec": spec},
        "timestep": timestep,
        "steps": jax.tree.map(lambda leaf: jnp.asarray(np.broadcast_to(leaf, (4, 2, *leaf.shape))), step),
        "run": shutil.copytree(TESTS / "fixtures/v1/rec_ppo", tmp_path / "run"),
        "recording": TESTS / "fixtures/v1/rec_ppo.h5",
    }


DOCUMENTED = dict({id(value): (name, value) for name, value in CALLABLES.items()}.values())
"""Each under one of its names."""


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_explains_the_arguments_and_the_result(name):
    value = DOCUMENTED[name]
    text = inspect.cleandoc(value.__doc__)
    assert re.findall(r"^    \**(\w+):", text.partition("Args:")[2].partition("\n\n")[0], re.M) == [
        each.name for each in arguments(value)
    ]
    assert inspect.isclass(value) or "Returns:" in text
    for method in methods(value) if inspect.isclass(value) else ():
        assert inspect.getdoc(getattr(value, method)), method


def plays_episodes(name):
    return re.search(r"(>>>|\.\.\.) .*(shoal\.(train|sweep)\(|\brun\b)", DOCUMENTED[name].__doc__ or "")


@pytest.mark.parametrize("name", [slow(name) if plays_episodes(name) else name for name in DOCUMENTED])
def test_a_docstrings_example_runs(name, namespace):
    text = inspect.cleandoc(DOCUMENTED[name].__doc__)
    example = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


SCRIPT = """
import shoal
from shoal import ops
from shoal.algorithms import PPOSettings

class Mine(shoal.PPO):
    class Settings(PPOSettings):
        penalty: shoal.settings.Positive = 1.0

result = shoal.train(Mine, "gymnax/CartPole-v1", {"steps": 1})
reveal_type(shoal.load(result.path).step)
shoal.evaluate(result.path, episodes="many")
ops.Optimiser(0.1).stepp
shoal.networks.Architecture(hidden=3)
shoal.trian
"""


@pytest.mark.slow
def test_mypy_checks_a_users_script_and_passes_the_examples_that_extend_shoal(tmp_path):
    """With the options of `make lint`, whose cache then serves: any other would have every library checked again."""
    (tmp_path / "script.py").write_text(SCRIPT)
    for name in ("distillation.py", "penalty_ppo.py", "reinforce.py"):
        source = (TESTS.parent / "examples" / name).read_text()
        (tmp_path / name).write_text(f"# mypy: allow-untyped-defs, check-untyped-defs\n{source}")
    command = [sys.executable, "-m", "mypy", *tmp_path.glob("*.py")]
    report = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True).stdout
    assert re.findall(r"(\w+\.py:\d+): error", report) == [f"script.py:{line}" for line in (12, 13, 14, 15)], report
    assert re.search('Revealed type is "(builtins.)?int"', report)


def test_importing_shoal_imports_neither_jax_nor_pydantic():
    script = "import sys, shoal.ops, shoal.cli; sys.exit(bool({'jax', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
