"""Plot training score against minutes, and print when retrodream passes the better peer's final score.

python benchmarks/peers/plot.py DIRECTORY OUT.png

DIRECTORY holds runs and the peers' output directories, named AGENT-TASK or AGENT-TASK-SEED.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

AGENTS = {"retrodream": ("retrodream", "#6c7bff"), "ppo": ("PPO", "#ff7a59"), "dreamer": ("DreamerV3", "#1fb89a")}
TASKS = {"airstriker": ("Airstriker", 20), "carracing": ("CarRacing", 30)}  # the title and the budget in minutes
WINDOW_EPISODES = 100


def load_learning_curve(directory):
    """Return each training episode's end in minutes, and the moving average of the score there."""
    rows = [json.loads(line) for line in (directory / "episodes.jsonl").read_text().splitlines()]
    scores = np.array([row["score"] for row in rows])
    means = [scores[max(end - WINDOW_EPISODES, 0) : end].mean() for end in range(1, len(rows) + 1)]
    print(f"{directory.name}: {means[-1]:,.0f} at the end, after {rows[-1]['steps']:,} steps and {len(rows)} episodes")
    return np.array([row["minutes"] for row in rows]), np.array(means)


def main(directory, output_path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (task, (title, budget_minutes)) in zip(figure.subplots(1, len(TASKS)), TASKS.items()):
        curves = {agent: list(map(load_learning_curve, sorted(directory.glob(f"{agent}-{task}*")))) for agent in AGENTS}
        for agent, (label, color) in AGENTS.items():
            for index, curve in enumerate(curves[agent]):
                axes.plot(*curve, color=color, label=None if index else label)
        peer_score = max(means[-1] for agent in ("ppo", "dreamer") for _, means in curves[agent])
        for minutes, means in curves["retrodream"]:
            if len(minutes_above := minutes[means >= peer_score]):
                print(f"  passes {peer_score:,.0f} after {minutes_above[0]:.1f} of {budget_minutes} minutes")
            else:
                print(f"  never passes {peer_score:,.0f}")
        axes.axhline(peer_score, color="gray", linestyle=":")
        axes.set(title=title, xlabel="minutes", xlim=(0, budget_minutes))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("score")
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
