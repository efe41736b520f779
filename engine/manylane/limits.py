"""The stated limits, each well above what real models need. `docs/limits.md` lists them."""

MAX_TENSOR_BYTES = 4 << 30
MAX_RANK = 32
MAX_LAYERS = 200_000
MAX_NESTING = 32
MAX_FOLDED_BYTES = 64 << 20
"""How far one folded constant may outgrow the constants it is computed from."""
MAX_FOLDED_OPERATIONS = 1 << 33
"""The arithmetic of all the products and sliding windows that are folded in one model."""
MAX_EINSUM_INPUTS = 32
MAX_WINDOW = 1 << 20
"""The largest stride, dilation, padding or number of elements of a sliding window."""
MAX_EMBEDDED_BYTES = 256 << 20
"""The metadata of a TFLite file, and the files embedded in it once they are unpacked."""
MAX_PLAN_STEPS = 1 << 19
"""The calls of kernels in one plan. Very long sequences and rows take many for one layer."""
MAX_RESIZE_TAPS = 1 << 24
"""Along one axis of a Resize: its outputs, times the source elements behind each."""
MAX_STRINGS = 1 << 24
MAX_CHARACTERS = 256 << 20
"""The strings in a tensor that a layer computes, and their lengths together."""
MAX_THREADS = 1024
MAX_SPILL_BYTES = 64 << 30
"""The weights that one runtime may have evicted to disk."""
MAX_KERNEL_CACHE_BYTES = 256 << 20
MAX_NETWORK_CACHE_BYTES = 32 << 30
"""The entries in one folder. The least recently used make room for new ones."""
MAX_TEMPLATE_BYTES = 64 << 20
"""What a runtime keeps of its compilations, for models of the same structure."""
MAX_SEQUENCE_LENGTH = 1 << 20
"""The tensors in one sequence. Together they count as one against `MAX_TENSOR_BYTES`."""
MAX_REQUEST_TENSORS = 4096
"""The inputs, or the outputs, that one HTTP request may name."""
MAX_REQUEST_STRINGS = 1 << 20
"""The elements of one BYTES tensor in an HTTP request."""
DEFAULT_BODY_BYTES = 64 << 20
DEFAULT_HTTP_PENDING = 256
"""The HTTP requests that one tenant may have under way."""
MAX_TEXT_CHARACTERS = 1 << 20
"""How much of a text is tokenized for an embedding or a score."""
MAX_REQUEST_TEXT_BYTES = 8 << 20
MAX_REQUEST_MARKS = 1 << 17
"""A request's JSON, apart from tensors' data: its size, and its commas, colons and brackets."""
MAX_SEQUENCES = 4096
"""Those that one tenant may have open on a server."""
DEFAULT_SEQUENCE_IDLE_SECONDS = 60
MAX_REQUEST_TEXTS = 16_384
"""The texts that one HTTP request may have embedded or ranked."""
