import pytest
from helpers import BANDIT_TASK, TINY_OVERRIDES, run_cli, train_tiny_run

from retrodream.config.loader import parse_assignments, read_settings_file, resolve_config
from retrodream.training.run import Run

TRAIN_ARGS = ["train", "airstriker", "--preset", "debug", "--workers", 1]


def test_invalid_toml_error_names_the_file_and_the_line(tmp_path):
    (tmp_path / "custom.toml").write_text("[vision]\nbeta = = 4\n")
    result = run_cli(*TRAIN_ARGS, "--config", "custom.toml")
    assert result.exit_code == 2 and "custom.toml" in result.stderr and "line 2" in result.stderr


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 2000 + "]" * 2000, "a." * 2000 + "a = 1", "[" + "a." * 2000 + "a]"], ids=range(3)
)
def test_deeply_nested_settings_file_is_rejected(tmp_path, text):
    (tmp_path / "custom.toml").write_text(text)
    result = run_cli(*TRAIN_ARGS, "--config", "custom.toml")
    assert result.exit_code == 2 and "levels deep" in result.stderr


def test_task_in_a_settings_file_is_case_insensitive(tmp_path):
    (tmp_path / "custom.toml").write_text('task = "Airstriker"')
    run = train_tiny_run("airstriker", tmp_path / "run", config="custom.toml", stages="collect")
    assert run.config == resolve_config(TINY_OVERRIDES | {"task": "airstriker", "preset": "debug"})


@pytest.mark.parametrize("key", ["0", "0.10", "cameras.front"])
def test_observation_key_is_parsed_as_a_string(key):
    overrides = parse_assignments([f"game.observation_key={key}"])
    assert resolve_config(overrides | {"task": BANDIT_TASK}).game.observation_key == key


def test_settings_file_may_have_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "custom.toml").write_bytes(b"\xef\xbb\xbf[vision]\r\nbeta = 4 \r\n")
    assert read_settings_file("custom.toml") == {"vision.beta": 4}


@pytest.mark.parametrize("text", ["[8,16]", "8,16", " [8, 16] "])
def test_lists_need_no_brackets_or_quotes(text):
    overrides = parse_assignments([f"controller.hidden={text}", "game.levels=[A.1, B.2]"])
    config = resolve_config(overrides | {"task": "sonic"})
    assert (config.controller.hidden, config.game.levels) == ([8, 16], ["A.1", "B.2"])


def test_stored_config_file_resolves_to_the_same_config(ring_walk_run):
    assert resolve_config(read_settings_file(ring_walk_run.path / "config.toml")) == Run(ring_walk_run).config
