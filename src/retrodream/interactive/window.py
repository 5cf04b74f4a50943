"""The window and the keyboard of `retrodream play`."""

import os
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import pygame

from retrodream import envs
from retrodream.config.loader import resolve_config
from retrodream.interactive.play_session import PlaySession
from retrodream.utils.errors import UserError
from retrodream.utils.formatting import format_score

BUTTON_BY_KEY = {
    pygame.K_LEFT: "LEFT",
    pygame.K_RIGHT: "RIGHT",
    pygame.K_UP: "UP",
    pygame.K_DOWN: "DOWN",
    pygame.K_z: "A",
    pygame.K_x: "B",
    pygame.K_c: "C",
    pygame.K_RETURN: "START",
    **{pygame.K_0 + digit: str(digit) for digit in range(10)},
}
TEMPERATURE_CHANGE_BY_KEY = {
    **dict.fromkeys([pygame.K_EQUALS, pygame.K_PLUS, pygame.K_KP_PLUS], 0.1),
    **dict.fromkeys([pygame.K_MINUS, pygame.K_KP_MINUS], -0.1),
}
WINDOW_WIDTH, FRAME_HEIGHT, LINE_HEIGHT = 640, 448, 24
BACKGROUND_COLOR, STATUS_COLOR, HELP_COLOR = (16, 17, 28), (236, 238, 250), (150, 154, 180)
MAX_LAG_SECONDS = 0.1  # a longer delay is not recovered by running faster


def run_play_window(run_or_task: str, recording_directory: Path | None, level: str | None) -> None:
    _initialize_display()
    session = _create_play_session(run_or_task, recording_directory, level)
    _initialize_display()  # again: probing a Gymnasium environment may have shut pygame down
    with closing(session.env):  # which completes a recording, also after Ctrl-C
        speed_messages = _run_event_loop(session)
    pygame.quit()
    for line in [*speed_messages, *(f"Recorded {path}" for path in session.recorded_paths)]:
        print(line, file=sys.stderr)


def _initialize_display() -> None:
    try:
        pygame.display.init()
        has_display = "SDL_VIDEODRIVER" in os.environ or pygame.display.get_driver() not in ("offscreen", "dummy")
    except pygame.error:
        has_display = False
    if not has_display:
        raise UserError("There is no display to open a window on. `retrodream watch RUN` writes a video instead.")
    pygame.font.init()


def _create_play_session(run_or_task: str, recording_directory: Path | None, level: str | None) -> PlaySession:
    if run_or_task not in envs.TASKS and (Path(run_or_task).exists() or "/" in run_or_task.partition(":")[0]):
        import torch

        from retrodream.models.interactive_rollout import InteractiveRollout
        from retrodream.training.run import Run

        torch.set_num_threads(1)
        run = Run(run_or_task)
        family, rollout = run.create_env_family(), InteractiveRollout(run.load_best_agent()[0], run.load_sample_chunk())
    else:
        config = resolve_config({"task": envs.get_task_name(run_or_task)})
        family, rollout = envs.create_env_family(config.task, config.game), None
    if recording_directory:
        if not family.supports_demonstrations:
            raise UserError(f"Only stable-retro games can be recorded, and {family.name} is not one. Drop --record.")
        recording_directory.mkdir(parents=True, exist_ok=True)
    return PlaySession(family, family.list_levels(names=[level] if level else [])[0], rollout, recording_directory)


def _run_event_loop(session: PlaySession) -> list[str]:
    """Run until the user quits. Return a message about the speed of each environment that ran."""
    screen = pygame.display.set_mode((WINDOW_WIDTH, FRAME_HEIGHT + 3 * LINE_HEIGHT + 12))
    font, help_lines = pygame.font.Font(None, 22), _get_help_lines(session)
    simulated_seconds, elapsed_seconds = defaultdict[str, float](float), defaultdict[str, float](float)
    deadline, title = time.monotonic(), ""
    while True:
        start_time = time.monotonic()
        new_keys = set()  # a key that is released before the next frame still counts
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                return [
                    f"The {name} ran at {seconds / elapsed_seconds[name]:.0%} of full speed."
                    for name, seconds in simulated_seconds.items()
                ]
            if event.type == pygame.KEYDOWN:
                new_keys.add(event.key)
                _handle_command_key(session, event.key)
        is_pressed = pygame.key.get_pressed()
        session.advance_frame({button for key, button in BUTTON_BY_KEY.items() if is_pressed[key] or key in new_keys})
        env_name, score = ("dream", session.imagined_score) if session.is_imagining else ("game", session.score)
        if title != (title := _describe_mode(session, env_name)):
            pygame.display.set_caption(f"retrodream: {title}")
        _render_window(screen, font, session, [f"{title.capitalize()}    Score {format_score(score)}", *help_lines])
        deadline = max(deadline + 1 / session.frames_per_second, time.monotonic() - MAX_LAG_SECONDS)
        time.sleep(max(deadline - time.monotonic(), 0))
        simulated_seconds[env_name] += 1 / session.frames_per_second
        elapsed_seconds[env_name] += time.monotonic() - start_time


def _handle_command_key(session: PlaySession, key: int) -> None:
    if key == pygame.K_r:
        session.restart_episode()
    elif session.rollout and key == pygame.K_TAB:
        session.is_agent_acting = not session.is_agent_acting
    elif session.rollout and key == pygame.K_d:
        session.toggle_imagination()
    elif session.rollout and key in TEMPERATURE_CHANGE_BY_KEY:
        session.adjust_temperature(TEMPERATURE_CHANGE_BY_KEY[key])


def _describe_mode(session: PlaySession, env_name: str) -> str:
    mode = f"{'the agent plays' if session.is_agent_acting else 'you play'} the {env_name}"
    return f"{mode}, temperature {session.rollout.imagination.temperature:.2f}" if session.rollout else mode


def _get_help_lines(session: PlaySession) -> list[str]:
    agent_keys = "Tab: you / agent    D: game / dream    + -: temperature    " if session.rollout else ""
    return [session.env_family.keyboard_help, f"{agent_keys}R: restart    Esc: quit"]


def _render_window(screen: pygame.Surface, font: pygame.font.Font, session: PlaySession, lines: list[str]) -> None:
    screen.fill(BACKGROUND_COLOR)
    height, width, _ = (session.env.get_screen() if session.is_imagining else session.frame).shape
    rectangle = pygame.Rect(0, 0, width, height).fit((0, 0, WINDOW_WIDTH, FRAME_HEIGHT))
    image = pygame.image.frombuffer(session.frame.tobytes(), session.frame.shape[1::-1], "RGB")
    screen.blit(pygame.transform.scale(image, rectangle.size), rectangle)
    for row, line in enumerate(lines):
        text = font.render(line, True, HELP_COLOR if row else STATUS_COLOR)
        screen.blit(text, (10, FRAME_HEIGHT + 10 + row * LINE_HEIGHT))
    pygame.display.flip()
