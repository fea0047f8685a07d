//! Every operation's properties, in one table. It has no default row, so an operation without one does not compile.

use super::cost::{self, Cost, Operands};
use super::decompose::{Term, attention, lstm, paged, products, rows, update, windows};
use super::rules::{self, Specs, one};
use super::value_check::Domain::{self, Any, Condition, Indices, KernelDecides, Labels};
use super::{Dims, Op, Spec};
use crate::Result;

/// How an operation's outputs may use its inputs' buffers.
#[derive(Clone, Copy, PartialEq)]
enum Buffers {
    /// They are all new. This is right for any kernel.
    New,
    /// Each element of the first output depends only on the inputs' elements at its own index, so it may overwrite one
    /// of them. Every kernel must then expect that input to have no buffer, and read it from the output.
    Elementwise,
    /// The first output starts out as the first input, for the kernel to edit.
    Edited,
    /// The first output is new, but keeps the first input's value if the operation fails.
    Replaced,
    /// This many of the first outputs start out as the inputs with the same numbers, and keep their values if the
    /// operation fails.
    State(usize),
}

/// What an operation can be in a chain. `fuse.rs` has the conditions on dtypes and sizes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InChain {
    Never,
    /// The first step, whose kernel also runs the rest.
    Head,
    /// Any step.
    Step,
    /// A number that later steps read.
    Constant,
}

/// Makes a method of each column. The four names in front are what the columns' expressions may use.
macro_rules! table {
    (
        |$x:ident, $io:ident, $t:ident, $shape:ident|
        core { $($core:pat => $($core_columns:expr),+;)+ }
        fused { $($fused:pat => $($fused_columns:expr),+ => $formula:expr;)+ }
    ) => {
        table!(@columns |$x, $io| $($core => $($core_columns),+;)+ $($fused => $($fused_columns),+;)+);

        #[allow(unused_variables, reason = "a row's pattern serves all of its columns")]
        impl Op {
            /// Whether it has no decomposition, so that an engine must have a kernel for it.
            #[inline(always)]
            pub(crate) fn is_core(&self) -> bool {
                match self {
                    $($core => true,)+
                    $($fused => false,)+
                }
            }

            /// A fused operation's results, from its inputs and the shape of its first output.
            pub(super) fn formula<'a>(&self, $t: &[Term<'a>], $shape: Dims) -> Vec<Term<'a>> {
                match self {
                    $($core => unreachable!("{self:?} is a core operation"),)+
                    $($fused => $formula,)+
                }
            }
        }
    };
    (@columns |$x:ident, $io:ident| $($op:pat => $buffers:expr, $domain:expr, $in_chain:expr, $cost:expr, $outputs:expr;)+) => {
        #[allow(unused_variables, reason = "a row's pattern serves all of its columns")]
        impl Op {
            #[inline(always)]
            fn buffers(&self) -> Buffers {
                use Buffers::*;
                match self { $($op => $buffers,)+ }
            }

            #[inline(always)]
            pub(super) fn domain(&self) -> Domain {
                match self { $($op => $domain,)+ }
            }

            #[inline(always)]
            pub(super) fn in_chain(&self) -> InChain {
                use InChain::*;
                match self { $($op => $in_chain,)+ }
            }

            /// The text of its row's pattern, which has its name.
            pub(super) fn pattern(&self) -> &'static &'static str {
                match self { $($op => &stringify!($op),)+ }
            }

            pub(crate) fn cost(&self, $io: &Operands) -> Cost {
                match self { $($op => $cost,)+ }
            }

            /// The shape rule: the outputs for these inputs, or why it does not take them.
            #[inline(always)]
            pub(crate) fn outputs(&self, $x: &[Spec]) -> Result<Specs> {
                match self { $($op => $outputs,)+ }
            }
        }
    };
}

// A row is: its buffers, which values make it fail, its place in a chain, its cost, and its shape rule on the inputs `x`.
// A fused operation's row ends with its decomposition, on the same inputs as terms `t`.
table! {
    |x, io, t, shape|
    core {
        Op::Fill(_, spec) => New, Any, Constant, cost::fill(io), one(Ok(**spec));
        Op::Iota(_, spec) => New, Any, Never, cost::per_element(io), one(Ok(**spec));
        Op::Random(_, spec) => New, Any, Never, cost::per_element(io), one(Ok(**spec));
        Op::Copy(dtype) => Elementwise, Any, Step, cost::copy(io), one(Ok(Spec { dtype: *dtype, ..x[0] }));
        Op::Unary(_) => Elementwise, Any, Step, cost::per_element(io), one(Ok(x[0]));
        Op::Binary(op) => Elementwise, Domain::of_pair(*op), Step, cost::per_element(io), one(rules::binary(*op, x));
        Op::BinaryScalar { op, scalar, reversed } =>
            Elementwise, Domain::with_scalar(*op, *scalar, *reversed), Step, cost::per_element(io),
            one(rules::binary(*op, x));
        Op::Select => Elementwise, Any, Step, cost::per_element(io), one(rules::select(&x[0], &x[1], &x[2]));
        Op::Reduce { op, dims } => New, Any, Never, cost::per_element(io), one(rules::reduce(*op, *dims, &x[0]));
        Op::Cumsum { .. } => New, Any, Never, cost::per_element(io), one(Ok(x[0]));
        Op::Sort { dim, keep, .. } => New, Any, Never, cost::per_element(io), rules::sort(*dim, *keep, &x[0]);
        Op::Matmul => New, Any, Head, cost::product(io), one(rules::matmul(&x[0], &x[1]));
        Op::Gather { dim } => New, Indices { dim: *dim }, Never, cost::gather(io), one(rules::gather(&x[0], &x[1]));
        Op::ScatterAdd { dim } =>
            Edited, Indices { dim: *dim }, Never, cost::scatter_add(io), one(rules::scatter_add(&x[0], &x[1], &x[2]));
        Op::ScatterRows => State(1), Any, Never, cost::scatter_rows(io), rules::scatter_rows(x);
        Op::Assign(_) => Edited, Any, Never, cost::assign(io), one(Ok(x[0]));
        Op::Append(append) => Edited, Any, Never, cost::assign(io), one(Ok(append.output));
        Op::Concat { dim } => New, Any, Never, cost::copy(io), one(rules::concat(x, *dim));
        Op::Replace => Replaced, Any, Never, cost::copy(io), one(Ok(x[0]));
        Op::Check(message) => Edited, Condition(message), Never, cost::copy(io), one(Ok(x[0]));
        Op::Unfold(window) => New, Any, Never, cost::copy(io), one(rules::unfold(window, &x[0]));
        Op::Fold(_, image) => New, Any, Never, cost::per_element(io), one(rules::image(&x[0], *image));
        Op::Dequantize { width, .. } => New, Any, Never, cost::per_element(io), one(rules::dequantize(*width, &x[0]));
        Op::Quantize(scheme) => New, KernelDecides, Never, cost::per_element(io), rules::pack(*scheme, &x[0]);
        Op::Pack(scheme) => New, KernelDecides, Never, cost::per_element(io), rules::pack(*scheme, &x[0]);
        Op::Unpack { scheme, width } => New, Any, Never, cost::per_element(io), rules::unpack(*scheme, *width, &x[0]);
        Op::Custom(call) => New, KernelDecides, Never, cost::per_element(io), Ok(Specs::from_slice(&call.outputs));
    }
    fused {
        Op::Chain(program) =>
            if program.has_head() { New } else { Elementwise }, Any, Never, cost::chain(program, io),
            Ok(program.results.iter().map(|&slot| program.spec(slot)).collect())
            => unreachable!("a chain is a program already");
        Op::CastAll(dtype) =>
            New, Any, Never, cost::copy(io), rules::cast_all(*dtype, x)
            => t.to_vec();
        Op::Dropout(dropout) =>
            New, Any, Never, cost::per_element(io), one(rules::float_map(x))
            => vec![t[0].dropout(dropout)];
        Op::PackedMatmul(product) =>
            New, Any, Never, cost::product(io), one(rules::packed_matmul(product, &x[0], &x[1]))
            => vec![products::packed(product, t[0], t[1])];
        Op::Linear =>
            New, Any, Head, cost::product(io), one(rules::linear(x))
            => vec![products::linear(t[0], t[1], t[2])];
        Op::Softmax { log } =>
            New, Any, Never, cost::per_element(io), one(rules::float_map(x))
            => vec![rows::softmax(t[0], t[0].last(), *log)];
        Op::SoftmaxBackward { log } =>
            New, Any, Never, cost::per_element(io), one(rules::softmax_backward(&x[0], &x[1]))
            => vec![rows::softmax_backward(t[0], t[1], t[1].last(), *log)];
        Op::SoftmaxAlong { log, dim } =>
            New, Any, Never, cost::per_element(io), one(rules::float_map(x))
            => vec![rows::softmax(t[0], *dim, *log)];
        Op::SoftmaxAlongBackward { log, dim } =>
            New, Any, Never, cost::per_element(io), one(rules::softmax_backward(&x[0], &x[1]))
            => vec![rows::softmax_backward(t[0], t[1], *dim, *log)];
        Op::Norm(norm) =>
            New, Any, Never, cost::per_element(io), rules::norm(*norm, x)
            => rows::norm(*norm, t);
        Op::NormBackward(norm) =>
            New, Any, Never, cost::per_element(io), rules::norm_backward(&x[0], &x[1], &x[2])
            => rows::norm_backward(*norm, t);
        Op::BatchNorm { eps } =>
            New, Any, Never, cost::per_element(io), rules::batch_norm(x)
            => rows::batch_norm(*eps, t);
        Op::BatchNormBackward { eps } =>
            New, Any, Never, cost::per_element(io), rules::batch_norm_backward(x)
            => rows::batch_norm_backward(*eps, t);
        Op::BatchNormWith { eps } =>
            New, Any, Never, cost::per_element(io), one(rules::float_map(x))
            => vec![rows::batch_norm_with(*eps, t)];
        Op::GroupNorm(norm) =>
            New, Any, Never, cost::per_element(io), rules::group_norm(norm.groups, x)
            => rows::group_norm(*norm, t);
        Op::GroupNormBackward(norm) =>
            New, Any, Never, cost::per_element(io), rules::batch_norm_backward(x)
            => rows::group_norm_backward(*norm, t);
        Op::Recurrence { dim } =>
            New, Any, Never, cost::per_element(io), one(Ok(x[0]))
            => vec![rows::recurrence(*dim, t)];
        Op::RowSquares =>
            New, Any, Never, cost::per_element(io), one(rules::resized(&x[0], 1))
            => vec![rows::row_squares(t[0])];
        Op::Resample =>
            New, Any, Never, cost::per_element(io), one(rules::resized(&x[0], x[1].shape[0]))
            => vec![windows::resample(t)];
        Op::ResampleBackward { size } =>
            New, Any, Never, cost::per_element(io), one(rules::resized(&x[0], *size))
            => vec![windows::resample_backward(t, shape)];
        Op::LstmStep =>
            New, Any, Never, cost::per_element(io), rules::lstm_step(x)
            => lstm::step(t);
        Op::LstmStepBackward =>
            New, Any, Never, cost::per_element(io), rules::lstm_step_backward(x)
            => lstm::step_backward(t);
        Op::CrossEntropy { ignore } =>
            New, Labels { ignore: *ignore }, Never, cost::per_element(io),
            one(rules::cross_entropy(&x[0], &x[1]))
            => vec![rows::cross_entropy(*ignore, t[0], t[1])];
        Op::CrossEntropyBackward { ignore } =>
            New, Any, Never, cost::per_element(io),
            one(rules::cross_entropy_backward(&x[0], &x[1], &x[2]))
            => vec![rows::cross_entropy_backward(*ignore, t)];
        Op::Attention(settings) =>
            New, Any, Never, cost::attention(io), rules::attention(x)
            => attention::forward(settings, t);
        Op::AttentionBackward { settings, gives_scores } =>
            New, Any, Never, cost::attention_backward(io), rules::attention_backward(*gives_scores, &x[0], &x[3..])
            => attention::backward(settings, t[0], &t[3..]);
        Op::PagedAttention(settings) =>
            New, Any, Never, cost::paged_attention(settings, io), one(rules::paged_attention(settings, x))
            => vec![paged::attention(settings, t)];
        Op::Rope(layout) =>
            New, Any, Never, cost::per_element(io), one(rules::rope(x))
            => vec![attention::rope(*layout, t)];
        Op::Conv(conv) =>
            New, Any, Head, cost::conv(io), one(rules::convolution(conv, x))
            => vec![windows::conv(conv, t, shape)];
        Op::ConvBackwardInput(conv, image) =>
            New, Any, Never, cost::conv_backward_input(io), one(rules::conv_backward_input(conv, *image, &x[0], &x[1]))
            => vec![windows::conv_backward_input(conv, t[0], t[1], shape)];
        Op::ConvBackwardWeight(conv) =>
            New, Any, Never, cost::conv_backward_weight(io), one(rules::conv_backward_weight(conv, &x[0], &x[1]))
            => vec![windows::conv_backward_weight(conv, t[0], t[1])];
        Op::MaxPool(window) =>
            New, Any, Never, cost::per_element(io), rules::max_pool(window, &x[0])
            => windows::max_pool(window, t[0]);
        Op::MaxPoolBackward(_, image) =>
            New, Any, Never, cost::per_element(io), one(rules::image(&x[0], *image))
            => vec![windows::max_pool_backward(t[0], t[1], shape)];
        Op::AvgPool(regions) =>
            New, Any, Never, cost::per_element(io), one(rules::avg_pool(regions, &x[0]))
            => vec![windows::avg_pool(regions, t[0], shape)];
        Op::AvgPoolBackward(regions, image) =>
            New, Any, Never, cost::per_element(io), one(rules::image(&x[0], *image))
            => vec![windows::avg_pool_backward(regions, t[0], shape)];
        Op::SumSquares =>
            New, Any, Never, cost::per_input(io), one(rules::sum_squares(x))
            => vec![update::sum_squares(t)];
        Op::Update(steps) =>
            State(rules::state_count(steps)), Any, Never, cost::per_output(io), rules::update(steps, x)
            => update::update(steps, t);
    }
}

impl Op {
    /// Whether its first output may overwrite any input whose elements lie where the output's will.
    #[inline(always)]
    pub(crate) fn is_elementwise(&self) -> bool {
        self.buffers() == Buffers::Elementwise
    }

    /// How many of the first outputs start out as the input with the same number, for the kernel to edit in place.
    #[inline(always)]
    pub(crate) fn in_place(&self) -> usize {
        match self.buffers() {
            Buffers::New | Buffers::Elementwise | Buffers::Replaced => 0,
            Buffers::Edited => 1,
            Buffers::State(count) => count,
        }
    }

    /// How many of the first outputs keep the value of the input with the same number if it fails. Those inputs are
    /// dense.
    #[inline(always)]
    pub(crate) fn restored_on_error(&self) -> usize {
        match self.buffers() {
            Buffers::New | Buffers::Elementwise | Buffers::Edited => 0,
            Buffers::Replaced => 1,
            Buffers::State(count) => count,
        }
    }

    /// Whether the values in its inputs can make it fail.
    #[inline(always)]
    pub(crate) fn checks_values(&self) -> bool {
        !matches!(self.domain(), Any)
    }

    /// Whether nothing is lost by skipping it when nobody can read its outputs.
    pub(crate) fn is_pure(&self) -> bool {
        !self.checks_values() && self.restored_on_error() == 0
    }
}
