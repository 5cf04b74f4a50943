"""The duration and peak memory of a command: python benchmarks/peak_memory.py train airstriker"""

import sys

from common import CLI_COMMAND, measure_command, print_result

if __name__ == "__main__":
    seconds, gigabytes = measure_command([*CLI_COMMAND, *sys.argv[1:]])
    print_result("time", seconds, "s")
    print_result("peak memory, all processes", gigabytes, "GB")
