"""An async, multi-tenant execution engine for neural networks."""
