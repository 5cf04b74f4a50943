"""The steps collected within one time budget on each device, and the seconds spent on each activity.

python benchmarks/devices.py TASK MINUTES cpu cuda
"""

import sys

from common import CLI_COMMAND, get_temporary_path, measure_command, print_result

from retrodream.training.run import Run


def main(task, minutes, *devices):
    baseline_steps = None
    for device in devices:
        path = get_temporary_path(device)
        measure_command([*CLI_COMMAND, "train", task, "--minutes", minutes, "--device", device, "--run", path])
        state = Run(path).load_training_state()
        print_result(device, state.step_count, "steps", baseline_steps)
        baseline_steps = baseline_steps or state.step_count
        for activity, seconds in state.seconds_by_activity.items():
            print_result(f"  {activity}", seconds, "s")


if __name__ == "__main__":
    main(*sys.argv[1:])
