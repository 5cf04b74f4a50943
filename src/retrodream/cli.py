"""The command line. Slow imports are deferred to the commands, so that `--help` is fast."""

import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import retrodream
from retrodream.utils.errors import RunError, UserError

STARTED = time.monotonic()

app = typer.Typer(
    help="World Models for Sonic the Hedgehog and other games played from pixels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, including a database's password
    rich_markup_mode=None,
)
rom_app = typer.Typer(help="Add and list your ROMs.", no_args_is_help=True)
app.add_typer(rom_app, name="rom")

TaskName = Annotated[str, Argument(metavar="TASK", help="A name from `retrodream tasks`.")]
RunDirectory = Annotated[Path, Argument(metavar="RUN", help="A directory that `train` wrote.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting; repeatable.")]
Workers = Annotated[int | None, Option(help="Worker processes. Default: one per core.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Cluster = Annotated[str | None, Option(metavar="RAY_ADDRESS", help="Run episodes on this Ray cluster.")]
Episodes = Annotated[int | None, Option(help="Episodes per level. Default: 30, or 3 with several levels.")]
Seed = Annotated[int, Option(help="The random seed of the episodes.")]
Split = Annotated[str, Option(help="train or test.")]
Levels = Annotated[list[str] | None, Option("--level", metavar="NAME", help="Only this level; repeatable.")]
Level = Annotated[str | None, Option(metavar="NAME", help="Default: the first training level.")]
Adapt = Annotated[int | None, Option(metavar="STEPS", help="Adapt to each level for this many steps.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, to standard output.")]
Temperature = Annotated[float | None, Option(help="The dream's sampling temperature. Default: the run's.")]
VideoPath = Annotated[Path | None, Option(metavar="FILE", help="An .mp4 or .gif. Default: an .mp4 in the run.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"retrodream {retrodream.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


@app.command()
def train(
    task: TaskName,
    run: Annotated[Path | None, Option(metavar="DIR", help="Default: runs/TASK.")] = None,
    preset: Annotated[str | None, Option(help="fast (the default), article, paper or debug.")] = None,
    minutes: Annotated[float | None, Option(help="The run's total budget, across restarts.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings that override the preset.")] = None,
    overrides: Overrides = None,
    stages: Annotated[str | None, Option(help="A subset of collect,vision,memory,controller.")] = None,
    world: Annotated[Path | None, Option(metavar="RUN", help="Start from this run's world model.")] = None,
    recordings: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Demonstrations: a .bk2 or a directory; repeatable.")
    ] = None,
    workers: Workers = None,
    device: Device = "auto",
    cluster: Cluster = None,
    store: Annotated[
        str | None, Option(metavar="URI", envvar="RETRODREAM_STORE", help="Store data in MongoDB.")
    ] = None,
) -> None:
    """Train an agent. Repeat the command to resume."""
    retrodream.train(
        task,
        run,
        preset=preset,
        minutes=minutes,
        seed=seed,
        config=config,
        overrides=_parse_overrides(overrides),
        stages=stages,
        world=world,
        recordings=recordings or (),
        workers=workers,
        device=device,
        cluster=cluster,
        store=store,
        started=STARTED,
    )


@app.command()
def evaluate(
    run: RunDirectory,
    episodes: Episodes = None,
    seed: Seed = 0,
    split: Split = "train",
    levels: Levels = None,
    adapt: Adapt = None,
    adapt_method: Annotated[
        str | None, Option(help="train (fine-tuning), or draw (rejection sampling; the default after CMA-ES).")
    ] = None,
    dream: Annotated[bool, Option("--dream", help="Score in the dream (the world model), not the game.")] = False,
    prediction: Annotated[
        bool, Option("--prediction", help="Measure the world model's predictions instead of the agent's score.")
    ] = False,
    temperature: Temperature = None,
    workers: Workers = None,
    device: Device = "auto",
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's best agent in the game, on seeds that training never used."""
    with _redirect_stdout_to_stderr():
        result = retrodream.evaluate(
            run,
            episodes,
            seed=seed,
            split=split,
            levels=levels or (),
            adapt=adapt,
            adapt_method=adapt_method,
            dream=dream,
            prediction=prediction,
            temperature=temperature,
            workers=workers,
            device=device,
            cluster=cluster,
        )
    _print_result(result, as_json)


@app.command()
def baseline(
    task: TaskName,
    policy: Annotated[str, Option(help="random, jerk, or hold:BUTTONS such as hold:RIGHT+B.")] = "random",
    episodes: Episodes = None,
    seed: Seed = 0,
    split: Split = "train",
    levels: Levels = None,
    adapt: Adapt = None,
    overrides: Overrides = None,
    workers: Workers = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Score a baseline policy, which needs no training."""
    with _redirect_stdout_to_stderr():
        result = retrodream.baseline(
            task,
            policy,
            episodes,
            seed=seed,
            split=split,
            levels=levels or (),
            adapt=adapt,
            overrides=_parse_overrides(overrides),
            workers=workers,
            cluster=cluster,
        )
    _print_result(result, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: the first run's report.html.")] = None,
) -> None:
    """Write one HTML page about a run, or one that compares several."""
    with _redirect_stdout_to_stderr():
        path = retrodream.report(*runs, out=out)
    print(path)


@app.command()
def watch(
    run: RunDirectory,
    out: VideoPath = None,
    level: Level = None,
    seed: Seed = 0,
    steps: Annotated[int | None, Option(min=1, help="Stop early. Default: the complete episode.")] = None,
    dream: Annotated[bool, Option("--dream", help="Show the dream under the same actions instead.")] = False,
) -> None:
    """Write a video of an episode, beside the agent's observation and its reconstruction."""
    from retrodream.reporting.episode_videos import write_episode_video

    with _redirect_stdout_to_stderr():
        path = write_episode_video(run, out, level, seed, steps, dream)
    print(path)


@app.command()
def dream(
    run: RunDirectory,
    out: VideoPath = None,
    temperature: Temperature = None,
    hold: Annotated[str | None, Option(metavar="BUTTONS", help="A constant action. Default: the agent acts.")] = None,
    seed: Seed = 0,
    steps: Annotated[int, Option(min=1, help="The video's length; the dream restarts when it ends.")] = 300,
) -> None:
    """Write a video of the dream: rollouts that the world model imagines."""
    from retrodream.reporting.episode_videos import write_imagination_video

    print(write_imagination_video(run, out, temperature, hold, seed, steps))


@app.command()
def play(
    run_or_task: Annotated[str, Argument(metavar="RUN|TASK")],
    record: Annotated[Path | None, Option(metavar="DIR", help="Save each episode there as a .bk2.")] = None,
    level: Level = None,
) -> None:
    """Play in a window: you or the agent, in the game or in the dream."""
    from retrodream.interactive.window import run_play_window

    run_play_window(run_or_task, record, level)


@rom_app.command("add")
def add_roms(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, directories and zip archives.")],
    as_game: Annotated[str | None, Option("--as", help="Accept an unknown ROM as sonic1, sonic2 or sonic3k.")] = None,
) -> None:
    """Copy ROMs into your library."""
    from retrodream.envs.retro import roms

    results = roms.add_roms(paths, as_game)
    lines = [f"{result.source}: {result.message}" for result in results]
    if not any(result.game for result in results):
        raise UserError("\n".join(["No ROM was added.", *(lines or ["There are no files there. Check the path."])]))
    print("\n".join(lines))


@rom_app.command("list")
def list_roms() -> None:
    """List the ROMs in your library."""
    from retrodream.envs.retro import SONIC_GAMES, roms

    short_names = {game: name for name, game in SONIC_GAMES.items()}
    lines = [
        f"{short_names.get(rom.game, rom.game):<10}  {'verified' if rom.is_verified else 'unverified':<10}  {rom.path}"
        for rom in roms.list_installed_roms()
    ]
    print("\n".join(lines) or f"No ROMs in {roms.get_library_directory()}. Add yours with: retrodream rom add PATH")


@app.command("recordings")
def list_demonstrations(
    paths: Annotated[list[Path], Argument(metavar="PATH...")],
    replay: Annotated[bool, Option("--replay", help="Replay each file for its score and step count.")] = False,
    as_json: AsJson = False,
) -> None:
    """List demonstrations (.bk2 files). Only --replay needs the ROM."""
    from retrodream.envs.retro.bk2 import find_demonstrations
    from retrodream.evaluation.demonstration_scores import score_demonstrations

    infos, error_messages = find_demonstrations(paths)
    results, replay_error_messages = score_demonstrations(infos if replay else [])
    error_messages += replay_error_messages
    rows, lines = [], []
    for info in results if replay else infos:
        row = {"path": str(info.path), "game": info.short_game_name, "frames": info.frame_count}
        columns = [f"{info.short_game_name:<10}", f"{info.frame_count:>8,} frames"]
        if result := results.get(info):
            row |= result._asdict()
            columns.append(f"score {result.score:>8,.1f} in {result.steps:>6,} steps")
        rows.append(row)
        lines.append("  ".join([*columns, str(info.path)]))
    if not rows:
        raise UserError("\n".join(error_messages))
    for message in error_messages:
        print(f"Skipped: {message}", file=sys.stderr)
    print(json.dumps(rows) if as_json else "\n".join(lines))


@app.command("tasks")
def list_tasks() -> None:
    """List the tasks."""
    from retrodream.envs import TASKS

    for name, (_, description) in TASKS.items():
        print(f"{name:<12}{description}")


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Keep an environment's output, native libraries included, out of the command's result."""
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # or C's buffer would be written at exit, after the result
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    from retrodream.config.loader import parse_assignments

    return parse_assignments(assignments or [])


def _print_result(result: dict[str, Any], as_json: bool) -> None:
    from retrodream.reporting.console import format_result

    print(json.dumps(result) if as_json else format_result(result))


def main() -> None:
    try:
        app(prog_name="retrodream")
    except (UserError, RunError, OSError, MemoryError) as error:
        is_system_error = isinstance(error, OSError | MemoryError)
        advice = "\nNothing that was saved is lost. Fix the cause, and repeat the command." if is_system_error else ""
        print(f"Error: {error}{advice}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
