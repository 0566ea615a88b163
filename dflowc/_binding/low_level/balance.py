"""Where the outputs of a scatter or gather node lie in a grid of work."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class AffinityPolicy(enum.IntEnum):
    NONE = 0
    ROW = 1
    COLUMN = 2


@dataclass
class BalanceWeight:
    rows: int = 1
    columns: int = 1
    # Flat or nested, row by row. None is all 1.
    matrix: Any = None


@dataclass
class BalanceConfig:
    affinity_policy: AffinityPolicy = AffinityPolicy.NONE
    balance_weight: BalanceWeight = field(default_factory=BalanceWeight)
    # A row and a column for each message that is sent with it.
    data_pos: Sequence[tuple[int, int]] = ()

    def set_affinity_policy(self, policy: AffinityPolicy) -> None:
        self.affinity_policy = policy

    def set_balance_weight(self, weight: BalanceWeight) -> None:
        self.balance_weight = weight

    def set_data_pos(self, positions: Sequence[tuple[int, int]]) -> None:
        self.data_pos = positions


@dataclass
class OutOptions:
    balance_config: BalanceConfig | None = None

    def mutable_balance_config(self) -> BalanceConfig:
        self.balance_config = self.balance_config or BalanceConfig()
        return self.balance_config
