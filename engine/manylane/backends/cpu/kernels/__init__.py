"""Kernel source. Only the compiler's process imports it; lowering names kernels by string."""
