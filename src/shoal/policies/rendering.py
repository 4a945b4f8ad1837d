"""`shoal render`: an evaluation episode, drawn by the suite's own renderer."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import matplotlib
import numpy as np

from shoal.contracts.info import FullInfo
from shoal.envs import registry
from shoal.envs.animation import save_gif
from shoal.envs.in_jax.jax_env import JaxEnv
from shoal.envs.in_python.python_env import PythonEnv
from shoal.policies.evaluation import PolicyEvaluation
from shoal.policies.intervening import Experiment
from shoal.storage import outputs
from shoal.support.errors import UsageError, describe
from shoal.training import keys


def render(run: str, out: Path, experiment: Experiment, **options: Any) -> float:
    """Draws the first episode that `eval` would play, and returns its return."""
    outputs.check_new(out)
    out = out.absolute()
    with contextlib.closing(PolicyEvaluation(run, **options)) as evaluation, contextlib.redirect_stdout(sys.stderr):
        out = outputs.check_new(out, evaluation.env.drawn_as)
        if options.get("episodes") not in (None, 1):
            raise UsageError("render draws one episode. Choose which with --seed, and leave out --episodes.")
        treatment = evaluation.treatment(experiment)
        episode = next(
            evaluation.evaluator(control=treatment.control).play(
                evaluation.loaded.params, evaluation.seeds[:1], FullInfo()
            )
        )
        treatment.warn_if_never_reached(int(episode.scores["length"]))
        assert episode.steps is not None
        draw = _draw_jax if isinstance(evaluation.env, JaxEnv) else _draw_python
        with tempfile.TemporaryDirectory() as scratch:
            drawn = Path(scratch) / out.name
            try:
                draw(evaluation, episode.seed, episode.steps.action, drawn)
            except Exception as error:
                if isinstance(error, OSError) and error.errno in outputs.NO_SPACE:
                    raise outputs.write_failure(drawn, error, "Nothing was written.") from error
                raise _no_renderer(evaluation.config.environment, error) from error
            outputs.write_all([(out, drawn.read_bytes())])
    return episode.scores["return"]


def _no_renderer(environment: str, error: Exception) -> UsageError:
    cause = str(error) if isinstance(error, UsageError) else describe(error)
    needs_opengl = "mujoco" in sys.modules and not isinstance(error, NotImplementedError | UsageError)
    remedy = " MuJoCo needs OpenGL: set MUJOCO_GL=egl or osmesa." if needs_opengl else ""
    return UsageError(f"{environment} has no renderer that works here ({cause}).{remedy}")


def _draw_jax(evaluation: PolicyEvaluation, seed: int, actions: np.ndarray, path: Path) -> None:
    env = evaluation.env
    assert isinstance(env, JaxEnv)
    if not hasattr(env.inner, "animate"):
        raise NotImplementedError("it has no method animate(states, path)")
    key, step = jax.random.PRNGKey(seed), jax.jit(env.step)
    states = [jax.jit(env.reset)(keys.for_reset(key))[0]]
    for time, action in enumerate(actions):
        states.append(step(states[-1], action, keys.for_step(key, time))[0])
    matplotlib.use("agg")
    with matplotlib.rc_context({"animation.writer": "pillow"}):  # The default, ffmpeg, warns where it is missing.
        env.inner.animate([inner for inner, _ in states], path)


def _draw_python(evaluation: PolicyEvaluation, seed: int, actions: np.ndarray, path: Path) -> None:
    drawn = {"render_mode": "rgb_array"} if registry.accepts(evaluation.source, "render_mode") else {}
    settings = evaluation.request.env_settings | drawn
    with contextlib.closing(registry.make(evaluation.source, settings, evaluation.config.format_1_adapters)) as env:
        assert isinstance(env, PythonEnv)
        env.reset(seed)
        frames = [np.array(env.inner.env.render())]
        if frames[0].ndim < 2:
            raise NotImplementedError("its render() gives no image")
        for action in actions:
            done = env.step(action).done
            frames.append(np.array(env.inner.env.render()))
            if done:
                break
    save_gif(frames, path)
