"""A compiled network as plain data: no closure, and no address."""

from manylane.executable.records import (
    Block,
    Blueprint,
    Call,
    Executable,
    Message,
    Output,
    Segment,
    Stage,
)

__all__ = ["Block", "Blueprint", "Call", "Executable", "Message", "Output", "Segment", "Stage"]
