"""Baseline policies, which ignore the observation."""

from dataclasses import dataclass, field

import numpy as np

from retrodream.envs.actions import ActionSpace
from retrodream.models.policy import Policy, PolicyInput, PolicyOutput
from retrodream.utils.errors import UserError


@dataclass
class RandomPolicy(Policy):
    actions: ActionSpace
    repeat_probability: float = 0  # repeating the last action explores further

    def __post_init__(self) -> None:
        self.state_size = self.actions.size

    def select_actions(self, inputs: PolicyInput) -> PolicyOutput:
        # The low digits of a uniform number are uniform too, and almost independent of the high ones.
        is_repeated = (inputs.uniform_noise[:, 0] * 1024 % 1 < self.repeat_probability) & (inputs.step_counts > 0)
        actions = np.where(is_repeated[:, None], inputs.states, self.actions.sample_actions(inputs.uniform_noise))
        return PolicyOutput(actions, actions)


@dataclass
class ConstantPolicy(Policy):
    action: np.ndarray  # [A]

    def select_actions(self, inputs: PolicyInput) -> PolicyOutput:
        return PolicyOutput(np.tile(self.action, (len(inputs.states), 1)), inputs.states)


@dataclass
class JerkPolicy(Policy):
    """The Retro Contest's scripted baseline: run right, jump at random, and backtrack without progress.

    A candidate with an entry in `action_sequences` replays that sequence [T, A] instead, then presses nothing.
    """

    actions: ActionSpace
    action_sequences: dict[int, np.ndarray] = field(default_factory=dict)
    state_size = 4

    RIGHT_STEPS, LEFT_STEPS, JUMP_STEPS, JUMP_PROBABILITY = 100, 70, 4, 0.1

    def __post_init__(self) -> None:
        if not {"LEFT", "RIGHT", "B"} <= {button for name in self.actions.names for button in name.split("+")}:
            raise UserError("JERK needs a game with the buttons LEFT, RIGHT and B. Use the random policy here.")
        find_action = self.actions.find_nearest_action
        self._moves = np.array([[find_action([key]), find_action([key, "B"])] for key in ("RIGHT", "LEFT")])
        self._no_action = find_action([])

    def select_actions(self, inputs: PolicyInput) -> PolicyOutput:
        is_left, remaining_steps, start_scores, jump_steps = inputs.states.T
        is_new_move = remaining_steps == 0
        is_stuck = (is_left == 0) & (inputs.step_counts > 0) & (inputs.scores.astype(np.float32) <= start_scores)
        is_left = np.where(is_new_move, is_stuck, is_left)
        remaining_steps = np.where(is_new_move, np.where(is_stuck, self.LEFT_STEPS, self.RIGHT_STEPS), remaining_steps)
        start_scores = np.where(is_new_move, inputs.scores, start_scores)
        jump_steps = np.where(is_new_move, 0, jump_steps)
        starts_jump = (jump_steps == 0) & (inputs.uniform_noise[:, 0] < self.JUMP_PROBABILITY)
        jump_steps = np.where(starts_jump, self.JUMP_STEPS, jump_steps)
        actions = self._moves[is_left.astype(int), (jump_steps > 0).astype(int)]
        for row, (candidate, step_index) in enumerate(zip(inputs.candidates, inputs.step_counts)):
            if (sequence := self.action_sequences.get(candidate)) is not None:
                actions[row] = sequence[step_index] if step_index < len(sequence) else self._no_action
        return PolicyOutput(
            actions, np.stack([is_left, remaining_steps - 1, start_scores, (jump_steps - 1).clip(0)], 1)
        )
