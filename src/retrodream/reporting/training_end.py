"""What is reported when training ends."""

from retrodream.envs.base import EnvFamily
from retrodream.reporting.console import format_result
from retrodream.training.callbacks import ProgressCallback
from retrodream.training.run import Run


def report_training_end(callback: ProgressCallback, run: Run, env_family: EnvFamily, report_seconds: float) -> None:
    """Print the final evaluation and the diagnostics, and write the report."""
    if run.evaluation:
        callback.log_message(format_result(run.evaluation))
    if run.config.evaluation.report:
        from retrodream.reporting.report import FULL_REPORT_SECONDS, analyze_run, write_report  # slow to import

        report = analyze_run(run, env_family, time_fraction=min(1, report_seconds / FULL_REPORT_SECONDS))
        failures = [result for result in report.diagnostics if not result.is_healthy]
        for result in failures:
            callback.log_message(f"Health: {result.message}\n  {result.advice}")
        if report.diagnostics and not failures:
            callback.log_message(f"Health: all {len(report.diagnostics)} checks passed.")
        callback.log_message(f"Report: {write_report([report])}")
