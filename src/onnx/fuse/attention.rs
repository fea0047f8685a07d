//! Attention: a product of queries and keys, which is scaled and masked, goes through a softmax, and weighs the values.

use super::pattern::{Match, Matcher};
use crate::onnx::array::{broadcast, float};
use crate::onnx::call::{Call, position};
use crate::onnx::graph::{Id, Node};
use crate::{AttentionOptions, DType, Operand, Result, Tensor};

/// The most nodes between the first product and the softmax.
const MAX_STEPS: usize = 6;

/// What is done to the scores, with the inputs that each step takes.
#[derive(Clone, Copy)]
enum Step {
    Times,
    Over,
    Plus,
    /// A condition, and the number that replaces a score where that is `hides`.
    Where {
        hides: bool,
    },
    /// A condition on whole queries, and the zero that replaces their weights.
    Guard,
}

#[derive(Clone)]
struct Scores {
    /// The queries, the transposed keys, and then the inputs of the steps.
    inputs: Vec<Id>,
    steps: Vec<Step>,
}

impl Scores {
    fn then(mut self, step: Step, inputs: &[Id]) -> Self {
        self.steps.push(step);
        self.inputs.extend(inputs);
        self
    }

    fn is_masked(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Plus | Step::Where { .. }))
    }
}

pub(super) fn attention(matcher: &Matcher, node: &Node) -> Option<Match> {
    let [weights, values] = matcher.inputs(node.outputs[0], "MatMul")?;
    // Another guard gives zeros to the queries where a condition holds. It can as well be applied to the result.
    let guard = matcher.inputs::<3>(weights, "Where").filter(|&[is_blind, zero, _]| {
        matcher.readers(weights) == 1 && matcher.facts(zero).is_size && matcher.maker(is_blind, "IsNaN").is_none()
    });
    let weights = guard.map_or(weights, |[.., unguarded]| unguarded);
    let softmax = softmax_behind(matcher, weights)?;
    let axis = softmax.integer("axis").unwrap_or(if softmax.opset < 13 { 1 } else { -1 });
    let scores = scores(matcher, softmax.input(0)?, MAX_STEPS)?;
    let Scores { mut inputs, steps } = guard.iter().fold(scores, |scores, guard| scores.then(Step::Guard, &guard[..2]));
    inputs.insert(2, values);
    Some(Match::new("Attention", inputs, move |call| attend(call, axis, &steps)).named_after("Softmax"))
}

/// Looks through casts, and through PyTorch's guard that gives zeros to a query that sees no key, as our operation does.
fn softmax_behind<'a>(matcher: &Matcher<'a>, mut weights: Id) -> Option<&'a Node> {
    let mut readers = 1;
    for _ in 0..MAX_STEPS {
        // If anything else wants the weights, they have to be computed whole.
        (matcher.readers(weights) == readers).then_some(())?;
        if let Some(softmax) = matcher.maker(weights, "Softmax") {
            return Some(softmax);
        }
        let is_guard = |&[is_nan, zero, own]: &[Id; 3]| {
            matcher.inputs(is_nan, "IsNaN") == Some([own]) && matcher.number(zero) == Some(0.0)
        };
        let guarded = matcher.inputs(weights, "Where").filter(is_guard).map(|[.., own]| (own, 2));
        (weights, readers) = guarded.or(matcher.before_cast(weights).map(|own| (own, 1)))?;
    }
    None
}

fn scores(matcher: &Matcher, id: Id, steps_left: usize) -> Option<Scores> {
    let is_number = |id: Id| matcher.facts(id).is_size;
    if let Some(mut operands) = matcher.inputs::<2>(id, "MatMul") {
        let mut factors = Vec::new();
        for operand in &mut operands {
            if let Some((unscaled, factor)) =
                matcher.either(*operand, "Mul", |x, factor| is_number(factor).then_some((x, factor)))
            {
                *operand = unscaled;
                factors.push(factor);
            }
        }
        let product = Scores { inputs: operands.into(), steps: Vec::new() };
        return Some(factors.into_iter().fold(product, |scores, factor| scores.then(Step::Times, &[factor])));
    }
    let before = |id| scores(matcher, id, steps_left.checked_sub(1)?).filter(|_| matcher.readers(id) == 1);
    let scaled = |step, x, factor| {
        Some(before(x).filter(|scores| is_number(factor) && !scores.is_masked())?.then(step, &[factor]))
    };
    let hidden = |hides, condition, x, fill| {
        Some(before(x).filter(|_| is_number(fill))?.then(Step::Where { hides }, &[condition, fill]))
    };
    None.or_else(|| before(matcher.before_cast(id)?))
        .or_else(|| matcher.either(id, "Add", |x, mask| Some(before(x)?.then(Step::Plus, &[mask]))))
        .or_else(|| matcher.either(id, "Mul", |x, factor| scaled(Step::Times, x, factor)))
        .or_else(|| matcher.inputs(id, "Div").and_then(|[x, divisor]| scaled(Step::Over, x, divisor)))
        .or_else(|| {
            let [condition, yes, no] = matcher.inputs(id, "Where")?;
            hidden(false, condition, yes, no).or_else(|| hidden(true, condition, no, yes))
        })
}

/// The inputs are the queries, the transposed keys, the values, and then those of the steps.
fn attend(call: &Call, axis: i64, steps: &[Step]) -> Result<Option<Tensor>> {
    let (query, key, value) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
    let rank = query.rank();
    let is_suited = matches!(rank, 3 | 4)
        && position(axis, rank) == Some(rank - 1)
        && [&query, &key, &value].iter().all(|x| x.rank() == rank && x.dtype().is_float() && x.numel() > 0)
        && [&key, &value].iter().all(|x| x.shape()[..rank - 2] == query.shape()[..rank - 2]);
    if !is_suited {
        return Ok(None);
    }
    let shape = [&query.shape()[..rank - 1], &key.shape()[rank - 1..]].concat();
    let fits = |own: &[usize]| broadcast([own, &shape]).is_some_and(|joined| joined[..] == shape[..]);
    let number =
        |input| call.array(input).filter(|array| fits(&array.shape)).and_then(|array| array.number()).map(float);

    let mut scale = 1.0;
    let mut mask: Option<Tensor> = None;
    let mut is_blind = None;
    let mut input = 3;
    for step in steps {
        match (*step, number(input)) {
            (Step::Times, Some(factor)) => scale *= factor,
            (Step::Over, Some(divisor)) => scale /= divisor,
            (Step::Plus, _) if fits(call.shape(input)?) => {
                mask = Some(mask.into_iter().fold(call.tensor(input)?, |new, old| old + new))
            }
            (Step::Where { hides }, _) if fits(call.shape(input)?) => {
                // Adding a number is the same as replacing a score by it only if it is so large that the score is lost.
                let Some(fill) = number(input + 1).filter(|&fill| fill < -1e30) else { return Ok(None) };
                let condition = call.tensor(input)?;
                let seen = mask.map_or(Operand::from(0.0), Operand::from);
                mask = Some(if hides { condition.where_cond(fill, seen) } else { condition.where_cond(seen, fill) });
                input += 1;
            }
            (Step::Guard, _) if number(input + 1) == Some(0.0) && fits(call.shape(input)?) => {
                if call.shape(input)?.last().is_some_and(|&keys| keys > 1) {
                    return Ok(None);
                }
                is_blind = Some(call.tensor(input)?);
            }
            _ => return Ok(None),
        }
        input += 1;
    }

    let dtype = if query.dtype() == value.dtype() { query.dtype() } else { DType::F32 };
    let with_heads = |x: &Tensor| if rank == 3 { x.cast(dtype).unsqueeze(0) } else { x.cast(dtype) };
    let options = mask.iter().fold(AttentionOptions::default().scale(scale), AttentionOptions::mask);
    let y = with_heads(&query).attention(&with_heads(&key).transpose(2, 3), &with_heads(&value), options);
    let y = if rank == 3 { y.squeeze(0) } else { y }.cast(value.dtype());
    Ok(Some(is_blind.iter().fold(y, |y, is_blind| y.masked_fill(is_blind, 0))))
}
