"""Ablations for the article's open questions. Each variant has the same step budget, and is scored on held-out seeds.

python benchmarks/ablations.py GROUP SEED...
"""

import sys
import time
from typing import Any, NamedTuple

from common import get_temporary_path, install_synthetic_roms

import retrodream


class AblationGroup(NamedTuple):
    task: str
    shared_overrides: dict[str, Any]
    evaluation_options: dict[str, Any]
    overrides_by_variant: dict[str, dict[str, Any]]


NO_EVALUATION = {"evaluation": {"episodes": 0, "baseline_episodes": 0, "report": False}}
CMA = {"controller.learner": "cma", "controller.hidden": [], "search.population": 16, "search.generations": 10**6}
IMAGINED = {"controller.where": "dream", "rounds": 1, "steps": None}
CURRICULUM = {"rollout.curriculum": ["GreenHillZone.Act1", "GreenHillZone.Act3"], "rollout.curriculum_score": 1500}
SONIC_CMA = CMA | {"search.rollouts": 2, "search.check_every": 100, "rounds": 1}
GROUPS = {
    "takecover": AblationGroup(
        "takecover",
        {
            "steps": 60_000,
            "controller.learner": "actor_critic",
            "actor_critic.segment": 32,
            "actor_critic.batch": 256,
            "vision.spots": 1,
            "vision.first_updates": 2000,
        },
        {"episodes": 100},
        {
            "reference": {},
            "Q(lambda)": {"controller.learner": "q_learning"},
            "untrained dynamics model": {"memory.first_updates": 0},
            "z alone": {"controller.inputs": "z"},
            "CMA-ES": CMA | {"search.rollouts": 1, "search.check_every": 10, "rounds": 1},
            "PPO, imagined": IMAGINED,
            "CMA-ES, imagined": CMA | IMAGINED | {"search": {"generations": 60, "rollouts": 32, "check_every": 20}},
            "beta 2": {"vision.beta": 2},
            "no saliency loss": {"vision.spots": 0},
        },
    ),
    "sonic": AblationGroup(
        "sonic",
        {
            "steps": 30_000,
            "game.max_steps": 600,
            "rollout.stall_steps": 50,
            "vision.first_updates": 600,
            "q_learning.round_steps": 8192,
        },
        {"episodes": 1, "split": "test"},
        {
            "reference": {},
            "no truncation": {"rollout.stall_steps": 0},
            "curriculum": CURRICULUM,
            "CMA-ES": SONIC_CMA,
            "CMA-ES, ranks per level": SONIC_CMA | {"search.ranks": "per_level"},
        },
    ),
}


def score_variant(group, variant, seed):
    """Variants that change only the policy share one world model, trained on scripted policies' data."""
    variant_overrides, options = group.overrides_by_variant[variant], {"seed": seed, "quiet": True}
    changes_world_model = any(name.startswith(("vision", "memory")) for name in variant_overrides)
    world_path = get_temporary_path(f"world {seed} {variant * changes_world_model}")
    if not world_path.exists():
        overrides = NO_EVALUATION | group.shared_overrides | (variant_overrides if changes_world_model else {})
        retrodream.train(group.task, world_path, overrides=overrides, stages="collect,vision,memory", **options)
    overrides = NO_EVALUATION | {"controller.where": "game"} | group.shared_overrides | variant_overrides
    start_time, path = time.monotonic(), get_temporary_path(f"{seed} {variant}")
    run = retrodream.train(group.task, path, overrides=overrides, world=world_path, stages="controller", **options)
    seconds, result = time.monotonic() - start_time, retrodream.evaluate(run, quiet=True, **group.evaluation_options)
    standard_error = result["std"] / len(result["episodes"]) ** 0.5
    score = f"{result['mean']:7,.0f} ± {standard_error:,.0f}"
    print(f"{variant:<28} seed {seed}: {score}; policy training {seconds:.0f} s", flush=True)


def main(group_name, *seeds):
    install_synthetic_roms(has_obstacles=True)
    for seed in seeds:
        for variant in GROUPS[group_name].overrides_by_variant:
            score_variant(GROUPS[group_name], variant, int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
