"""The numbers that the TFLite schema gives to operators, element types and options."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

_BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY
    STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
    STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
    STABLEHLO_CBRT STABLEHLO_CASE
"""
BUILTINS = dict(enumerate(_BUILTINS.split()))

ELEMENT_TYPES: dict[int, DTypeLike] = {
    0: np.float32,
    1: np.float16,
    2: np.int32,
    3: np.uint8,
    4: np.int64,
    5: object,
    6: np.bool_,
    7: np.int16,
    8: np.complex64,
    9: np.int8,
    10: np.float64,
    11: np.complex128,
    12: np.uint64,
    13: np.void,  # the handle of a resource variable
    15: np.uint32,
    16: np.uint16,
    17: np.int8,
    18: ml_dtypes.bfloat16,
    19: np.int8,
    20: np.uint8,
}
PACKED_BITS = {17: 4, 19: 2, 20: 4}
"""The element types that are narrower than a byte. They are widened as they are read."""

STATE_SLOTS = {
    "RNN": (4,),
    "SVDF": (4,),
    "LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
}
"""The inputs that an operator changes in place. Those of a forward cell come first."""

OPTIONS = {
    1: ("CONV_2D", "padding:b stride_w:i stride_h:i activation:b dilation_w:i dilation_h:i -"),
    2: (
        "DEPTHWISE_CONV_2D",
        "padding:b stride_w:i stride_h:i - activation:b dilation_w:i dilation_h:i",
    ),
    5: (
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
        "padding:b stride_w:i stride_h:i width:i height:i activation:b",
    ),
    6: ("SVDF", "rank:i activation:b asymmetric:?"),
    7: ("RNN", "activation:b asymmetric:?"),
    8: ("FULLY_CONNECTED", "activation:b weights_format:b keep_dims:? asymmetric:? -"),
    9: ("SOFTMAX", "beta:f"),
    10: ("CONCATENATION", "axis:i activation:b"),
    11: ("ADD", "activation:b -"),
    12: ("L2_NORMALIZATION", "activation:b"),
    13: ("LOCAL_RESPONSE_NORMALIZATION", "radius:i bias:f alpha:f beta:f"),
    14: ("LSTM", "activation:b cell_clip:f projection_clip:f kernel_type:b asymmetric:?"),
    15: ("RESIZE_BILINEAR", "- - align_corners:? half_pixel:?"),
    17: ("RESHAPE", "new_shape:ints"),
    19: ("SPACE_TO_DEPTH", "block_size:i"),
    21: ("MUL", "activation:b"),
    23: ("GATHER", "axis:i batch_dims:i"),
    27: ("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", "keep_dims:?"),
    28: ("SUB", "activation:b -"),
    29: ("DIV", "activation:b"),
    30: ("SQUEEZE", "axes:ints"),
    31: ("UNIDIRECTIONAL_SEQUENCE_RNN", "time_major:? activation:b asymmetric:?"),
    32: (
        "STRIDED_SLICE",
        "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_mask:i offset:?",
    ),
    35: ("SPLIT", "-"),
    37: ("CAST", "- -"),
    40: ("ARG_MAX", "-"),
    49: ("TRANSPOSE_CONV", "padding:b stride_w:i stride_h:i activation:b -"),
    50: ("SPARSE_TO_DENSE", "-"),
    55: ("SHAPE", "-"),
    57: ("ARG_MIN", "-"),
    58: ("FAKE_QUANT", "low:f high:f bits:i narrow_range:?"),
    59: ("PACK", "- axis:i"),
    61: ("ONE_HOT", "axis:i"),
    64: ("UNPACK", "- axis:i"),
    69: (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        "activation:b cell_clip:f projection_clip:f merge:? time_major:? asymmetric:?",
    ),
    70: ("BIDIRECTIONAL_SEQUENCE_RNN", "time_major:? activation:b merge:? asymmetric:?"),
    71: (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "activation:b cell_clip:f projection_clip:f time_major:? asymmetric:? diagonal:?",
    ),
    74: ("RESIZE_NEAREST_NEIGHBOR", "align_corners:? half_pixel:?"),
    75: ("LEAKY_RELU", "alpha:f"),
    77: ("MIRROR_PAD", "symmetric:b"),
    79: ("SPLIT_V", "-"),
    80: ("UNIQUE", "-"),
    87: ("REVERSE_SEQUENCE", "time_axis:i batch_axis:i"),
    92: ("IF", "then_index:i else_index:i"),
    93: ("WHILE", "condition_index:i body_index:i"),
    94: ("DEPTH_TO_SPACE", "block_size:i"),
    101: ("BATCH_MATMUL", "adjoint_a:? adjoint_b:? asymmetric:?"),
    102: ("CUMSUM", "exclusive:? reverse:?"),
    103: ("CALL_ONCE", "index:i"),
    106: (
        "CONV_3D CONV_3D_TRANSPOSE",
        "padding:b stride_d:i stride_w:i stride_h:i activation:b "
        "dilation_d:i dilation_w:i dilation_h:i",
    ),
    111: ("VAR_HANDLE", "container:text name:text"),
    115: ("BUCKETIZE", "boundaries:floats"),
    116: ("GELU", "approximate:?"),
}
"""Each table of options by its number in the union: the operators that read it, and a keyword and
a `struct` code per field. A dash stands for a field that only repeats what the tensors say.
"""

SECOND_OPTIONS = {21: ("STABLEHLO_COMPOSITE", "- index:i - - -")}
"""The same for the second union. A composite's decomposition has its attributes built in."""
