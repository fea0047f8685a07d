//! How many inputs each operator takes. A node with more is refused, since its kernel would ignore them.

/// The operators that are not listed take one input.
#[rustfmt::skip]
const MOST_INPUTS: [(usize, &str); 10] = [
    (0, "Constant RandomNormal RandomUniform SequenceEmpty"),
    (2, "Add And BiasGelu BitShift BitwiseAnd BitwiseOr BitwiseXor CastLike CenterCropPad Compress CumProd CumSum \
         Div Equal Expand FastGelu Gather GatherElements GatherND GeGLU Greater GreaterOrEqual GridSample Less \
         LessOrEqual MatMul Mod Mul Or PRelu Pow RMSNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp \
         ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape ReverseSequence SequenceAt \
         SimplifiedLayerNormalization Split SplitToSequence Squeeze Sub SwiGLU Tile TopK Trilu Unsqueeze Xor"),
    (3, "Clip Col2Im Conv ConvTranspose DFT DequantizeLinear Dropout Gemm GroupNormalization InstanceNormalization \
         LayerNormalization NegativeLogLikelihoodLoss OneHot QuantizeLinear Range Scatter ScatterElements ScatterND \
         SequenceInsert SoftmaxCrossEntropyLoss TensorScatter Where"),
    (4, "ConvInteger MatMulInteger Pad Resize RotaryEmbedding STFT SkipSimplifiedLayerNormalization"),
    (5, "BatchNormalization NonMaxSuppression QLinearGlobalAveragePool SkipLayerNormalization Slice"),
    (6, "GRU MatMulNBits RNN"),
    (7, "Attention"),
    (8, "LSTM QLinearAdd QLinearMatMul QLinearMul"),
    (9, "QGemm QLinearConv"),
    (usize::MAX, "Concat Einsum Loop Max Mean Min Scan SequenceConstruct Sum"),
];

pub(in crate::onnx) fn most_inputs(op_type: &str) -> usize {
    let name = op_type.trim_start_matches("com.microsoft.");
    MOST_INPUTS.iter().find(|(_, names)| names.split(' ').any(|own| own == name)).map_or(1, |&(most, _)| most)
}
