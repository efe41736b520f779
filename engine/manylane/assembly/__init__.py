"""From an optimized graph to an executable. It knows no backend by name."""

from manylane.assembly.blocks import Assembly, assemble

__all__ = ["Assembly", "assemble"]
