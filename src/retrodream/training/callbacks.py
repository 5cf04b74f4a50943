"""How training and evaluation report progress without depending on a console."""


class ProgressCallback:
    """Ignores everything; subclasses display it."""

    def log_message(self, message: str) -> None: ...

    def show_summary(self, fields: dict[str, str]) -> None: ...

    def show_status(
        self, stage: str, score: float | None, steps_per_second: float, remaining_seconds: float
    ) -> None: ...

    def show_count(self, count: int, total_count: int, unit: str = "episodes") -> None: ...
