"""Single layers and common blocks over a grid of shapes, beside the peers."""
