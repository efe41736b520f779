"""Which outputs feed which inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Literal, TypeAlias

from manylane.errors import UsageError
from manylane.graph import Graph, StatePair

WantedState: TypeAlias = Mapping[str, str] | Literal["auto"]

_RECURRENT = {"state": "stateN", "h": "hn", "c": "cn", "h0": "hn", "c0": "cn"}


def choose_pairs(graph: Graph, wanted: WantedState) -> None:
    """Adds to `graph.state`, and moves its inputs and outputs to the end, in its order."""
    inputs, outputs = [x.name for x in graph.inputs], [y.name for y in graph.outputs]
    if wanted == "auto":
        taken = {pair.input for pair in graph.state}
        wanted = _usual_pairs([name for name in inputs if name not in taken], set(outputs))
        if not wanted and not taken:
            raise UsageError(
                f"state='auto' finds no state among the inputs {inputs} and the outputs {outputs}: "
                "name the pairs, as in state={'input': 'output'}"
            )
    for name, output in wanted.items():
        name = name if name in inputs else graph.aliases.get(name, name)
        if name not in inputs:
            raise UsageError(f"state names the input {name!r}, and the inputs are {inputs}")
        if output not in outputs:
            raise UsageError(f"state names the output {output!r}, and the outputs are {outputs}")
        graph.state.append(StatePair(name, output))
    for side, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        names = [getattr(pair, side) for pair in graph.state]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise UsageError(f"state names the {side} {name!r} twice")
        places = {name: place for place, name in enumerate(names)}
        tensors.sort(key=lambda tensor: places.get(tensor.name, -1))
    carried = {pair.input for pair in graph.state}
    graph.aliases = {alias: name for alias, name in graph.aliases.items() if name not in carried}


def _usual_pairs(inputs: list[str], outputs: set[str]) -> dict[str, str]:
    pairs = {}
    for name in inputs:
        guesses = [name.replace(past, "present", 1) for past in ("past_key_values", "past")]
        for guess in guesses if "past" in name else [_RECURRENT.get(name)]:
            if guess in outputs:
                pairs[name] = guess
    return pairs
