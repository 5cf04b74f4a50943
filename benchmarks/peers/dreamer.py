"""SheepRL's smallest DreamerV3 (a million parameters), with its Atari settings. Needs `pip install sheeprl`.

python benchmarks/peers/dreamer.py TASK MINUTES OUTPUT_DIRECTORY
"""

import contextlib
import sys
from pathlib import Path

from environment import BenchmarkTimeout
from sheeprl.cli import run

from retrodream.utils.device import get_cpu_count


def main(task, minutes, output_directory):
    sys.argv[1:] = [
        *("exp=dreamer_v3_5", "algo=dreamer_v3_5_1M", "env=gym", f"env.id={task}", f"num_threads={get_cpu_count()}"),
        *("~env.wrapper", "+env.wrapper._target_=environment.BenchmarkEnv", f"+env.wrapper.task={task}"),
        *(f"+env.wrapper.minutes={minutes}", f"+env.wrapper.output_directory='{output_directory}'"),
        "env.sync_env=True",
        *("env.capture_video=False", "buffer.size=200000", "buffer.memmap=False", "buffer.checkpoint=False"),
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(output_directory), contextlib.suppress(BenchmarkTimeout):
        run()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]).resolve())
