"""Progress on standard error: one live line in a terminal, plain lines in a file."""

import math
import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from retrodream.training.callbacks import ProgressCallback
from retrodream.utils.formatting import format_duration, format_score

LINE_INTERVAL_SECONDS, HISTORY_INTERVAL_SECONDS, REFRESH_INTERVAL_SECONDS = 10, 60, 0.25


class ConsoleReporter(ProgressCallback):
    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet, self._console, self._live = is_quiet, Console(stderr=True), None
        if sys.stderr.isatty() and not is_quiet:
            self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._stage, self._update_time, self._history_time = "", -math.inf, time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def log_message(self, message: str) -> None:
        if not self._is_quiet:
            print(message, file=sys.stderr, flush=True)

    def show_summary(self, fields: dict[str, str]) -> None:
        self.log_message("\n".join(f"{name:<9}{value}" for name, value in fields.items()))

    def show_status(self, stage: str, score: float | None, steps_per_second: float, remaining_seconds: float) -> None:
        score_text, duration = "-" if score is None else format_score(score), format_duration(remaining_seconds)
        self._update_line(
            stage, f"{stage:<22}score {score_text:>9}  {steps_per_second:>7,.0f} steps/s  {duration} left"
        )

    def show_count(self, count: int, total_count: int, unit: str = "episodes") -> None:
        self._update_line(unit, f"{count:,} of {total_count:,} {unit}")

    def _update_line(self, stage: str, line: str) -> None:
        now = time.monotonic()
        if self._live and now - self._update_time >= REFRESH_INTERVAL_SECONDS:
            if now - self._history_time >= HISTORY_INTERVAL_SECONDS:  # permanent lines show the trend
                self._console.print(Text(line, style="dim"))
                self._history_time = now
            self._live.update(Text(line, style="bold"), refresh=True)
            self._update_time = now
        elif not self._live and (stage != self._stage or now - self._update_time >= LINE_INTERVAL_SECONDS):
            self.log_message(line)
            self._stage, self._update_time = stage, now


def format_prediction(result: dict[str, Any]) -> str:
    rows = {"steps ahead": "horizons", "world model, dB": "psnr", "repeated frame": "repeat_psnr"}
    rows["shuffled actions"] = "shuffled_action_psnr"
    lines = [f"{label:<18}" + "".join(f"{value:>8.3g}" for value in result[key]) for label, key in rows.items()]
    for name in ("reward", "terminal"):
        lines.append(f"{name + ' F1':<18}{result[f'{name}_f1']:>8.2f}  ({result[f'{name}_count']:,} events)")
    return "\n".join([f"{result['task']}: PSNR over {result['window_count']} windows of fresh play", *lines])


def format_result(result: dict[str, Any]) -> str:
    if "psnr" in result:
        return format_prediction(result)
    levels = result.get("levels", {})
    lines = [f"{name:<26}{format_score(row['mean']):>10}  ({row['episodes']} episodes)" for name, row in levels.items()]
    notes = [
        f"win rate {result['win_rate']:.0%}" if "win_rate" in result else "",
        f"in the dream at temperature {result['dream_temperature']:g}" if "dream_temperature" in result else "",
        f"{result['steps'] / result['seconds']:,.0f} steps/s" if "steps" in result else "",
        "" if result.get("verified_rom", True) else "unverified ROM",
        f"{result['cut_short']} incomplete" if result.get("cut_short") else "",  # stored before format 5
    ]
    mean, std = format_score(result["mean"]), format_score(result["std"])
    total = f"{result['task']}: {mean} ± {std} over {len(result['episodes'])} episodes"
    return "\n".join([*(lines if len(lines) > 1 else []), f"{total} ({'; '.join(filter(None, notes))})"])
