"""Action vectors for the networks, and their conversion to an environment's own actions."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from retrodream.utils.errors import UserError, make_unknown_name_error

NOOP = "NONE"


class ActionSpace(BaseModel, ignored_types=(cached_property,), ser_json_inf_nan="strings"):
    """A vector is one-hot groups (`choices`), zeros and ones (`buttons`) or in [-1, 1] (`continuous`).

    The environment's action is `clip(vector @ matrix + offset, low, high)`. The field names are keys of run.json.
    """

    kind: Literal["choices", "buttons", "continuous"]
    names: list[str]
    groups: list[int] = []
    matrix: list[list[float]]
    offset: list[float]
    low: list[float] | None = None
    high: list[float] | None = None
    shape: list[int]
    dtype: str

    def __eq__(self, other: object) -> bool:
        # pydantic's comparison includes cached arrays, and raises once both sides have them.
        return isinstance(other, ActionSpace) and self.model_dump() == other.model_dump()

    @classmethod
    def from_table(cls, actions_by_name: Mapping[str, Any], dtype: str) -> "ActionSpace":
        """Create a discrete space of named environment actions."""
        rows = np.array(list(actions_by_name.values()), float)
        matrix = rows.reshape(len(rows), -1)
        return cls(
            kind="choices",
            names=list(actions_by_name),
            groups=[len(rows)],
            matrix=matrix.tolist(),
            offset=[0] * matrix.shape[1],
            shape=list(rows.shape[1:]),
            dtype=dtype,
        )

    @classmethod
    def from_combos(cls, combos: Sequence[str], pad: Sequence[str | None]) -> "ActionSpace":
        """Create a discrete space of button combinations such as "RIGHT+B"."""
        return cls.from_table({combo: [button in combo.split("+") for button in pad] for combo in combos}, "int8")

    @classmethod
    def from_buttons(cls, names: Sequence[str], pad: Sequence[str | None]) -> "ActionSpace":
        """Create a multi-binary space of independent buttons."""
        return cls.from_combos(names, pad).model_copy(update={"kind": "buttons", "groups": []})

    @property
    def size(self) -> int:
        return len(self.names)

    @cached_property
    def _affine_transform(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.matrix), np.array(self.offset)

    def to_env_action(self, vector: np.ndarray) -> Any:
        """Convert `vector` [A] to the environment's own action."""
        matrix, offset = self._affine_transform
        action = vector @ matrix + offset
        if self.low is not None:
            action = action.clip(self.low, self.high)
        return action.astype(self.dtype).reshape(self.shape)[()]

    def from_env_actions(self, actions: np.ndarray) -> np.ndarray:
        """Invert `to_env_action`: [N, ...] -> vectors [N, A]. An action outside the space is an error."""
        matrix, offset = self._affine_transform
        if actions.dtype.kind not in "biuf" or not np.isfinite(actions).all():
            raise UserError(f"Actions must be finite numbers, not {actions.dtype} values such as {actions[0]}.")
        targets = actions.reshape(len(actions), -1) - offset
        if self.kind == "choices":  # groups set disjoint columns, so each has its own nearest option
            vectors = self.sample_actions(2 * targets @ matrix.T - np.square(matrix).sum(1))
        else:
            vectors = targets @ np.linalg.pinv(matrix)
        if self.kind == "buttons":
            vectors = (vectors > 0.5).astype(float)
        is_invalid = ~np.isclose(vectors @ matrix, targets, atol=1e-4).all(1)
        if is_invalid.any():
            raise UserError(f"{actions[is_invalid][0]} is not one of this run's actions: {', '.join(self.names)}.")
        return vectors.astype(np.float32)

    def sample_actions(self, uniform_noise: np.ndarray) -> np.ndarray:
        """Map `uniform_noise` [B, A] in [0, 1) to uniformly distributed action vectors [B, A]."""
        if self.kind == "continuous":
            return 2 * uniform_noise - 1
        if self.kind == "buttons":
            return (uniform_noise > 0.5).astype(np.float32)
        groups = np.split(uniform_noise, np.cumsum(self.groups[:-1], dtype=int), axis=1)
        return np.hstack([np.eye(group.shape[1], dtype=np.float32)[group.argmax(1)] for group in groups])

    def find_nearest_action(self, pressed_buttons: Collection[str]) -> np.ndarray:
        """Return the vector [A] that is nearest to `pressed_buttons`. A tie goes to the lower index."""
        if self.kind != "choices":
            vector = np.array([name in pressed_buttons for name in self.names], np.float32)
            if self.kind == "continuous" and "RIGHT" in self.names and "LEFT" in pressed_buttons:
                vector[self.names.index("RIGHT")] -= 1  # LEFT is the negative direction of that axis
            return vector
        distance = np.array([len((set(name.split("+")) - {NOOP}) ^ set(pressed_buttons)) for name in self.names])
        return self.sample_actions(-distance[None])[0]

    def parse_action(self, text: str) -> np.ndarray:
        """Return the vector [A] for `text`, such as "RIGHT+B"."""
        valid_words = {word for name in self.names for word in name.split("+")} | {NOOP}
        words = {word.strip().upper() for word in text.split("+")}
        for word in sorted(words - valid_words):
            raise make_unknown_name_error("button", word, sorted(valid_words))
        vector = self.find_nearest_action(words - {NOOP})
        selected_words = {word for index in np.flatnonzero(vector) for word in self.names[index].split("+")}
        if words - {NOOP} - selected_words or (len(self.groups) == 1 and selected_words - {NOOP} - words):
            raise UserError(f"{text!r} is not one of the actions of this task. Choose from: {', '.join(self.names)}.")
        return vector
