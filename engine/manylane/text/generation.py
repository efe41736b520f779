"""One generation, as steps between the runs of a network. It never waits for a run itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns
from typing import Any, NamedTuple

import numpy as np

from manylane.errors import DeadlineError, OverloadedError
from manylane.graph import Array
from manylane.profiling.records import Ending, GenerationRecord
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.network import Network
from manylane.runtime.options import Priority
from manylane.text.decoder import DecoderFiles, Feeder
from manylane.text.prefixes import Prefixes
from manylane.text.prompts import Prompt
from manylane.text.sampling import Sampler
from manylane.text.transcript import Transcript

PIECE_TOKENS = 256
"""Of a prompt, in one run. It bounds the run's working memory."""


@dataclass(frozen=True, slots=True)
class Order:
    """The arguments of `stream`, checked."""

    prompt: Prompt
    sampler: Sampler
    max_tokens: int | None
    stops: Sequence[str]
    ignore_eos: bool
    tenant: str
    priority: Priority
    timeout: float | None


class Opening(NamedTuple):
    feeder: Feeder
    ids: Array
    handle: WorkingMemory
    reused: int


class Generation:
    """Call `start`, give `begin` the result of `prepare`, and then `accept` the logits of each
    `next_run` until there is a `reason`. `give_up` ends it at any point when no run is under way.
    """

    transcript: Transcript

    def __init__(
        self, network: Network, files: DecoderFiles, prefixes: Prefixes, order: Order
    ) -> None:
        self.network, self._files, self._prefixes, self._order = network, files, prefixes, order
        self.reason: Ending | None = None
        self._opening: Opening | None = None
        self._answer: list[int] = []
        textless = files.tokenizer.textless
        self._stop_ids = {textless[stop] for stop in order.stops if stop in textless}
        self._started_ns = self._first_ns = self._last_ns = 0
        self._prompt_tokens = self._reused = self._cached = self._running = 0

    def start(self) -> None:
        self._started_ns, self._context = monotonic_ns(), copy_context()

    def prepare(self) -> Opening:
        """The slow part, for any thread. It changes nothing here, so its result may be dropped."""
        files, order = self._files, self._order
        feeder = Feeder(self.network, files.tokenizer)  # The network may have been replaced.
        ids = order.prompt.ids(files.tokenizer, files.template, feeder.vocabulary, files.context)
        return Opening(feeder, ids, *self._prefixes.handle_for(order.tenant, ids))

    def begin(self, opening: Opening) -> None:
        self._opening, order = opening, self._order
        self._prompt_tokens, self._reused = len(opening.ids), opening.reused
        self._cached = opening.reused
        # A chat's answer is a text of its own.
        before = () if order.prompt.is_chat else opening.ids.tolist()
        self.transcript = Transcript(self._files.tokenizer.decode, before, order.stops)

    def next_run(self) -> dict[str, Any]:
        """The arguments of `infer`."""
        assert self._opening is not None
        order, (feeder, prompt, handle, _), start = self._order, self._opening, self._cached
        if self._answer:
            inputs, self._running = feeder.token(self._answer[-1], start), 1
        else:
            ids = prompt[start : start + PIECE_TOKENS]
            inputs, self._running = feeder.piece(ids, start), len(ids)
        return {
            "inputs": inputs,
            "handle": handle,
            "tenant": order.tenant,
            "priority": order.priority,
            "timeout": self.seconds_left(),
        }

    def counts(self) -> tuple[int, int, int]:
        """The tokens of the prompt, those of them that were in a cache, and those generated."""
        return self._prompt_tokens, self._reused, len(self._answer)

    def seconds_left(self) -> float | None:
        timeout = self._order.timeout
        return None if timeout is None else timeout - (monotonic_ns() - self._started_ns) / 1e9

    def accept(self, logits: Array) -> None:
        self._cached += self._running
        if self._cached < self._prompt_tokens:
            return
        order, answer = self._order, self._answer
        token_id = order.sampler.choose(logits[0, -1])
        if token_id in self._files.end_ids and not order.ignore_eos:
            self._finish("eos")
            return
        self._last_ns = monotonic_ns()
        self._first_ns = self._first_ns or self._last_ns
        answer.append(token_id)
        self.transcript.add(token_id)
        if self.transcript.has_stopped or token_id in self._stop_ids:
            self._finish("stop")
        elif len(answer) == order.max_tokens:
            self._finish("max_tokens")
        elif self._prompt_tokens + len(answer) == self._files.context:
            self._finish("context")

    def give_up(self, error: BaseException | None = None) -> None:
        """Frees the state. It may be called again, and from a finalizer on any thread."""
        opening, self._opening = self._opening, None
        # The collector may call it inside the pool's lock. Then the handle's finalizer frees it.
        if opening is not None and not self.network._core.pool.lock._is_owned():
            opening.handle.close()
        if self.reason is None:
            self._end(_reason_of(error), error)

    def timed_out(self) -> DeadlineError:
        """A run's own error would name only the time that was left for that run."""
        return DeadlineError(
            f"network {self.network.name!r}: the timeout of {self._order.timeout:g} s passed "
            f"after {len(self._answer):,} generated tokens"
        )

    def _finish(self, reason: Ending) -> None:
        assert self._opening is not None
        self.transcript.end()
        (_, prompt, handle, _), self._opening = self._opening, None
        ids = np.concatenate([prompt, np.array(self._answer, np.int64)])[: self._cached]
        self._prefixes.park(self._order.tenant, ids, handle)
        self._end("stop" if self.transcript.has_stopped else reason, None)

    def _end(self, reason: Ending, error: BaseException | None) -> None:
        self.reason, core = reason, self.network._core
        if not self._started_ns:
            return
        record = GenerationRecord(
            reason,
            self._order.tenant,
            self._order.priority.name,
            self._context,
            prompt_tokens=self._prompt_tokens,
            reused_tokens=self._reused,
            generated_tokens=len(self._answer),
            first_token_ns=self._first_ns - self._started_ns if self._answer else None,
            later_tokens_ns=self._last_ns - self._first_ns,
            total_ns=monotonic_ns() - self._started_ns,
            error_type=type(error).__name__ if isinstance(error, Exception) else None,
        )
        report = partial(core.events.generation_ended, self.network._identity.label, record)
        if reason == "abandoned":
            # A finalizer may have interrupted a holder of the log's lock.
            core.keeper.submit(report)
        else:
            report()


def _reason_of(error: BaseException | None) -> Ending:
    if isinstance(error, DeadlineError):
        return "timeout"
    if isinstance(error, OverloadedError):
        return "refused"
    return "failed" if isinstance(error, Exception) else "abandoned"
