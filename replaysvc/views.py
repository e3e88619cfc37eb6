"""What a sample of a step table is. Pass one as `view=` wherever batches are made.

Every view starts at a stored step, each as likely as any other. Views also read episode tables.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, Literal, TypeVar

from replaysvc.config import model, values
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import checks_keywords, require_count
from replaysvc.specs.arrays import Array
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Data, Step, Transition

__all__ = ["Hindsight", "NStep", "View", "Window"]


_View = TypeVar("_View", bound=type)


def _checking_keywords(view: _View) -> _View:
    view.__init__ = checks_keywords()(view.__init__)  # type: ignore[misc]
    return view


class View(Generic[Data]):
    """The type of `view=`. `Data` is that of a sample's `data`."""


@_checking_keywords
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
        model.NStep(steps=self.steps, discount=self.discount)  # raises for a bad value


@_checking_keywords
@dataclasses.dataclass(frozen=True)
class Window(View[Step]):
    """`Step`s of consecutive rows, with `mask` and `is_last` in their extras.

    Attributes:
        length: The rows, from the drawn step on.
        end_of_episode: "zero_pad" pads a window that reaches past its episode's last row.
            "continue" runs on into that environment's next episode. "skip" draws no such window.
        first_row_only: "observation", or keys of extras. These get no time dimension.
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


@_checking_keywords
@dataclasses.dataclass(frozen=True)
class Hindsight(View[Transition]):
    """One-step `Transition`s, some with a goal that their episode went on to achieve.

    The discount stays as it was stored, so reaching a new goal does not end the transition.

    Attributes:
        compute_reward: Takes a whole batch of the next observations' `achieved` and of goals, and
            gives their rewards. It runs on the reader's thread.
        share: The part of the transitions that get a new goal and reward.
        goal: The observation's key for the goal. It is replaced in both observations.
        achieved: The observation's key for what has been achieved. The new goal is that of a later
            row of the episode, uniform over those within the table's `max_window`.
    """

    compute_reward: Callable[[Array, Array], Array]
    share: float = 0.8
    goal: str = "desired_goal"
    achieved: str = "achieved_goal"

    def __post_init__(self) -> None:
        if not callable(self.compute_reward):
            raise SpecError(f"compute_reward is {self.compute_reward!r}, expected a function")
        try:
            is_share = 0 <= self.share <= 1
        except TypeError:
            is_share = False
        if not is_share:
            raise SpecError(f"share is {self.share!r}, expected a number from 0 to 1")
