"""`record`: episodes with the network's activity, played in an environment or replayed open-loop."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.api import outputs
from shoal.api.policies.loading import LoadedPolicy, load
from shoal.api.policies.trial import Trial
from shoal.api.studies import stimuli
from shoal.api.studies.axis_names import AxisNames
from shoal.api.studies.intervening import During, Experiment, Levels, Numbers, Plan, Target
from shoal.api.studies.probing import Probe
from shoal.contracts import spaces
from shoal.contracts.info import FullInfo
from shoal.contracts.types import Transition
from shoal.envs.registry import Source
from shoal.networks.policies import CORE_NOISE
from shoal.ops import trees
from shoal.settings import schema, syntax
from shoal.storage import ragged
from shoal.storage.recording import Episode, Labels, RecordingWriter, Variable
from shoal.storage.run import RunFolder
from shoal.support.errors import TrainingError, UsageError, describe
from shoal.teams.lineup import SEATING
from shoal.training import keys
from shoal.training.machine.signals import StopRequest
from shoal.training.playing.collector import ILLEGAL
from shoal.training.playing.evaluation import Played
from shoal.training.playing.interventions import NON_FINITE, Intervene
from shoal.training.programs import cache

_EACH_AGENT = ("time", "agent")
_ACTIVITY = (
    "hidden",
    "cell",
    "core",
    "logits",
    "q_values",
    "action_mean",
    "action_std",
    "value",
    "layer",
    "chosen_action",
)
_INTERNAL = ("sample", "log_prob", "seconds", ILLEGAL, SEATING, NON_FINITE, CORE_NOISE)


def record(
    run: str | Path,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | int = "last",
    policy: str | None = None,
    env: Source | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    silence: Target = None,
    clamp: Levels = None,
    stimulate: Levels = None,
    during: During = None,
    agents: Numbers = None,
    intervene: Intervene | str | None = None,
    layers: str | Sequence[str] = (),
    replay: Any = None,
    observer: Any = None,
    trust: bool = False,
) -> Path:
    """Records the episodes that `evaluate` would play, with the network's activity. Each is saved as it finishes.

    Args:
        run: Its folder.
        out: A new HDF5 file, which xarray opens.
        settings: As for `evaluate`.
        checkpoint: `last`, `best` or a step.
        policy: Which of the run's policies, if it has several. By default, the one that earned the logged score.
        env: Another environment with the same spaces, as an id or a factory.
        episodes: How many. By default, `eval.episodes`.
        seed: Picks other episodes, or in a replay other noise for a noisy core.
        silence: As for `evaluate`, and so are the next five. The recording's `intervention` says what was done.
        clamp: The level at which to hold each group of units.
        stimulate: What to add to each group of units.
        during: The steps at which those three apply.
        agents: The agents to which they apply.
        intervene: A JAX function `(carry, time, info) -> carry`. In a replay, `info` is the recorded one.
        layers: Names of further layers to record.
        replay: In place of an environment: a recording whose observations the policy is fed, or an array of stimuli
            with axes `episode time agent`.
        observer: An object with a method `step`, `episode` or both, which return dictionaries of per-step values and
            per-episode constants. They are given the Python environment, or a JAX environment's info.
        trust: Import the code that the run folder names.

    Returns:
        The file's path.

    Example:
        >>> import xarray
        >>> xarray.open_dataset(shoal.record(run, "pole.h5")).hidden.dims
        ('episode', 'time', 'agent', 'unit')
    """
    target, given = outputs.check_new(out), Path(out).absolute()
    layers = layers.split(",") if isinstance(layers, str) else list(layers)
    if observer is not None and not (hasattr(observer, "step") or hasattr(observer, "episode")):
        raise UsageError("An observer needs a method `step`, a method `episode`, or both.")
    experiment = Experiment(silence, clamp, stimulate, during, agents, intervene)
    with contextlib.ExitStack() as stack:
        if replay is None:
            trial = Trial(
                run, settings, checkpoint=checkpoint, policy=policy, env=env, episodes=episodes, seed=seed, trust=trust
            )
            stack.callback(trial.close)
            loaded, plan = trial.loaded, trial.plan(experiment)
            in_force = {key: value for key, value in schema.flat(trial.config).items() if key in trial.request.given}
        elif settings or env or observer or (seed or 0) < 0 or (episodes is not None and episodes < 1):
            raise UsageError(
                "A replay uses no environment, so it takes no --env, settings or observer. "
                "It needs at least one episode, and a seed of 0 or more."
            )
        else:
            cache.enable_cache()
            loaded, in_force = load(run, checkpoint, policy, trust=trust), RunFolder(run).settings()
            in_force["seed"] = loaded._algorithm.config.seed if seed is None else int(seed)
            shown = stack.enter_context(stimuli.opened(replay, loaded.spec))
            plan = experiment.planned(loaded, shown.longest, lambda: shown.info)
        probe, stop = Probe(loaded, plan.control, layers), stack.enter_context(StopRequest())
        if replay is None:
            names = AxisNames(trial.env)
            source, labels = map(names.applied, _played(trial, probe, plan, observer, stop)), names.labels
        else:
            respond = functools.partial(_replayed, loaded, probe, plan, in_force["seed"])
            source, labels = map(respond, itertools.count(), itertools.islice(shown.episodes, episodes)), shown.labels
        attributes = {
            "run": str(run),
            "settings": json.dumps(syntax.plain(in_force)),
            "checkpoint_step": loaded.step,
            "policy": loaded.name,
            "weights": trees.fingerprint(loaded.params),
            "silenced": "" if plan.silenced is None else ",".join(map(str, np.flatnonzero(plan.silenced))),
            "intervention": json.dumps(plan.description()),
            "open_loop": int(replay is not None),
            **({"teams": json.dumps(loaded.spec.teams)} if loaded.spec.teams else {}),
        }
        plan.warn_if_never_reached(longest=_write(target, attributes, labels, source, stop))
    return Path(out) if Path(out).absolute() == given else target


def _write(
    path: Path, attributes: dict[str, Any], labels: Labels, episodes: Iterator[Episode], stop: StopRequest
) -> int:
    """Nothing is created until the first episode is ready. Returns the length of the longest."""
    with contextlib.ExitStack() as stack:
        writer, longest = None, 0
        for episode in episodes:
            try:
                if writer is None:
                    stack.enter_context(outputs.folders_for(path))
                    writer = stack.enter_context(contextlib.closing(RecordingWriter(path, attributes, labels)))
                writer.append(episode)
            except OSError as error:
                count = writer.episodes if writer else 0
                outcome = f"It holds the first {count:,} episode(s)." if count else "Nothing was written."
                raise outputs.write_failure(path, error, outcome) from error
            longest = max(longest, int(episode["length"].values))
            del episode  # Or it would stay in memory beside the next.
            stop.check()
    return longest


def _named(tree: Any, name: str, axes: tuple[str, ...]) -> Episode:
    return {path: Variable(np.asarray(leaf), axes) for path, leaf in spaces.leaves(tree, name) if leaf is not None}


def _activity(extras: dict[str, Any]) -> Episode:
    def axes(name: str) -> tuple[str, ...]:
        of_a_core = name.partition(".")[0] == "core" and np.shape(extras[name]) == np.shape(extras.get("hidden", 0))
        return (*_EACH_AGENT, "unit") if of_a_core or name in ("hidden", "cell") else _EACH_AGENT

    return {name: Variable(values, axes(name)) for name, values in extras.items() if name not in _INTERNAL}


def _totals(**values: Any) -> Episode:
    return {name: Variable(np.asarray(value), complete=True) for name, value in values.items()}


def _played(trial: Trial, probe: Probe, plan: Plan, observer: Any, stop: StopRequest) -> Iterator[Episode]:
    on_host = not trial.collector.compiled
    # A Python environment can be slow, so no more episodes are under way than there are processes to step them.
    together = max(1, trial.config.workers) if on_host else None
    state_fits = trial.env.spec.global_state == trial.loaded.spec.global_state
    evaluator = trial.evaluator(control=plan.control, poll=stop.check)

    def episode(played: Played) -> Episode:
        steps = played.steps
        assert steps is not None
        before, last = steps.before, trees.take(steps.after._replace(info=None), -1)
        return {
            **_named(before.observation, "observation", _EACH_AGENT),
            **_named(
                {
                    "action": steps.action,
                    "reward": steps.after.reward,
                    "alive": before.alive,
                    "action_mask": before.action_mask,
                    "acting": before.acting,
                },
                "",
                _EACH_AGENT,
            ),
            **_named(before.global_state, "global_state", ("time",)),
            **_activity(steps.extras | probe.read_out(steps, state_fits)),
            **_named(last.observation, "final_observation", ("agent",)),
            **(_python_details(steps) if on_host else _jax_details(steps, observer)),
            **_outcome(played, bool(last.terminated)),
        }

    return map(episode, evaluator.play(trial.loaded.params, trial.seeds, FullInfo(observer), together))


def _outcome(played: Played, terminated: bool) -> Episode:
    length = int(played.scores["length"])
    return _totals(
        length=length,
        episode_return=played.scores["return"],
        terminated=terminated,
        episode_seed=played.seed,
        steps_per_second=length / played.seconds,
    )


def _loose(rows: list[Any], constants: Any) -> Episode:
    """Values of no fixed form: a row for each observation, the final one included, and the episode's constants."""
    each_step = {name: Variable(values, ("time",)) for name, values in ragged.stack(rows[:-1], "info").items()}
    once = ragged.single(rows[-1], "final_info") | ragged.single(constants, "episode")
    return each_step | {name: Variable(values) for name, values in once.items()}


def _python_details(steps: Transition) -> Episode:
    details = [*steps.before.info, steps.after.info[-1]]
    timings = _totals(
        seconds_reset=details[0].seconds,
        seconds_acting=steps.extras["seconds"].sum(),
        seconds_stepping=sum(detail.seconds for detail in details[1:]),
    )
    return _loose([detail.info for detail in details], details[0].constants) | timings


def _jax_details(steps: Transition, observer: Any) -> Episode:
    final = trees.take(steps.after.info, -1)
    own = _named(steps.before.info, "info", ("time",)) | _named(final, "final_info", ())
    if observer is None:
        return own
    infos = [*(trees.take(steps.before.info, time) for time in range(len(steps.first))), final]
    try:
        rows: list[Any] = [observer.step(info) if hasattr(observer, "step") else {} for info in infos]
        added = _loose(rows, observer.episode(infos[0]) if hasattr(observer, "episode") else {})
    except Exception as error:
        raise TrainingError(f"The observer failed with {describe(error)}") from error
    return own | added


def _replayed(loaded: LoadedPolicy, probe: Probe, plan: Plan, seed: int, index: int, episode: Episode) -> Episode:
    """The source's variables stay, apart from its activity. `chosen_action` is what the policy would now have done."""
    given = stimuli.as_steps(episode, loaded.spec)
    info = {key: given.before.info[key] for key, _ in plan.intervention.reads} if plan.intervention else None
    seed = keys.episode_seeds(seed, index + 1)[index]
    response = probe.open_loop(given._replace(before=given.before._replace(info=info)), seed, "action" in episode)
    judged = response._replace(action=given.action) if "action" in episode else response
    state_fits = given.before.global_state is not None or loaded.spec.global_state is None
    activity = _activity(response.extras | probe.read_out(judged, state_fits) | {"chosen_action": response.action})
    kept = {name: variable for name, variable in episode.items() if name.partition(".")[0] not in _ACTIVITY}
    return {"action": activity["chosen_action"]} | kept | activity
