"""A folder for each family of layers. Only the compiler's process imports their `kernels`."""
