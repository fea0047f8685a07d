//! Takes each operation to its kernel, and makes buffers of the results.

use tch::{Kind, Tensor};

use super::buffer::{Buffer, Memory};
use super::convert::{copied, explain, full, kind, longs, scalar, strided, widened};
use super::random::Places;
use super::{Outcome, TorchEngine, attention, basic, elementwise, fused, lists, memory, norm, quant, update};
use crate::Result;
use crate::devices::{Input, Output};
use crate::ops::{Layout, Op, UpdateRule};

impl TorchEngine {
    pub(super) fn dispatch(&self, op: &Op, inputs: &[Input<Buffer>], outputs: &mut [Output<Buffer>]) -> Result<()> {
        let homes = || inputs.iter().enumerate().map(|(number, input)| (input, input.home(op, number, outputs)));
        let x = homes().map(|(input, home)| strided(&home.tensor, input.layout()));
        let x = x.collect::<Outcome<Vec<_>>>().map_err(explain)?;
        let out = &outputs[0].meta.spec;
        let mut extremes = op.extremes(homes().map(|(input, home)| (input.spec(), home.extremes)), out);
        let mut saved = None;
        let results = match op {
            Op::Update(rules) => return self.update(rules, &x, outputs),
            Op::Attention(settings) => {
                let may_draw = self.settings.is_some_and(|settings| !settings.deterministic);
                attention::forward(settings, &x, &self.random, may_draw).map(|(results, left)| {
                    saved = left;
                    results
                })
            }
            Op::AttentionBackward { settings, gives_scores } => {
                attention::backward(settings, &x, memory(&inputs[2]).saved.as_ref(), &self.random, *gives_scores)
            }
            _ => {
                let is_dead = |input: &Input<Buffer>| input.buffer.is_none() && input.spec() == *out;
                let dead = inputs.iter().position(is_dead).filter(|_| out.dtype.is_float());
                match dead.and_then(|dead| elementwise::in_place(op, &x, &x[dead])) {
                    Some(result) => result.map(|result| vec![result]),
                    None => self.run(op, &x, &outputs[0]),
                }
            }
        };
        for (number, (result, output)) in results.map_err(explain)?.into_iter().zip(outputs).enumerate() {
            let kind = kind(output.meta.spec.dtype);
            let ready = result.kind() == kind && result.is_contiguous();
            let tensor = if ready { result } else { copied(&result, kind, self.device).map_err(explain)? };
            // The extremes are of the first output. What attention has saved goes with its second.
            output.buffer = Memory::new(tensor, extremes.take(), saved.take_if(|_| number == 1));
        }
        Ok(())
    }

    fn update(&self, rules: &[UpdateRule], x: &[Tensor], outputs: &mut [Output<Buffer>]) -> Result<()> {
        let (receipt, state) = outputs.split_last_mut().expect("a step has a receipt");
        let operands @ (_, verdict) = UpdateRule::operands(rules, x);
        if let Some(verdict) = verdict {
            receipt.buffer = Memory::new(copied(verdict, Kind::Float, self.device).map_err(explain)?, None, None);
        }
        let whole = |output: &Output<Buffer>| strided(&output.buffer.tensor, &Layout::dense(output.meta.spec.shape));
        let state = state.iter().map(whole).collect::<Outcome<Vec<_>>>().map_err(explain)?;
        // Only CUDA's kernels can skip a step without the host.
        update::update(rules, operands, &state, self.device.is_cuda())
    }

    fn run(&self, op: &Op, x: &[Tensor], first: &Output<Buffer>) -> Outcome<Vec<Tensor>> {
        let out = &first.meta.spec;
        let edited = &first.buffer.tensor;
        let (shape, options) = (longs(&out.shape), (kind(out.dtype), self.device));
        let result = match op {
            Op::Fill(value, _) => full(&shape, scalar(*value, out.dtype), options),
            Op::Iota(..) | Op::Random(..) => self.random.generate(op, out),
            Op::Copy(_) => copied(&x[0], options.0, self.device),
            Op::Unary(op) => elementwise::unary(*op, &x[0]),
            Op::Binary(op) => elementwise::binary(*op, &x[0], &x[1]),
            Op::BinaryScalar { op, scalar, reversed } => elementwise::with_scalar(*op, &x[0], *scalar, *reversed),
            Op::Select => x[1].f_where_self(&x[0], &x[2]),
            Op::Reduce { op, dims } => basic::reduce(*op, *dims, &x[0], out),
            Op::Cumsum { dim } => widened(&x[0])?.f_cumsum(*dim as i64, None),
            Op::Sort { dim, descending, keep } => return basic::sort(*dim as i64, *descending, *keep as i64, &x[0]),
            Op::Matmul => basic::matmul(&x[0], &x[1], out),
            Op::Gather { dim } => basic::gather(*dim as i64, &x[0], &x[1]),
            Op::ScatterAdd { dim } => basic::scatter_add(*dim as i64, &edited.f_view(&*shape)?, &x[1], &x[2]),
            Op::ScatterRows => edited.f_view(&*shape)?.f_index_copy_(0, &x[1].f_to_kind(Kind::Int64)?, &x[2]),
            Op::Assign(part) => strided(edited, part)?.f_copy_(&x[1]).map(|()| edited.shallow_clone()),
            Op::Concat { dim } => Tensor::f_cat(x, *dim as i64),
            Op::Replace => copied(&x[1], options.0, self.device),
            Op::Check(_) => Ok(edited.shallow_clone()),
            Op::Unfold(window) => basic::unfold(window, &x[0]),
            Op::Fold(window, _) => basic::fold(window, &x[0], out),
            Op::Dequantize { scheme, .. } => quant::dequantize(*scheme, &x[0], out),
            Op::Dropout(dropout) => {
                self.random.drop_out(dropout, &x[0].f_reshape([1, 1, -1])?, Places::default(), options.0)
            }
            Op::CastAll(_) => return lists::cast_all(x, options.0, false),
            Op::SumSquares => lists::sum_squares(x),
            Op::Norm(settings) => return norm::norm(*settings, x),
            Op::NormBackward(settings) => return norm::norm_backward(*settings, x),
            Op::BatchNorm { eps } => return norm::batch_norm(*eps, x),
            Op::BatchNormBackward { eps } => return norm::batch_norm_backward(*eps, x),
            _ => return fused::run(op, x, out),
        };
        Ok(vec![result?])
    }
}
