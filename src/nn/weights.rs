//! Loading named tensors into a module, all or nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Param, PartsMut};
use crate::error::ensure;
use crate::{Result, Tensor};

/// An error names no more tensors than this for each kind of mismatch.
const LISTED: usize = 4;

pub(super) fn load(parts: PartsMut, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let mut sources = HashMap::new();
    for (name, param) in &parts.params {
        if let Some(source) = tensors.get(name) {
            let (first, earlier) = *sources.entry(param.id).or_insert((name, source));
            let differ = !earlier.is(source)
                && earlier.shape() == source.shape()
                && earlier.ne(source.to(earlier.device())).any_all().item()?;
            ensure!(!differ, Invalid, "{first} and {name} are tied in the model, but have different weights");
        }
    }
    let params = parts.params.iter().map(|(name, param)| {
        (name, param.value.clone(), tensors.get(name).or(sources.get(&param.id).map(|(_, source)| *source)))
    });
    let wanted: Vec<_> =
        params.chain(parts.buffers.iter().map(|(name, buffer)| (name, buffer.get(), tensors.get(name)))).collect();
    check(&wanted, tensors)?;

    let convert =
        |old: &Tensor, source: &Tensor| Param::leaf(&source.cast(old.dtype()).to(old.device()), old.is_tracked());
    let (mut values, mut tied) = (Vec::new(), HashMap::new());
    for (number, (_, old, source)) in wanted.iter().enumerate() {
        let source = source.expect("checked above");
        values.push(match parts.params.get(number) {
            Some((_, param)) => {
                tied.entry((param.id, old.is_tracked())).or_insert_with(|| convert(old, source)).clone()
            }
            None => convert(old, source),
        });
    }
    values.iter().try_for_each(Tensor::wait)?;
    let mut values = values.into_iter();
    parts.params.into_iter().zip(&mut values).for_each(|((_, param), value)| param.value = value);
    parts.buffers.iter().zip(values).for_each(|((_, buffer), value)| buffer.set(&value));
    Ok(())
}

/// `wanted` has each of the module's names, its tensor, and the one that is to replace it.
fn check(wanted: &[(&String, Tensor, Option<&Tensor>)], tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let (mut missing, mut misfits) = (Vec::new(), Vec::new());
    for (name, old, source) in wanted {
        let Some(source) = source else {
            missing.push(name.to_string());
            continue;
        };
        source.check()?;
        if source.shape() != old.shape() {
            misfits.push(format!("{name} is {:?}, not {:?}", source.shape(), old.shape()));
        } else if source.dtype().is_float() != old.dtype().is_float() {
            misfits.push(format!("{name} is {}, not {}", source.dtype(), old.dtype()));
        }
    }
    let known: BTreeSet<&String> = wanted.iter().map(|(name, ..)| *name).collect();
    let unexpected =
        tensors.keys().filter(|name| !known.contains(name)).map(|name| name.escape_debug().to_string()).collect();
    let describe = |(label, mut items): (&str, Vec<String>)| {
        let more = items.split_off(items.len().min(LISTED)).len();
        let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
        (!items.is_empty()).then(|| format!("{label}{}{rest}", items.join(", ")))
    };
    let problems: Vec<_> =
        [("missing ", missing), ("unexpected ", unexpected), ("", misfits)].into_iter().filter_map(describe).collect();
    ensure!(problems.is_empty(), Shape, "the weights do not fit the model: {}", problems.join("; "));
    Ok(())
}
