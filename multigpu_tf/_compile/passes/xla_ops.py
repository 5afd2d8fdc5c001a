"""The ops that are handed to XLA.

A list, because an op that XLA rejects fails only when the step runs. Random ops are left out, as
XLA ignores their seeds, and so are ops whose output shape depends on the data.
"""

CONVOLUTIONS = frozenset(
    """
    Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2
    Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput
    """.split()
)

# On a CPU, compiling these makes some models faster, but most up to 3 times slower, and 20 times
# inside XLA's loop.
SLOW_ON_CPU = CONVOLUTIONS | frozenset("AvgPool AvgPoolGrad MaxPool MaxPoolGrad".split())

VARIABLE_ACCESS = frozenset(
    """
    AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceApplyAdadelta
    ResourceApplyAdagrad ResourceApplyAdam ResourceApplyCenteredRMSProp
    ResourceApplyGradientDescent ResourceApplyMomentum ResourceApplyRMSProp
    """.split()
)

CONTROL_FLOW = frozenset("Enter Exit LoopCond Merge NextIteration Switch".split())

COMPUTATION = CONVOLUTIONS | frozenset(
    """
    Abs Add AddN AddV2 All Any ArgMax ArgMin Atan Atan2 AvgPool AvgPoolGrad BatchMatMul
    BatchMatMulV2 BiasAdd BiasAddGrad BroadcastGradientArgs BroadcastTo Cast Ceil ClipByValue
    ConcatOffset ConcatV2 Const Cos Cosh Cumsum DivNoNan DynamicStitch Einsum Elu EluGrad Equal Erf
    Exp ExpandDims Expm1 Fill Floor FloorDiv FloorMod FusedBatchNormGradV3 FusedBatchNormV3 Greater
    GreaterEqual Identity IdentityN InvertPermutation IsFinite IsNan L2Loss LeakyRelu LeakyReluGrad
    Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max MaxPool
    MaxPoolGrad Maximum Mean Min Minimum Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad
    Pow PreventGradient Prod Range Rank RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Reshape
    ReverseV2 Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad
    Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad
    SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
    StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose Unpack
    ZerosLike
    """.split()
)

# XLA clamps an index that is out of range, where TensorFlow raises, so these are compiled only
# where the index cannot be, or where `bounds` checks it.
INDEXING = frozenset({"GatherV2", "TensorScatterUpdate"})

DATA_DEPENDENT_SHAPES = frozenset(
    "DynamicPartition ListDiff NonMaxSuppressionV3 Unique UniqueV2 Where".split()
)

# The inputs that are shapes, axes or positions. XLA compiles anew for each of their values, and
# cannot do so within its loop; or it clamps a slice's start, where TensorFlow raises.
CONSTANT_INPUTS = {
    name: inputs
    for inputs, names in [
        (slice(None), "BroadcastGradientArgs ConcatOffset InvertPermutation Range"),
        (slice(1), "AvgPoolGrad Conv2DBackpropInput Conv3DBackpropInputV2 Fill Split"),
        (slice(1), "DepthwiseConv2dNativeBackpropInput"),
        (slice(1, 2), "Conv2DBackpropFilter Conv3DBackpropFilterV2 OneHot"),
        (slice(1, 2), "DepthwiseConv2dNativeBackpropFilter"),
        (slice(1, None), "All Any ArgMax ArgMin BroadcastTo Cumsum ExpandDims Max Mean Min Pad"),
        (slice(1, None), "Prod Reshape ReverseV2 Slice SplitV StridedSlice Sum Tile Transpose"),
        (slice(2, None), "GatherV2 ScatterNd UnsortedSegmentSum"),
        (slice(-1, None), "ConcatV2"),
        (slice(4), "StridedSliceGrad"),
    ]
    for name in names.split()
}
