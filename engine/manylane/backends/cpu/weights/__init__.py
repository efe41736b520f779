"""The formats that weights are packed in."""
