"""Number formats shared by the console, the report and the videos."""

import math


def format_score(score: float) -> str:
    """Format with at least three significant digits, whatever the reward scale."""
    if abs(score) >= 1000 or score == round(score):
        return f"{score:,.0f}"
    return f"{score:.1f}" if abs(score) >= 10 else f"{score:#.3g}"


def format_duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "--:--"
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
