"""The stated limits, each well above what real models need. `docs/limits.md` lists them."""

MAX_TENSOR_BYTES = 4 << 30
MAX_RANK = 32
MAX_LAYERS = 200_000
MAX_NESTING = 32
MAX_FOLDED_BYTES = 64 << 20
"""How far one folded constant may outgrow the constants it is computed from."""
MAX_WINDOW = 1 << 20
"""The largest stride, dilation, padding or number of elements of a sliding window."""
MAX_EMBEDDED_BYTES = 256 << 20
"""The metadata of a TFLite file, and the files embedded in it once they are unpacked."""
MAX_THREADS = 1024
MAX_SPILL_BYTES = 64 << 30
"""The weights that one runtime may have evicted to disk."""
MAX_SEQUENCE_LENGTH = 1 << 20
"""The tensors in one sequence. Together they count as one against `MAX_TENSOR_BYTES`."""
