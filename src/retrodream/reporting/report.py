"""One self-contained HTML page about one or more runs."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from retrodream.config.loader import flatten_config
from retrodream.data.chunks import CHUNK_STEPS, Chunk
from retrodream.envs.base import EnvFamily
from retrodream.models.interactive_rollout import InteractiveRollout
from retrodream.reporting.charts import ChartSeries, render_chart
from retrodream.reporting.diagnostics import DiagnosticResult, check_reward, check_world_model
from retrodream.reporting.figures import ReportFigure, create_figures
from retrodream.reporting.validation import ValidationData
from retrodream.training.algorithm_setup import describe_algorithm
from retrodream.training.run import EPISODE_LOG, METRIC_LOG, REPORT_FILE, Run
from retrodream.training.state import TrainingState
from retrodream.utils.device import use_thread_count
from retrodream.utils.errors import RunError, UserError
from retrodream.utils.files import write_atomically
from retrodream.utils.formatting import format_score

FULL_REPORT_SECONDS = 12  # the time to allow for a report with `time_fraction=1`
VALIDATION_SECONDS = 3
SAMPLE_PIXELS = CHUNK_STEPS * 64 * 64  # of training data to encode, so that large frames cost no more time
RUN_COLORS = ("#6c7bff", "#ff7a59", "#1fb89a", "#d65db1", "#d9a400", "#3aa7e0")
BASELINE_COLORS = ("#8b8fa8", "#c98f4e", "#5fa36a")
LOSS_BY_STAGE = {"vision": "reconstruction", "memory": "latent", "predictor": "squared_error"}
PREDICTION_LABELS = {"psnr": "world model", "shuffled_action_psnr": "shuffled actions", "repeat_psnr": "repeated frame"}
RECENT_EPISODE_COUNT = 20


@dataclass
class RunReport:
    run: Run
    state: TrainingState
    episodes: list[dict[str, Any]]
    metrics: list[dict[str, Any]]
    diagnostics: list[DiagnosticResult] = field(default_factory=list)
    figures: list[ReportFigure] = field(default_factory=list)
    prediction_chart: str = ""
    notes: list[str] = field(default_factory=list)
    color: str = RUN_COLORS[0]

    @property
    def name(self) -> str:
        return self.run.path.resolve().name

    @property
    def levels(self) -> list[tuple[str, float | None, int, float | None]]:
        """Each level's name, recent training score, training episode count and final score."""
        scores, final_results = defaultdict(list), (self.run.evaluation or {}).get("levels", {})
        for episode in self.episodes:
            scores[episode["level"]].append(episode["score"])
        recent_scores = {name: fmean(values[-RECENT_EPISODE_COUNT:]) for name, values in scores.items()}
        return [
            (name, recent_scores.get(name), len(scores[name]), final_results.get(name, {}).get("mean"))
            for name in sorted({*scores, *final_results})
        ]


def analyze_run(
    run: Run,
    env_family: EnvFamily | None = None,
    env_function: Callable[[], Any] | None = None,
    time_fraction: float = 1,
) -> RunReport:
    """`run` may be unfinished, or still training. `time_fraction` scales the length of rollouts and videos."""
    state = run.load_training_state()
    report = RunReport(run, state, run.read_log(EPISODE_LOG), run.read_log(METRIC_LOG))
    if not state.finished_budget:
        report.notes.append("This run is unfinished. The page shows what exists so far.")
    if "vision" in state.trained_stages and run.has_sample_chunk():
        with use_thread_count(1):
            model, agent_state = run.load_best_agent("vision")
            step_count = SAMPLE_PIXELS // run.config.vision.frame_size**2
            sample = Chunk._make(column[:step_count] for column in run.load_sample_chunk())
            data = ValidationData(InteractiveRollout(model, sample), agent_state["training_state"]["trained_stages"])
            try:
                env_family = env_family or run.create_env_family(env_function)
                data.collect_held_out_steps(env_family, VALIDATION_SECONDS * time_fraction)
            except (UserError, RunError) as error:
                report.notes.append(f"The game did not start, so the figures show training data. {error}")
            report.figures = create_figures(data, env_family.baseline_buttons if env_family else None, time_fraction)
            report.diagnostics = check_world_model(data)
            if "memory" in data.trained_stages and (horizons := data.frame_prediction["horizons"]):
                keys_and_colors = zip(PREDICTION_LABELS, RUN_COLORS)
                series = [ChartSeries(horizons, data.frame_prediction[key], color) for key, color in keys_and_colors]
                report.prediction_chart = render_chart(series, "steps ahead")
    if state.step_count:
        supports_demonstrations = env_family is not None and env_family.supports_demonstrations
        report.diagnostics.insert(0, check_reward(state.has_seen_reward, supports_demonstrations))
    return report


def write_report(reports: list[RunReport], out: str | Path | None = None) -> Path:
    if not reports:
        raise UserError("A report needs a run. Give the directory that `retrodream train` wrote.")
    for report, color in zip(reports, itertools.cycle(RUN_COLORS)):
        report.color = color
    scores = {name: score for report in reports[::-1] for name, score in (report.state.baseline_scores or {}).items()}
    has_one_task = len({report.run.config.task for report in reports}) == 1
    baselines = list(zip(scores.items(), BASELINE_COLORS)) if has_one_task else []
    configs = [flatten_config(report.run.config) for report in reports]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("retrodream.reporting", "."), autoescape=True)
    environment.filters["number"] = lambda value: "–" if value is None else format_score(value)
    page = environment.get_template("report.html.j2").render(
        reports=reports,
        baselines=baselines,
        score_charts=_render_score_charts(reports, [(score, color) for (_, score), color in baselines]),
        loss_charts=_render_loss_charts(reports),
        settings={name: [config[name] for config in configs] for name in configs[0]},
        prediction_legend=list(zip(PREDICTION_LABELS.values(), RUN_COLORS)),
        describe_algorithm=describe_algorithm,
    )
    path = Path(out or reports[0].run.path / REPORT_FILE)
    write_atomically(path, page.encode(errors="replace"))
    return path


def _render_score_charts(reports: list[RunReport], baselines: list[tuple[float, str]]) -> list[str]:
    return [
        render_chart(series, unit, baselines)
        for unit in ("minutes", "steps")
        if (series := [_create_series(report, report.episodes, unit, "score") for report in reports if report.episodes])
    ]


def _render_loss_charts(reports: list[RunReport]) -> dict[str, str]:
    charts = {}
    for stage, loss in LOSS_BY_STAGE.items():
        stage_rows = [(report, [row for row in report.metrics if row["stage"] == stage]) for report in reports]
        if series := [_create_series(report, rows, "minutes", loss) for report, rows in stage_rows if rows]:
            charts[stage] = render_chart(series, "minutes")
    return charts


def _create_series(report: RunReport, rows: list[dict[str, Any]], x_key: str, y_key: str) -> ChartSeries:
    return ChartSeries([row[x_key] for row in rows], [row[y_key] for row in rows], report.color)
