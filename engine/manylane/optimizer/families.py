"""Sets of operators that the passes treat alike."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")

ELEMENTWISE = _names(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Probit Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where
    Xor"""
)
"""Each element of the output comes from the same element of the broadcast inputs."""

JUMPS = _names(
    """Acos Acosh Asin Atanh BitCast Ceil Floor Forest Hardmax Lookup MaxRoiPool Mod OneHot Range
    Round Shrink Sign ThresholdedRelu"""
)
"""From floats to floats, these can turn the last bit of an input into a step, or into NaN."""

SPATIAL = _names(
    """AveragePool Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool MaxPool SpaceToDepth"""
)
"""These have the attribute `channels_last`."""

REDUCTIONS = _names(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)

ALONG_AXIS = _names("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax Split TopK")
"""These work on each line of their first input along the attribute `axis`."""
