//! Every operation that an engine can be asked to run.
//!
//! An engine must have the core operations. A fused one that it lacks runs as its decomposition. Inputs may be any
//! view; outputs are dense. Half types are computed in `f32`, and rounded once, when an output is stored.
//!
//! Each variant has a row in `table.rs`, and holds whatever its outputs' shapes need beyond its inputs'.

use super::{Conv, CustomCall, DType, Layout, PagedOp, Program, Regions, Scalar, Spec, Window};
use crate::Scheme;

/// 2⁻⁸⁰. Any number of finite `f32`, multiplied by this, have a finite sum of squares.
pub(crate) const SHRINK: f32 = 1.0 / (1u128 << 80) as f32;

#[derive(Clone, Debug)]
pub(crate) enum Op {
    // Core.
    /// Reads nothing. Any inputs are there so that the output fails if they have.
    Fill(Scalar, Box<Spec>),
    /// `start + index * step`.
    Iota(Box<[Scalar; 2]>, Box<Spec>),
    Random(Box<Draw>, Box<Spec>),
    /// The input, converted to this dtype.
    Copy(DType),
    Unary(UnaryOp),
    /// Two inputs of one dtype, which broadcast.
    Binary(BinaryOp),
    /// One input and a number, which is the left operand if `reversed`.
    BinaryScalar {
        op: BinaryOp,
        scalar: Scalar,
        reversed: bool,
    },
    /// Condition, value if true, value if false; they broadcast.
    Select,
    /// Reduces the dimensions whose bits are set, leaving each with size 1.
    Reduce {
        op: ReduceOp,
        dims: u8,
    },
    Cumsum {
        dim: usize,
    },
    /// Stable, with NaN greatest. Gives the first `keep` values and their indices.
    Sort {
        dim: usize,
        descending: bool,
        keep: usize,
    },
    /// `[.., m, k]` by `[.., k, n]`; the leading dimensions broadcast.
    Matmul,
    /// Source and indices, of the same size except along `dim`.
    Gather {
        dim: usize,
    },
    /// Base, indices and source, of the same size except along `dim`. Adds in index order.
    ScatterAdd {
        dim: usize,
    },
    /// A matrix, a list of different rows that it has, and new values for each. Gives the matrix with those rows
    /// overwritten, and then an empty receipt that fails if the write did.
    ScatterRows,
    /// Base and source: the base, with the source written to this part of it.
    Assign(Box<Layout>),
    /// A cache of tokens and new ones. The actor runs it as `Fill` and `Assign`, so no engine is given it.
    Append(Box<Append>),
    Concat {
        dim: usize,
    },
    /// Old values and new ones of the same shape and dtype: the new.
    Replace,
    /// Values and a condition: the values, or a failure with this text if the condition is false anywhere.
    Check(&'static str),
    /// `[n, c, h, w]` to `[n, c, kernel positions, places]`, with zeros for padding.
    Unfold(Box<Window>),
    /// The transpose of `Unfold`: adds the windows back into an image of this height and width.
    Fold(Box<Window>, [usize; 2]),
    /// Packed rows `[rows, bytes]`, each one run of bytes, to `f32` of `[rows, width]`, without their factor.
    Dequantize {
        scheme: Scheme,
        width: usize,
    },

    // Core, and sent to the CPU engine alone.
    /// `[rows, width]` to packed rows and their factor.
    Quantize(Scheme),
    /// Values, scales and a factor, to packed rows and that factor.
    Pack(Scheme),
    /// Packed rows to their values, scales and minimums.
    Unpack {
        scheme: Scheme,
        width: usize,
    },

    /// A user's kernel. It is queued only on a device that it has code for.
    Custom(Box<CustomCall>),

    // Fused.
    /// Several instructions as one kernel, with each result rounded to its dtype. Only [`fuse`](super::fuse()) makes it.
    Chain(Box<Program>),
    /// Any number of floats, each converted to this float dtype.
    CastAll(DType),
    /// Zeroes some elements and scales the others. It is its own gradient.
    Dropout(Box<Dropout>),
    /// `f32` of `[m, k]` by packed rows or by their transpose, without their factor.
    PackedMatmul(PackedProduct),
    /// `[m, k]` by the transpose of `[n, k]`, plus a bias `[n]`.
    Linear,
    /// Along the last dimension.
    Softmax {
        log: bool,
    },
    /// The output's gradient and the output.
    SoftmaxBackward {
        log: bool,
    },
    /// As `Softmax`, along any dimension. Only the CPU engine is sent it; the others are sent a transposed view.
    SoftmaxAlong {
        log: bool,
        dim: usize,
    },
    /// The output's gradient and the output.
    SoftmaxAlongBackward {
        log: bool,
        dim: usize,
    },
    /// Rows `[m, n]` and weight; for layer norm, a bias too. Gives the output, and then in `f32` what was subtracted from
    /// each row and what it was multiplied by. RMS norm has no means, and empty rows have neither.
    Norm(NormOp),
    /// The output's gradient, rows, weight, and the two statistics. Gives the gradients of rows and weight.
    NormBackward(NormOp),
    /// `[n, c, l]`, weight and bias. Gives the output, and each channel's `f32` mean and biased variance.
    BatchNorm {
        eps: f32,
    },
    /// The output's gradient, input, weight, mean and variance. Gives the gradients of input, weight and bias.
    BatchNormBackward {
        eps: f32,
    },
    /// `[n, c, l]`, weight, bias, mean and variance. Only the CPU engine is sent it, and only if no gradient is wanted.
    BatchNormWith {
        eps: f32,
    },
    /// `[n, c, l]`, and a weight and a bias for each channel. Gives the output, and then in `f32` what was subtracted from
    /// each sample's groups and what they were multiplied by. An empty output has neither.
    GroupNorm(GroupNormOp),
    /// The output's gradient, input, weight, and the two statistics. Gives the gradients of input, weight and bias.
    GroupNormBackward(GroupNormOp),
    /// Factors `a`, and perhaps addends `b` of the same shape and dtype. Gives `h[i] = a[i] * h[i - 1] + b[i]` along `dim`.
    /// It starts with `b[0]` or, with no addends, with `a[0]`, and is then the running product.
    Recurrence {
        dim: usize,
    },
    /// `f32` rows `[m, n]`. Gives the sum of each row's squares, as `[m, 1]`.
    RowSquares,
    /// `f32` of `[outer, size, inner]`, and indices and weights of `[len, taps]`. The indices are below `size`, and
    /// each tap's are in order. Gives `[outer, len, inner]`: at each place, the weighted sum of what its indices pick.
    Resample,
    /// The output's gradient, the indices and the weights. Gives the gradient of an input of this `size`.
    ResampleBackward {
        size: usize,
    },
    /// The hidden state's and the input's parts of the gates, `[batch, 4 * width]`, and the cell state `[batch, width]`.
    /// Gives in `f32` the next hidden state and cell state, and the gates after their activations.
    LstmStep,
    /// The gradients of the next hidden state and cell state, the activated gates, and the cell state before and after.
    /// Gives in `f32` the gradients of the gates and of the cell state before.
    LstmStepBackward,
    /// Logits `[m, classes]` and labels `[m]`. Gives each row's `f32` loss. The CPU engine is also sent logits
    /// `[m, classes, l]`, with labels `[m * l]`.
    CrossEntropy {
        ignore: i64,
    },
    /// The losses' gradient, logits, labels, and the losses, which have failed unless the labels are valid.
    CrossEntropyBackward {
        ignore: i64,
    },
    /// Query, key and value as `[batch, heads, length, width]`, and perhaps a mask: floats to add to the scores, or
    /// booleans that are true where a key is seen.
    ///
    /// Gives the output as `[batch, length, heads, width]`, and the log-sum-exp of each query's scores, as `f32` of
    /// `[batch, heads, length]`. That is 0 for a query that sees no key, and is empty if the output is.
    Attention(Box<AttentionOp>),
    /// The output's gradient, the two results of `Attention`, and then its inputs. Gives the gradients of query, key and
    /// value, each as `[batch, length, heads, width]`, and if asked that of the scores.
    AttentionBackward {
        settings: Box<AttentionOp>,
        gives_scores: bool,
    },
    /// Causal attention of queries `[tokens, heads, width]`, which are those of the sequences end to end.
    ///
    /// The second input is the dense cache, `[pages, 2, key heads, PAGE_TOKENS, width]`, with keys before values. The
    /// third has a row of `i64` for each sequence: its number of keys, and then its pages, which must exist. Any further
    /// input is there so that the output fails if it has.
    PagedAttention(Box<PagedOp>),
    /// Input `[.., width]`, and cosines and sines that broadcast to `[.., width / 2]`.
    Rope(RopeLayout),
    /// Image, weight, and perhaps a bias.
    Conv(Box<Conv>),
    /// The output's gradient and the weight. Gives the gradient of an image of this height and width.
    ConvBackwardInput(Box<Conv>, [usize; 2]),
    /// The output's gradient and the image.
    ConvBackwardWeight(Box<Conv>),
    /// Gives the maxima and, as `i32`, where in its plane each was.
    MaxPool(Box<Window>),
    /// The output's gradient and the positions. Gives the gradient of an image of this height and width.
    MaxPoolBackward(
        #[cfg_attr(
            not(any(feature = "wgpu", feature = "cuda", feature = "tch")),
            allow(dead_code, reason = "the CPU needs only the positions")
        )]
        Box<Window>,
        [usize; 2],
    ),
    AvgPool(Box<Regions>),
    /// The output's gradient. Gives the gradient of an image of this height and width.
    AvgPoolBackward(Box<Regions>, [usize; 2]),
    /// Any number of floats. Gives `f32` of `[2, count]`: the sum of each one's squares, and then the same sum with its
    /// elements multiplied by [`SHRINK`] first. The second is finite exactly if all the elements are.
    SumSquares,
    /// One optimizer step, with a rule for each parameter. Inputs: each parameter followed by its `f32` state, then
    /// all the gradients, and perhaps a verdict. That is a vector of `f32`, whose first element multiplies the
    /// gradients or, if it is negative, leaves everything as it was.
    ///
    /// Outputs: the new parameters and state, then a receipt that fails if the step did. It is a copy of the verdict,
    /// or else empty.
    Update(Vec<UpdateRule>),
}

/// Keeps a cache's first `start` tokens and writes new ones after them, in a buffer that may have another capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Append {
    pub start: usize,
    pub output: Spec,
}

impl Append {
    /// The dimension of the tokens, in `[batch, heads, tokens, width]`.
    pub(crate) const TOKENS: usize = 2;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnaryOp {
    Neg,
    Abs,
    Sign,
    Relu,
    Floor,
    Ceil,
    /// Ties go to even.
    Round,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Sin,
    Cos,
    Atan,
    Tanh,
    Sigmoid,
    Erf,
    Silu,
    Gelu,
    GeluTanh,
    Hardsigmoid,
    Hardswish,
}

impl UnaryOp {
    /// Whether integers give integers. The others take floats alone.
    pub(crate) fn keeps_integers(self) -> bool {
        use UnaryOp::*;
        matches!(self, Neg | Abs | Sign | Relu | Floor | Ceil | Round)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    /// Has the sign of the divisor.
    Remainder,
    Maximum,
    Minimum,
    /// The Huber loss of an error, and its `delta`.
    Huber,
    /// A leaky ReLU of the first, with the second as its negative slope; and its derivative.
    LeakyRelu,
    LeakyReluSlope,
    And,
    Or,
    Xor,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    // The output's gradient, and the activation's output.
    ReluBackward,
    TanhBackward,
    SigmoidBackward,
    // The output's gradient, and the activation's input.
    SiluBackward,
    GeluBackward,
    GeluTanhBackward,
    HardsigmoidBackward,
    HardswishBackward,
}

impl BinaryOp {
    pub(crate) fn is_comparison(self) -> bool {
        use BinaryOp::*;
        matches!(self, Eq | Ne | Lt | Le | Gt | Ge)
    }

    pub(crate) fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReduceOp {
    /// Integers and booleans sum to `i64`.
    Sum,
    Mean,
    Max,
    Min,
    /// Along one dimension: the first of the greatest, or the first NaN.
    ArgMax,
    ArgMin,
}

/// One draw of random numbers; see [`philox`](super::philox).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Draw {
    pub distribution: Distribution,
    pub key: u64,
    pub counter: u64,
    /// The index in the draw of the output's first element.
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Distribution {
    /// `f32` in [0, 1).
    Uniform,
    /// `f32`, by Box-Muller on pairs of words.
    Normal,
    /// `i64` from `low`, with `span` possible values.
    Integer { low: i64, span: u64 },
}

/// An element is kept if its place in a uniform draw holds at least the probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dropout {
    pub draw: Draw,
    pub probability: f32,
    /// What the elements that are kept are multiplied by.
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PackedProduct {
    pub scheme: Scheme,
    /// The values in a packed row.
    pub width: usize,
    /// The sum runs along each packed row, as in a linear layer. Otherwise it runs across them.
    pub along_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NormOp {
    /// Layer norm subtracts the mean; RMS norm does not.
    pub centered: bool,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupNormOp {
    pub groups: usize,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionOp {
    /// The last query sees every key, and each earlier query one fewer.
    pub causal: bool,
    pub scale: f32,
    /// Of the weights, as `[batch, heads, queries, keys]`.
    pub dropout: Option<Dropout>,
}

/// Which features rotary position embedding pairs up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeLayout {
    /// Feature `i` with feature `i + width / 2`, as in GPT-NeoX and the Llama of `transformers`.
    Halves,
    /// Feature `2i` with feature `2i + 1`, as in GPT-J and GGUF files.
    Interleaved,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UpdateRule {
    Sgd(SgdStep),
    AdamW(AdamWStep),
    /// The "gradient" is the new value, which ordinary operations have computed. The verdict does not multiply it.
    Assign,
}

impl UpdateRule {
    /// The parameter and its state tensors.
    pub(crate) fn tensors(&self) -> usize {
        match self {
            Self::Sgd(step) => 1 + usize::from(step.momentum != 0.0),
            Self::AdamW(_) => 3,
            Self::Assign => 1,
        }
    }

    /// The gradients and the verdict among the inputs of an [`Op::Update`].
    pub(crate) fn operands<'a, T>(rules: &[Self], inputs: &'a [T]) -> (&'a [T], Option<&'a T>) {
        let (grads, rest) = inputs[rules.iter().map(Self::tensors).sum()..].split_at(rules.len());
        (grads, rest.first())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SgdStep {
    pub rate: f32,
    pub momentum: f32,
    pub weight_decay: f32,
    pub nesterov: bool,
}

/// AdamW's constants for one step, worked out in `f64` on the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AdamWStep {
    /// `1 - rate * weight_decay`.
    pub shrink: f32,
    /// `1 - beta`, for each moment.
    pub blend: [f32; 2],
    /// The rate over the first moment's bias correction.
    pub step_size: f32,
    /// One over the root of the second moment's bias correction.
    pub correction: f32,
    pub eps: f32,
}
