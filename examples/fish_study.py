"""Raises a zebrafish and studies its brain: python examples/fish_study.py FOLDER [key=value ...]

It writes study.html, its figures and hunt.gif. What the folder already holds of the run and the recordings is kept.
"""

import base64
import html
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import xarray
from matplotlib import rcParams
from matplotlib.figure import Figure

import shoal

NEAR, FOLLOWED = 5.0, 8
"""An encounter begins when a lit prey in front of the fish comes within this many mm, and lasts this many bouts."""
EPISODES, LESIONED, CONTROLS = 32, 8, 39
rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})


def panels(count, width=10.0, height=2.9, **options):
    figure = Figure((width, height), layout="constrained")
    return figure, np.atleast_1d(figure.subplots(1, count, **options))


def learning(run):
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    figure, (axes,) = panels(1, 5, 2.4)
    axes.plot([line["step"] / 1e6 for line in log], [line["eval/captures"] for line in log], marker=".")
    axes.set(xlabel="million steps", ylabel="captures in an episode", xlim=0, ylim=0)
    return figure, f"It ends at {log[-1]['eval/captures']:.1f} captures an episode, after {log[-1]['seconds']:.0f} s."


def encounters(path):
    """For each, bout by bout: the angle to that one prey, which is NaN once it is eaten, and the fish's next turn."""
    data = xarray.open_dataset(path).isel(agent=0)
    fish, prey = (data[f"info.{name}"].values @ np.complex64([1, 1j]) for name in ("position", "prey_position"))
    offset = (prey - fish[..., None]) * np.exp(-1j * data["info.heading"].values)[..., None]
    near = (abs(offset) < NEAR) & (offset.real > 0) & (data["info.light"].values == 1)[..., None]
    recently = sum(np.roll(near, lag, 1) for lag in range(1, FOLLOWED + 1))
    episode, time, which = np.nonzero(near & (recently == 0))
    whole = time + FOLLOWED < data["length"].values[episode]
    episode, which, time = episode[whole, None], which[whole, None], time[whole, None] + np.arange(FOLLOWED + 1)
    return np.angle(offset[episode, time, which], deg=True), data["info.bout_turn"].values[episode, time[:, 1:]]


def hunts(trained, untrained):
    figure, (bouts, angles, turns) = panels(3, height=3.3, width_ratios=[1.5, 1, 1])
    data = xarray.open_dataset(trained).isel(agent=0)
    kinds = np.array([name.removesuffix("_left").removesuffix("_right") for name in data["bout"].values])
    chosen, (episode, time) = data["action"].values, np.nonzero(data["info.captured"].values[:, 4:] > 0)
    columns = [chosen[episode, time + lag] for lag in range(4)] + [chosen[np.isfinite(chosen)]]
    names = list(dict.fromkeys(kinds))
    shares = np.array([[np.mean(kinds[column.astype(int)] == name) for column in columns] for name in names])
    figure.colorbar(bouts.imshow(shares, cmap="Blues", aspect="auto", vmin=0, vmax=1), label="share of bouts")
    bouts.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    bouts.set_xticks(range(5), ["-3", "-2", "-1", "capture", "all"])
    bouts.set_xlabel("bouts before a capture")

    (angle, turn), naive = encounters(trained), encounters(untrained)
    won = np.isnan(angle[:, -1])
    groups = {"hunts that succeed": (angle[won], turn[won]), "all encounters": (angle, turn), "untrained": naive}
    first_turns = {}
    for label, (seen, made) in groups.items():
        seen, made = seen[:, :5], made[:, :5]
        angles.plot(np.nanmedian(abs(seen), 0), marker=".", label=f"{label} ({len(seen):,})")
        turning = (abs(made) > np.radians(10)) & np.isfinite(seen)
        toward = (turning & (made * seen > 0)).sum(0) / np.maximum(turning.sum(0), 1)
        turns.plot(toward, marker=".")
        first_turns[label] = toward[0]
    angles.set(xlabel="bouts into the encounter", ylabel="median angle to the prey (degrees)", ylim=(0, 215))
    angles.set_yticks(range(0, 181, 45))
    turns.set(xlabel="bouts into the encounter", ylabel="share of turns toward the prey", ylim=(0, 1.02))
    turns.axhline(0.5, color="grey", linewidth=0.8)
    angles.legend(loc="upper left", fontsize=8)
    change = {label: np.nanmedian(abs(seen[:, [0, 2]]), 0) for label, (seen, _) in groups.items()}
    return figure, (
        f"Of {len(angle):,} encounters, {won.mean():.0%} end in a capture; for the untrained fish, "
        f"{np.isnan(naive[0][:, -1]).mean():.1%}. Over two bouts the median angle goes from "
        + "; ".join(f"{first:.0f} to {last:.0f} degrees for {label}" for label, (first, last) in change.items())
        + f". In all encounters, {first_turns['all encounters']:.0%} of first turns are toward the prey, against "
        f"{first_turns['untrained']:.0%}. An eaten prey leaves the median, so later bouts hold more of the failures."
    )


def near_prey_angle(data):
    return data["info.prey_angle"].where((data["info.prey_distance"] < NEAR) & (data["info.light"] == 1))


def tuned_units(tuning, naive):
    figure, (curves, effects) = panels(2)
    passed = np.flatnonzero(tuning.p_value < 0.05)
    shown = tuning.mean[:, passed[np.argsort(tuning.mean[:, passed].argmax(0))]].T
    shown = (shown - shown.min(1, keepdims=True)) / np.ptp(shown, axis=1, keepdims=True)
    image = curves.imshow(shown, aspect="auto", extent=(-180, 180, max(len(shown), 1), 0), cmap="magma")
    figure.colorbar(image, label="activity, lowest to highest")
    curves.set(xlabel="angle to the nearest prey (degrees, left is positive)", ylabel="tuned units")
    effects.plot(np.sort(tuning.effect)[::-1], ".", label="trained")
    effects.plot(np.sort(naive.effect)[::-1], ".", label="untrained, shown the same episodes")
    effects.axhline(np.quantile(tuning.null.max(1), 0.95), color="grey", label="the null's best unit, 95th percentile")
    effects.set(xlabel="units, in order", ylabel="share of variance explained", ylim=0)
    effects.legend()
    return figure, (
        f"{len(passed)} of {len(tuning.p_value)} units are tuned to a near prey's angle, beyond a null that exchanges "
        f"whole episodes. So are {(naive.p_value < 0.05).sum()} of the untrained network's, so that count says little. "
        f"Training changes how strongly: the best unit explains {tuning.effect.max():.0%}, against "
        f"{naive.effect.max():.0%}."
    )


def receptive_fields(tethered, units):
    data = xarray.open_dataset(tethered).isel(agent=0)
    angle, distance, hidden = (data[name].values for name in ("info.prey_angle", "info.prey_distance", "hidden"))
    shown = np.isfinite(angle)
    rest = hidden[~shown & np.isnan(data["info.predator_angle"].values)].mean(0)
    edges = np.radians(np.linspace(-135, 135, 19)), np.linspace(1, 9, 5)

    def summed(weights=None):
        return np.histogram2d(angle[shown], distance[shown], edges, weights=weights)[0]

    figure = Figure((10, 4.2), layout="constrained")
    for place, unit in enumerate(units, 1):
        response = summed(hidden[shown][:, unit] - rest[unit]) / np.maximum(summed(), 1)
        axes = figure.add_subplot(2, len(units) // 2, place, projection="polar", theta_offset=np.pi / 2)
        mesh = axes.pcolormesh(*edges, response.T, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=f"unit {unit}", thetalim=edges[0][[0, -1]], rlim=(0, 9), yticks=[])
        axes.set_xticks([-np.pi / 2, np.pi / 2], ["R", "L"])
    figure.colorbar(mesh, ax=figure.axes, label="activity, less that without a dot", shrink=0.7)
    passed = shoal.tuning(tethered, "info.prey_angle:angle", bins=12).p_value[units] < 0.05
    return figure, (
        f"The {len(units)} best-tuned units, in a paralysed fish that faces up and is shown dots from 1 to 9 mm away. "
        f"Here the dot's place cannot depend on what the fish does, and {passed.sum()} of them are still tuned."
    )


def lesion(run, units):
    result = shoal.lesion(run, units, controls=CONTROLS, episodes=EPISODES, seed=2)
    figure, (axes,) = panels(1, 5, 2.4)
    axes.hist(result["controls"], 15, color="lightgrey", label=f"{CONTROLS} random sets")
    axes.axvline(result["lesioned"], color="tab:red", label="the best-tuned units")
    axes.axvline(result["intact"], color="black", label="intact")
    axes.set(xlabel=f"return with {len(units)} units silenced", ylabel="sets")
    axes.legend()
    return figure, (
        f"On other episodes than chose them, silencing those units takes the return from {result['intact']:.1f} to "
        f"{result['lesioned']:.1f}. Random sets leave {np.mean(result['controls']):.1f} (p = {result['p_value']:.3f})."
    )


def write_page(folder, sections):
    parts = ['<!doctype html><meta charset="utf-8"><title>A zebrafish</title>']
    parts += ['<body style="font: 16px/1.5 system-ui; max-width: 62rem; margin: 2rem auto"><h1>A zebrafish</h1>']
    parts += ['<img alt="A hunt" src="hunt.gif">']
    for (name, title), (figure, finding) in sections.items():
        print(f"{title}\n  {finding}")
        figure.savefig(folder / f"{name}.png", dpi=95)
        image = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
        parts += [f"<h2>{title}</h2><p>{html.escape(finding)}</p>"]
        parts += [f'<img alt="{title}" style="max-width: 100%" src="data:image/png;base64,{image}">']
    (folder / "study.html").write_text("\n".join(parts), "utf-8")


def main(folder, *settings):
    folder = Path(folder)
    run, gif = folder / "run", folder / "hunt.gif"

    def command(*words):
        if status := subprocess.call([sys.executable, "-m", "shoal", *map(str, words)]):
            sys.exit(status)

    def recorded(name, **options):
        path = folder / f"{name}.h5"
        return path if path.exists() else shoal.record(run, path, episodes=EPISODES, **options)

    if run.exists():
        command("resume", run, *settings)
    else:
        command("train", "rec_ppo", "zebrafish/hunt", *settings, "--out", run)
    if not gif.exists():
        command("render", run, "env.time_limit=250", "--out", gif)
    trained, untrained = recorded("hunts", seed=1), recorded("untrained", seed=1, checkpoint=0)
    replayed, tethered = recorded("replayed", checkpoint=0, replay=trained), recorded("dots", env="zebrafish/tethered")
    angle = shoal.Variable(near_prey_angle, "angle")
    tuning, naive = (shoal.tuning(path, angle, bins=12) for path in (trained, replayed))
    units = np.argsort(-tuning.effect)[:LESIONED]
    sections = {
        ("learning", "It learns to hunt"): learning(run),
        ("hunts", "What does a hunt look like?"): hunts(trained, untrained),
        ("tuning", "Which units know where the prey is?"): tuned_units(tuning, naive),
        ("fields", "What are their receptive fields?"): receptive_fields(tethered, units),
        ("lesion", "Does the fish need them?"): lesion(run, units),
    }
    write_page(folder, sections)
    print(f"Open {folder / 'study.html'}")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
