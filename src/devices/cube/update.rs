//! The optimizers' step, in place, and the gradients' norms. Each is one pass over its tensors, in a few launches.

use super::elementwise::{Reader, bind_map, copy};
use super::generate::fill;
use super::gpu::Gpu;
use super::kernel::{Code, GROUP, Kernel};
use super::lang::{F32, Operand, U32, Value, fold, when};
use super::reduce::reduce;
use super::storage::LANES;
use super::view::View;
use super::{many, math};
use crate::error::error;
use crate::ops::{AdamWStep, ReduceOp, SHRINK, SgdStep, UpdateRule};
use crate::{DType, Result};

/// The most groups that sum the squares of one tensor.
const MAX_GROUPS: usize = 256;
/// How many elements a group takes before another one joins it.
const GROUP_ELEMENTS: usize = 16 * LANES * GROUP;

/// From a gradient and a parameter's tensors, to their new values.
type Formula = Box<dyn Fn(Value, &[Value]) -> Vec<Value> + Send + Sync>;

pub(super) fn update(gpu: &Gpu, rules: &[UpdateRule], inputs: &[View], outputs: &[View]) -> Result<()> {
    let (grads, verdict) = UpdateRule::operands(rules, inputs);
    let (receipt, mut state) = outputs.split_last().expect("a step has a receipt");
    verdict.iter().try_for_each(|verdict| copy(gpu, verdict, receipt))?;
    let own_state = |rule: &UpdateRule| state.split_off(..rule.tensors()).expect("each rule has its tensors");
    let params: Vec<_> = rules.iter().zip(grads).zip(rules.iter().map(own_state)).collect();

    let mut has_begun = false;
    let bind = |kernel: &mut Kernel, &((rule, grad), state): &_| bind_step(kernel, rule, grad, state, verdict);
    let outcome = many::for_each(gpu, "update", &params, bind, || has_begun = true);
    // A step cannot be taken back, and must not be left half done.
    outcome.map_err(|error| match has_begun {
        true => error!(DeviceLost, "the device is lost, in the middle of an optimizer step: {error}"),
        false => error,
    })
}

fn bind_step(
    kernel: &mut Kernel,
    rule: &UpdateRule,
    grad: &View,
    state: &[View],
    verdict: Option<&View>,
) -> (usize, impl Fn(Value) + Code + use<>) {
    let formula = match *rule {
        UpdateRule::Sgd(step) => sgd(kernel, step),
        UpdateRule::AdamW(step) => adamw(kernel, step),
        UpdateRule::Assign => assign(kernel),
    };
    let is_gradient = *rule != UpdateRule::Assign;
    let verdict = kernel.optional(verdict, Kernel::input);
    let factor = move || verdict.map(|verdict| verdict.get(0.typed(U32)));
    let inputs = [std::slice::from_ref(grad), state].concat();
    let (threads, map) = bind_map(kernel, &inputs, state);
    let code = move |thread| {
        let factor = factor();
        let scaled = |grad: Value| factor.filter(|_| is_gradient).map_or(grad, |factor| grad * factor);
        let step = || map.run(thread, |_, x| formula(scaled(x[0]), &x[1..]));
        match factor {
            Some(factor) => when(!factor.lt(0), step),
            None => step(),
        }
    };
    (threads, code)
}

fn assign(kernel: &mut Kernel) -> Formula {
    kernel.depend_on("assign");
    Box::new(|new, _| vec![new])
}

fn sgd(kernel: &mut Kernel, step: SgdStep) -> Formula {
    let (decays, nesterov) = (step.weight_decay != 0.0, step.nesterov);
    kernel.depend_on(("sgd", decays, nesterov));
    let [rate, momentum, decay] = [step.rate, step.momentum, step.weight_decay].map(|number| kernel.float(number));
    Box::new(move |grad, state| {
        let grad = if decays { grad + state[0] * decay } else { grad };
        let &[weight, velocity] = state else { return vec![state[0] - grad * rate] };
        let velocity = velocity * momentum + grad;
        vec![weight - if nesterov { grad + velocity * momentum } else { velocity } * rate, velocity]
    })
}

fn adamw(kernel: &mut Kernel, step: AdamWStep) -> Formula {
    let [shrink, size, correction, eps] =
        [step.shrink, step.step_size, step.correction, step.eps].map(|number| kernel.float(number));
    let blend = step.blend.map(|number| kernel.float(number));
    Box::new(move |grad, state| {
        let first = state[1] + (grad - state[1]) * blend[0];
        let second = state[2] * (1.0 - blend[1]) + grad * grad * blend[1];
        vec![state[0] * shrink - first * size / (second.sqrt() * correction + eps), first, second]
    })
}

/// Each group adds up its share of one tensor, and then each tensor's groups are added up.
pub(super) fn sum_squares(gpu: &Gpu, inputs: &[View], out: &View) -> Result<()> {
    let groups = |x: &View| x.elements().div_ceil(GROUP_ELEMENTS).min(MAX_GROUPS);
    let most = inputs.iter().map(groups).max().unwrap_or(0);
    let partials = gpu.scratch(DType::F32, &[2, inputs.len(), most])?;
    fill(gpu, 0, &partials)?;
    let bind = |kernel: &mut Kernel, &(number, x): &(usize, &View)| {
        let sizes = kernel.sizes([x.elements(), groups(x) * GROUP * LANES, number * most]);
        (groups(x), (Reader::bind(kernel, x), sizes))
    };
    let inputs: Vec<_> = inputs.iter().enumerate().collect();
    many::in_launches(gpu, "sum_squares", &inputs, bind, |mut kernel, members| {
        let (results, second_row) = (kernel.output(&partials), kernel.size(partials.elements() / 2));
        kernel.in_teams(members.groups, GROUP, move |group, team| {
            let zeros = [0.typed(F32); 2];
            let like = [zeros[0], zeros[1], group];
            let [plain, shrunk, place] = members.dispatch(group, like, &|&(x, [len, step, place]), group| {
                let start = (group * GROUP + team.member) * LANES;
                let [plain, shrunk] = fold((0, (len + step - 1 - start) / step, 1), zeros, |turn, totals| {
                    let first = start + turn * step;
                    x.load(first).into_iter().zip(0usize..).fold(totals, |[plain, shrunk], (x, lane)| {
                        let x = x.unless((first + lane).ge(len), 0.0);
                        let small = math::shrunk(x, SHRINK);
                        [plain + x * x, shrunk + small * small]
                    })
                });
                [plain, shrunk, place + group]
            });
            let [plain, shrunk] = [plain, shrunk].map(|own| team.combine(own, |a, b| a + b));
            team.once(|| {
                results.set(place, plain);
                results.set(second_row + place, shrunk);
            });
        })
    })?;
    reduce(gpu, ReduceOp::Sum, 0b100, &partials, out)
}
