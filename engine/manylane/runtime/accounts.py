"""Who is using how much memory. `Memory` guards all of this with its lock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from manylane.runtime.pages import Arena
from manylane.runtime.weights import Block, Weights


class Account:
    """The resident weights of a tenant or of the runtime, each block counted once."""

    def __init__(self, owner: str, budget: int | None = None) -> None:
        self.owner = owner
        self.budget = budget
        self.weight_bytes = 0
        self._blocks: Counter[Block] = Counter()

    def missing_bytes(self, weights: Weights) -> int:
        return sum(block.nbytes for block in weights.blocks if block not in self._blocks)

    def add(self, weights: Weights) -> None:
        self.weight_bytes += self.missing_bytes(weights)
        self._blocks.update(weights.blocks)

    def remove(self, weights: Weights) -> None:
        for block in weights.blocks:
            self._blocks[block] -= 1
            if not self._blocks[block]:
                del self._blocks[block]
                self.weight_bytes -= block.nbytes


class Occupant:
    """A load's weights, as the budgets see them."""

    def __init__(
        self, name: str, weights: Weights, account: Account, moved: Callable[[bool], None]
    ) -> None:
        self.name = name
        self.weights = weights
        self.account = account
        self.moved = moved
        """Told False after each eviction, and True after each return from one."""
        self.resident = False
        self.last_used_ns = 0


class Lease:
    """One run's hold on memory. While it is granted, its occupant stays resident."""

    __slots__ = ("account", "arena", "nbytes", "occupant", "own_arena", "refusal", "since_ns")

    def __init__(
        self, occupant: Occupant, account: Account, own_arena: Arena | None = None
    ) -> None:
        self.occupant = occupant
        self.account = account
        """That of the request's tenant, which pays for the arena."""
        self.own_arena = own_arena
        """That of the request's handle, if it has one."""
        self.since_ns = 0
        """When it was granted, or began to wait."""
        self.arena: Arena | None = None
        self.nbytes = 0
        self.refusal: Exception | None = None
