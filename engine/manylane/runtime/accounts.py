"""Who is using how much memory: Python's side of the ledger. The pool's lock guards it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from ctypes import addressof
from typing import NamedTuple

from manylane.errors import OverloadedError
from manylane.graph import Array, DType
from manylane.runtime.rooms import Rooms
from manylane.runtime.weights import Block, Weights
from manylane_workers import Job
from manylane_workers.rules import state
from manylane_workers.rules.state import NEVER


class Account(state.Account):
    """The memory of a tenant or of the runtime. Each block of weights is counted once."""

    __slots__ = (
        "_holders",
        "address",
        "fixed",
        "given_budget",
        "is_forgotten",
        "loads",
        "owner",
        "residents",
        "state_bytes",
        "states",
        "waiting",
    )

    def __init__(self, owner: str, budget: int | None = None) -> None:
        self.owner, self.address = owner, addressof(self)
        self.set_budget(budget)
        self.residents: OrderedDict[Occupant | State, None] = OrderedDict()
        """The least recently used is first."""
        self.states: dict[State, None] = {}
        """A tenant's, resident or not."""
        self.state_bytes = 0
        """The part of `weights` that is state."""
        self.waiting: OrderedDict[Claim, None] = OrderedDict()
        self.loads: dict[object, None] = {}
        """Those that are under way and have memory `aside`. The oldest is first."""
        self.is_forgotten = False
        self.fixed = 0
        """The part of `aside` that is the objects of a strict tenant's networks."""
        self._holders: dict[Block, int] = {}

    def set_budget(self, budget: int | None) -> None:
        self.given_budget, self.budget = budget, min(budget or NEVER, NEVER)

    def full_of_inputs(self) -> OverloadedError:
        return OverloadedError(f"the inputs of waiting requests fill the budget of {self.owner}")

    def missing_bytes(self, occupant: Occupant | State) -> int:
        if occupant in self.residents:
            return 0
        if isinstance(occupant, State):
            return occupant.nbytes
        return sum([each.nbytes for each in occupant.weights.blocks if each not in self._holders])

    def add(self, occupant: Occupant) -> int:
        """Gives the bytes that it has added."""
        added, holders = 0, self._holders
        for block in occupant.weights.blocks:
            holders[block] = count = holders.get(block, 0) + 1
            added += block.nbytes if count == 1 else 0
        self.weights += added
        self.residents[occupant] = None
        return added

    def count_state(self, state: State, is_resident: bool) -> None:
        """It bears a second call."""
        if is_resident != (state in self.residents):
            change = state.nbytes if is_resident else -state.nbytes
            self.weights, self.state_bytes = self.weights + change, self.state_bytes + change
            if is_resident:
                self.residents[state] = None
            else:
                del self.residents[state]

    def remove(self, occupant: Occupant) -> None:
        del self.residents[occupant]
        for block in occupant.weights.blocks:
            if (left := self._holders.pop(block) - 1) > 0:
                self._holders[block] = left
            else:
                self.weights -= block.nbytes


class Occupant(state.Residence):
    """A load's weights, as the budgets see them."""

    __slots__ = (
        "address",
        "fixed_bytes",
        "is_admitted",
        "is_awaited",
        "moved",
        "name",
        "owner",
        "weights",
    )

    def __init__(
        self, name: str, weights: Weights, owner: Account, moved: Callable[[bool], None]
    ) -> None:
        self.name, self.weights, self.owner = name, weights, owner
        self.address, self.account_address = addressof(self), owner.address
        self.moved = moved
        """Told False after each eviction, and True after each return from one."""
        self.fixed_bytes = 0
        """Its network's part of `Account.fixed`."""
        self.is_admitted = self.is_awaited = False

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


class State:
    """What a handle carries from one run to the next, as the budgets see it."""

    def __init__(self, owner: Account) -> None:
        self.owner = owner
        """That of the tenant of its latest run."""
        self.home: dict[State, None] | None = None
        """The states of the version that it is for. None while it is at its start."""
        self.values: list[Array] = []
        self.rooms: Rooms | None = None
        """The memory that its values begin, if they can grow there."""
        self.spilled: list[Spilled] = []
        self.nbytes, self.resident = 0, True
        self.claim: Claim | None = None
        self.turn = 0
        """It changes with each use, so that a late result cannot undo a later one."""
        self.is_parked = False
        """Whether eviction may lose it."""

    @property
    def pins(self) -> bool:
        return self.claim is not None and self.claim.pins_state


class Spilled(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    offset: int
    nbytes: int


class Claim(Job):
    """A job that needs an occupant resident, and memory that `payer` is charged for."""

    __slots__ = ("occupant", "payer")
    occupant: Occupant
    payer: Account
    carried: State | None = None
    """It needs that resident too."""
    pins_state = False
    parked_in: Account | None = None
    slack_bytes = 0
    """The part of `extra_bytes` that it could do without."""

    def unpin_state(self) -> bool:
        """With the pool's lock. Lets go of `carried` if it can, and says whether it has."""
        return False

    @staticmethod
    def bare(occupant: Occupant) -> Claim:
        """One for the weights alone. It is never run, and no pool accepts it."""
        claim = Claim(0, occupant.owner.address, occupant.address)
        claim.address, claim.occupant, claim.payer = 0, occupant, occupant.owner
        return claim
