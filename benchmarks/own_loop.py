"""Score a run through `retrodream.load`, in the library's own unmodified environment.

python benchmarks/own_loop.py RUN [EPISODES]    (an airstriker or carracing run)

stable-retro's Airstriker does not detect the win, so a won episode continues until the time limit.
"""

import sys

import gymnasium
import numpy as np
import stable_retro

import retrodream
from retrodream.training.run import Run

MAX_EPISODE_STEPS, RETRO_STICKY_PROBABILITY = 4500, 0.25


def run_episode(agent, env, seed, sticky_probability):
    (frame, _), rng, score, previous_action = env.reset(seed=seed), np.random.default_rng(seed), 0, None
    agent.reset(seed)
    for _ in range(MAX_EPISODE_STEPS):
        action = agent.act(frame)
        is_sticky = previous_action is not None and rng.random() < sticky_probability
        for frame_action in [previous_action if is_sticky else action] + [action] * (agent.action_repeat - 1):
            frame, reward, terminated, truncated, _ = env.step(frame_action)
            score += reward
            if terminated or truncated:
                return score
        previous_action = action
    return score


def main(run_path, episode_count=30):
    agent, is_retro = retrodream.load(run_path), Run(run_path).config.task == "airstriker"
    env = stable_retro.make("Airstriker-Genesis-v0", render_mode=None) if is_retro else gymnasium.make("CarRacing-v3")
    scores = [run_episode(agent, env, seed, RETRO_STICKY_PROBABILITY * is_retro) for seed in range(int(episode_count))]
    print(f"{np.mean(scores):,.1f} ± {np.std(scores):,.1f} over {episode_count} episodes")


if __name__ == "__main__":
    main(*sys.argv[1:])
