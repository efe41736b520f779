"""Layers that only move elements, and the tiling that other families borrow from them."""
