"""The training state's stored form does not depend on what the code calls things."""

import json
import shutil
from typing import NamedTuple

import jax
import numpy as np
import pytest
from support import TESTS, Rig, lines, stored, toy, train
from toys import Counter

import shoal
from shoal import ops
from shoal.algorithms import td3
from shoal.contracts.spaces import ArraySpec
from shoal.storage import checkpoints, migrations
from shoal.training.machine.placement import Placement


@pytest.mark.slow
def test_a_field_is_renamed_and_the_first_releases_checkpoint_still_resumes(tmp_path):
    source = (TESTS.parent / "src/shoal/algorithms/td3.py").read_text()
    renamed = (
        source.replace("agent.targets", "agent.slow").replace("targets=", "slow=").replace("targets: W", "slow: W")
    )
    run = shutil.copytree(TESTS / "fixtures/v1/td3", tmp_path / "run")
    settings, budget = (run / "config.yaml").read_text(), {"steps": lines(run)[-1]["step"] + 1}

    def resume_with(name, code):
        (tmp_path / name).write_text(code)
        (run / "config.yaml").write_text(settings.replace("algorithm: td3", f"algorithm: {tmp_path / name}:TD3"))
        shoal.resume(run, budget)

    with pytest.raises(shoal.UsageError, match="If you renamed it, write new_name='targets'"):
        resume_with("undeclared.py", renamed)
    resume_with("declared.py", renamed.replace('"critics", "targets")', '"critics", slow="targets")'))
    pinned = np.load(TESTS / "fixtures/v1/td3.resumed.npz")
    assert lines(run)[-1]["train/critic_1_loss"] == pytest.approx(pinned["0 train/critic_1_loss"], rel=1e-4)
    assert "algorithm.agent.targets.actor.head.bias" in stored(run, "state") and "targets" in td3.Agent._fields


def test_two_fields_cannot_share_a_stored_name():
    with pytest.raises(TypeError, match="under one name"):
        shoal.stored_as(second="first")(NamedTuple("Pair", [("first", int), ("second", int)]))


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("images", [False, True])
def test_a_released_replay_buffer_opens_under_any_name_in_a_users_state(images, n_step):
    spec = shoal.EnvSpec(1, shoal.Box([-1.0], [1.0]), observation=ArraySpec((8, 8) if images else (3,)))
    shapes = jax.eval_shape(ops.ReplayBuffer(spec, 10, num_envs=2, length=1, n_step=n_step).init)
    # The first four are also names within a buffer.
    shapes = {"algorithm": dict.fromkeys(["rows", "steps", "frames", "ring"], shapes) | {"own": [shapes]}}
    leaves, structure = jax.tree.flatten(shapes)
    state = structure.unflatten([np.full(leaf.shape, number, leaf.dtype) for number, leaf in enumerate(leaves)])

    def as_released(replay):
        ring = replay.ring._replace(rows=replay.rows)
        rows = {"steps": ring, "frames": replay.frames} if images else ring
        return {"rows": rows, "recent": replay.pending} if n_step > 1 else rows

    released = checkpoints.named(jax.tree.map(as_released, state, is_leaf=lambda node: hasattr(node, "pending")))
    opened = checkpoints.fill(shapes, migrations.state(2, released), "the test")
    jax.tree.map(np.testing.assert_array_equal, opened, state)


def test_a_checkpoint_of_a_newer_format_says_so_and_is_not_set_aside(tmp_path):
    run = shutil.copytree(TESTS / "fixtures/v1/sac", tmp_path / "run")
    (run / "checkpoints/40/index/metadata").write_text(json.dumps({"format_version": checkpoints.FORMAT + 1}))
    for command in (shoal.load, lambda run: shoal.resume(run, {"steps": 100})):
        with pytest.raises(shoal.UsageError, match=f"format version {checkpoints.FORMAT + 1}, .* Upgrade shoal"):
            command(run)
    assert checkpoints.checkpoint_steps(run)[-1] == 40


@pytest.mark.slow
def test_when_an_environments_state_changes_its_form_episodes_restart_and_learning_goes_on(tmp_path, capsys):
    class Nested(Counter):
        def reset(self, key):
            state, timestep = super().reset(key)
            return {"inner": state}, timestep

        def step(self, state, action, key):
            state, timestep = super().step(state["inner"], action, key)
            return {"inner": state}, timestep

    settings = "net.hidden=[3] num_envs=4 algo.rollout_length=8 env.length=50 steps=32 eval.episodes=1"
    before = stored(train("ppo", toy("Counter"), settings, tmp_path).path, "state")
    shoal.resume(tmp_path, {"steps": 64}, env=Nested)
    after = stored(tmp_path, "state")
    assert "its episodes start again" in capsys.readouterr().err
    assert after["environments.value.episode.time"].tolist() == [8] * 4
    assert after["environments.value.started"].tolist() == [2] * 4, "with new starts"
    assert after["algorithm.actor.steps"] == 2 * before["algorithm.actor.steps"]


@pytest.mark.slow
def test_members_that_differ_only_in_their_coefficients_train_together_as_they_would_alone():
    rig = Rig(
        "td3",
        toy("Counter"),
        "env.continuous=true net.hidden=[3] algo.batch_size=4 algo.buffer_size=2000 algo.updates=2",
    )
    changes = [{"warmup_steps": 0, "lr": 0.1}, {"warmup_steps": 24, "lr": 0.01}, {"warmup_steps": 99}]
    states = [
        rig.state._replace(coefficients=rig.state.coefficients | jax.tree.map(np.float32, each)) for each in changes
    ]
    placement = Placement(devices=1, seeds=3)
    together, iterate = placement.put(states), jax.jit(placement.each_seed(rig.cycle.__call__))
    for _ in range(4):
        together, _ = iterate(together)
    assert together.algorithm.agent.critics.steps.tolist() == [8, 4, 0]
    for state, member in zip(states, placement.fetch(together), strict=True):
        rig.state = state
        rig.iterate(4)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), rig.learner, member.algorithm)
