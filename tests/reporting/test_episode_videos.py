import av
import numpy as np
import pytest
from helpers import run_cli


@pytest.mark.parametrize("extension", ["mp4", "GIF"])
@pytest.mark.parametrize(
    ("args", "width"),
    [(["watch"], 1936), (["watch", "--dream"], 1288), (["dream", "--hold", "right+b", "--temperature", 1.15], 448)],
)
def test_videos_are_written_without_a_display(airstriker_run, monkeypatch, args, width, extension):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert run_cli(*args, airstriker_run.path, "--out", f"video.{extension}", "--steps", 20).exit_code == 0
    with av.open(f"video.{extension}") as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape == (20, 496, width, 3) and frames[:, 48:].std(0).max() > 1


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["watch", "--out", "video.avi"], ".mp4 or .gif"),
        (["dream", "--temperature", -1], "from 0 to 100"),
        (["dream", "--hold", "LEFT+RIGHT"], "Choose from"),
    ],
)
def test_invalid_video_options_are_rejected(airstriker_run, args, expected_message):
    result = run_cli(*args, airstriker_run.path)
    assert result.exit_code == 2 and expected_message in result.stderr
