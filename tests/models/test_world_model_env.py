import pytest
import stable_baselines3
from gymnasium.utils.env_checker import check_env
from helpers import STORED_RUN
from toy import ContextualBanditEnv

import retrodream


@pytest.mark.parametrize("observation", ["features", "pixels"])
def test_dream_env_passes_the_gymnasium_checker(airstriker_run, observation):
    env = retrodream.dream_env(airstriker_run, temperature=1.15, observation=observation)
    check_env(env)
    assert env.render().shape == (64, 64, 3)


def test_stable_baselines_policy_transfers_from_dream_env_to_the_real_env():
    env = retrodream.dream_env(STORED_RUN, observation="pixels")
    model = stable_baselines3.PPO("MlpPolicy", env, n_steps=256, gamma=0.1, seed=0).learn(1500)
    real_env = ContextualBanditEnv()
    examples = [(real_env.reset(seed=seed)[0], real_env.side) for seed in range(20)]
    assert all(model.predict(frame, deterministic=True)[0] == side for frame, side in examples)
