import json

import numpy as np
import pytest
from helpers import STORED_RUN, run_cli

from retrodream.evaluation import prediction


@pytest.fixture(autouse=True)
def short_evaluation(monkeypatch):
    monkeypatch.setattr(prediction, "STEPS_PER_ENV", 128)
    monkeypatch.setattr(prediction, "WINDOW_COUNT", 64)


def test_accurate_predictor_beats_both_baselines(predictor_run):
    result = json.loads(run_cli("evaluate", predictor_run.path, "--prediction", "--workers", 1, "--json").stdout)
    assert result["horizons"] == [1, 4, 8, 16]
    # The block moves at each step, so repeating a frame is wrong in two of eight columns of two pixels.
    assert result["repeat_psnr"][0] == pytest.approx(10 * np.log10(4))
    for baseline in ("repeat_psnr", "shuffled_action_psnr"):
        assert min(np.subtract(result["psnr"], result[baseline])[:3]) > 3
    assert result["reward_f1"] > 0.95 and (result["terminal_count"], result["terminal_f1"]) == (0, 0)


def test_short_episodes_omit_the_longer_horizons():
    result = run_cli("evaluate", STORED_RUN, "--prediction", "--workers", 1)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split() == ["steps", "ahead", "1", "4"]


@pytest.mark.parametrize("flags", [["--dream"], ["--adapt", 10], ["--episodes", 3], ["--split", "test"]])
def test_inapplicable_options_are_rejected(flags):
    result = run_cli("evaluate", STORED_RUN, "--prediction", *flags)
    assert result.exit_code == 2 and flags[0] in result.stderr
