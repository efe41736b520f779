"""Machine code that Python calls directly. Only the compiler's process imports these."""
