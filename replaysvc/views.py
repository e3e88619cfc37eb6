"""What a sample of a buffer or of a step table is. Pass one as `view=`.

A view starts at a stored step. Each step that it can serve is as likely as any other, or as its
priority says. Views also read episode tables.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, Literal

from replaysvc.config import kinds, values
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.arrays import Array
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Data, Step, Transition

__all__ = ["Hindsight", "NStep", "View", "Window"]


class View(Generic[Data]):
    """The type of `view=`. `Data` is that of a sample's `data`."""


@dataclasses.dataclass(frozen=True)
class NStep(View[Transition]):
    """The `Transition`s that an n-step table with `short_starts: false` would hold.

    Attributes:
        steps: The most steps in a transition, which spans one more row.
        discount: The agent's discount, or a nest of them like the rewards.
    """

    steps: int
    discount: float | Nest

    def __post_init__(self) -> None:
        steps, discount = self.steps, self.discount
        # A view may be made for each batch, so the usual values skip the model's slower check.
        if not (type(steps) is int and type(discount) is float and 0 <= discount <= 1 <= steps):
            kinds.NStep(steps=steps, discount=discount)


@dataclasses.dataclass(frozen=True)
class Window(View[Step]):
    """`Step`s of consecutive rows, with `mask` and `is_last` in their extras.

    Attributes:
        length: The rows, from the drawn step on.
        end_of_episode: "zero_pad" pads a window that reaches past its episode's last row.
            "continue" runs on into that environment's next episode. "skip" draws no such window.
        first_row_only: "observation", or keys of extras. These get no time dimension. With
            "observation", an episode's last row holds nothing, and is padding.
    """

    length: int
    end_of_episode: Literal["zero_pad", "continue", "skip"] = "zero_pad"
    first_row_only: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_count(self.length, "length")
        try:
            ending = values.choice(self.end_of_episode, ("zero_pad", "continue", "skip"))
        except SpecError as error:
            raise SpecError(f"end_of_episode: {error}") from None
        names = self.first_row_only
        object.__setattr__(self, "end_of_episode", ending)
        object.__setattr__(
            self, "first_row_only", (names,) if isinstance(names, str) else (*names,)
        )


@dataclasses.dataclass(frozen=True)
class Hindsight(View[Transition]):
    """One-step `Transition`s, some with a goal that their episode went on to achieve.

    Attributes:
        compute_reward: Takes a whole batch of the next observations' `achieved` and of goals, and
            gives their rewards.
        share: The part of the transitions that get a new goal and reward.
        goal: The observation's key for the goal. It is replaced in both observations.
        achieved: The observation's key for what has been achieved. The new goal is that of a later
            row of the episode, uniform over all that it has so far.
        compute_terminated: Takes the same, and gives whether each goal is reached. A transition
            with a new goal then ends where it reaches that, and not where it only reached its old
            one. Without it, the discount stays as it was stored.
    """

    compute_reward: Callable[[Array, Array], Array]
    share: float = 0.8
    goal: str = "desired_goal"
    achieved: str = "achieved_goal"
    compute_terminated: Callable[[Array, Array], Array] | None = None

    def __post_init__(self) -> None:
        for name in ("compute_reward", "compute_terminated"):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == "compute_reward"):
                raise SpecError(f"{name} is {function!r}, expected a function")
        try:
            is_share = 0 <= self.share <= 1
        except TypeError:
            is_share = False
        if not is_share:
            raise SpecError(f"share is {self.share!r}, expected a number from 0 to 1")
