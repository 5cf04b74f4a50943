"""The duration of a finished run's early iterations and of its last ones.

python benchmarks/rounds.py RUN
"""

import sys

import numpy as np
from common import print_result

from retrodream.training.run import METRIC_LOG, Run


def main(run_path):
    end_times = [row["minutes"] * 60 for row in Run(run_path).read_log(METRIC_LOG) if row["stage"] == "game"]
    durations = np.diff(end_times[:-1])  # the first iteration has more updates, and the budget truncates the last
    early_seconds, late_seconds = durations[:3].mean(), durations[-3:].mean()
    print_result("iterations 2 to 4", early_seconds, "s")
    print_result(f"the last three, after {end_times[-1] / 60:.0f} minutes", late_seconds, "s", early_seconds)


if __name__ == "__main__":
    main(sys.argv[1])
