"""The duration of each short command, from the shell and from Python, on each run.

python benchmarks/commands.py RUN...
"""

import shutil
import subprocess
import sys
import time

from common import CLI_COMMAND, get_temporary_path, print_result

import retrodream


def time_call(name, function):
    start_time = time.monotonic()
    function()
    print_result(name, time.monotonic() - start_time, "s")


def time_command(name, *arguments):
    time_call(name, lambda: subprocess.run([*CLI_COMMAND, *map(str, arguments)], check=True, capture_output=True))


def time_run_commands(run):
    time_command("  watch, 300 steps", "watch", run, "--steps", 300)
    time_command("  dream, 300 steps", "dream", run)
    time_command("  evaluate, 2 episodes", "evaluate", run, "--episodes", 2)
    time_command("  report", "report", run)
    print_result("    file size", (run / "report.html").stat().st_size / 1e6, "MB")
    time_call("  Python: load", lambda: retrodream.load(run))
    time_call("  Python: dream_env and reset", lambda: retrodream.dream_env(run).reset())
    time_call("  Python: evaluate, 2 episodes", lambda: retrodream.evaluate(run, 2, quiet=True))
    time_call("  Python: report", lambda: retrodream.report(run))
    for log_path in run.glob("*.jsonl"):
        log_path.write_bytes(10 * log_path.read_bytes())
    time_call("  Python: report, logs ten times as long", lambda: retrodream.report(run))


def main(*run_paths):
    for arguments in (["--help"], ["tasks"], ["rom", "list"]):
        time_command(" ".join(arguments), *arguments)
    time_call("import, with torch", lambda: retrodream.load)
    for index, run_path in enumerate(run_paths):
        print(run_path)
        copy_path = get_temporary_path(str(index))
        shutil.copytree(run_path, copy_path, ignore=shutil.ignore_patterns("data"))
        time_run_commands(copy_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
