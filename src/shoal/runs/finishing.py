"""What a seed's folder gains when its run ends: the summary, the learning curve, and any archive."""

from shoal.analysis import archives, curves
from shoal.ops.archive import Archive
from shoal.runs.tracking import scoring
from shoal.runs.tracking.journal import Journal
from shoal.training.playing.evaluation import Evaluator


def finish(journal: Journal, evaluator: Evaluator, scored: list[Archive]) -> None:
    """Scores the best policy on fresh episodes, and writes the files. `scored` has the algorithm's archives."""
    folder, config = journal.folder, journal.config
    summary = scoring.summarise(journal.progress, journal.best_policies, evaluator, config)

    if folder.writes:
        title = f"{config.label or config.algorithm} on {config.environment}"
        curves.save_learning_curve(folder.metrics(), title, folder.path / "learning_curve.png")
        if scored:
            archives.save_picture(scored, title, folder.path / "archive.png")
            archives.save_table(scored, folder.path / "archive.csv")
    folder.write_summary(summary)  # Last, since it marks the run as complete.
