"""A run's profile: what it must know of the config, and writing it however the run ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from weightsmith.errors import WeightsmithError, warn
from weightsmith.profilers import extras
from weightsmith.reports import profile_files
from weightsmith.reports.profiles import Profile
from weightsmith.training.run import Run
from weightsmith.training.settings import Cadence, TrainConfig


def cadences(config: TrainConfig) -> dict[str, tuple[str, float]]:
    """For each cause, the key that decides how often it comes, and its value."""

    def of(name: str, block: Cadence, default: tuple[str, float]) -> tuple[str, float]:
        given = [(key, getattr(block, key)) for key in ("every_steps", "every_epochs")]
        key, value = next((pair for pair in given if pair[1]), default)
        return f"{name}.{key}", value

    seconds = "every_seconds", config.checkpoint.every_seconds
    return {
        "checkpoint": of("checkpoint", config.checkpoint, seconds),
        "evaluation": of("evaluate", config.evaluate, ("every_epochs", 1)),
        "logging": ("log.every_steps", config.log.every_steps),
    }


@contextmanager
def profile_written(run: Run) -> Iterator[None]:
    """A run that takes no step, as a finished one does not, keeps the earlier profile."""
    first_step, ending = run.step, None
    try:
        yield
        ending = None if run.stop_reason else "The run was interrupted."
    except BaseException as error:
        ending = f"The run failed with {type(error).__name__}."
        raise
    finally:
        if run.step > first_step:
            resumed = f"This is of the steps after {first_step:,}." if first_step else None
            _write(run, " ".join(filter(None, [ending, resumed])) or None)
        elif first_step:
            with suppress(WeightsmithError):  # it is gone or damaged
                run.profile = Profile.load(run.folder)


def _write(run: Run, ending: str | None) -> None:
    try:
        facts = {"name": run.profiler.title or run.folder.absolute().name, "ending": ending}
        # After a failure, the other ranks are not waited for.
        alone = run.error and Profile._of([run.profiler._recorder.record()])
        run.profile = (alone or run.profiler.result()).model_copy(update=facts)
        if run.rank:
            return
        events = {0: run.profiler._recorder.timeline.kept_events()}
        earlier = extras.of_the_profile_in(run.folder)
        profile_files.write_folder(run.profile, run.folder, events)
        extras.remove_unchanged(earlier)
    except Exception as error:  # noqa: BLE001 - the training is sound, and must count
        cause = str(error) if isinstance(error, WeightsmithError) else repr(error)
        warn(f"No profile was written. {cause}")
