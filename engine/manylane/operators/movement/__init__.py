"""Operators that make, measure and rearrange tensors, and do no arithmetic on their elements."""
