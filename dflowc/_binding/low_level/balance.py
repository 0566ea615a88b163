"""Where the outputs of a scatter or gather node lie in a grid of work."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class AffinityPolicy(enum.IntEnum):
    """Which cells of the grid stay on one replica of the next node: any, each row, or each column."""

    NONE = 0
    ROW = 1
    COLUMN = 2


@dataclass
class BalanceWeight:
    """A grid of `rows` by `columns`. `matrix` has each cell's cost, row by row, flat or nested; None is all 1."""

    rows: int = 1
    columns: int = 1
    matrix: Any = None


@dataclass
class BalanceConfig:
    """Places messages in the grid `balance_weight`. `data_pos` has a (row, column) for each message sent."""

    affinity_policy: AffinityPolicy = AffinityPolicy.NONE
    balance_weight: BalanceWeight = field(default_factory=BalanceWeight)
    data_pos: Sequence[tuple[int, int]] = ()

    def set_affinity_policy(self, policy: AffinityPolicy) -> None:
        """`policy` must be ROW or COLUMN in a gather node, and NONE in a scatter node."""
        self.affinity_policy = policy

    def set_balance_weight(self, weight: BalanceWeight) -> None:
        """`weight` gives the grid's size and the cost of its cells."""
        self.balance_weight = weight

    def set_data_pos(self, positions: Sequence[tuple[int, int]]) -> None:
        """`positions` has a (row, column) for each message sent."""
        self.data_pos = positions


@dataclass
class OutOptions:
    """The options of `set_output`. `balance_config` is for a scatter or gather node."""

    balance_config: BalanceConfig | None = None

    def mutable_balance_config(self) -> BalanceConfig:
        """Gives `balance_config`, after creating it if there is none."""
        self.balance_config = self.balance_config or BalanceConfig()
        return self.balance_config
