//! Quantizing a module's weights, and what that cost each of them.

use std::collections::HashMap;
use std::fmt;

use bytesize::ByteSize;

use super::{Misfit, Param, PartsMut};
use crate::{DType, Error, Result, Scheme, Tensor};

/// What [`Module::quantize`](super::Module::quantize) did. It prints as a table.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct QuantizationReport {
    /// Each weight that was quantized. A tied one is there once, under its first name.
    pub layers: Vec<QuantizedLayer>,
    /// Each that was left as it was because its rows do not fit the scheme, with the reason.
    pub skipped: Vec<Misfit>,
}

/// One weight of a [`QuantizationReport`].
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct QuantizedLayer {
    /// The parameter's name.
    pub name: String,
    /// Its scheme now.
    pub scheme: Scheme,
    /// Its size before.
    pub bytes_before: usize,
    /// Its size now.
    pub bytes_after: usize,
    /// The norm of the error over the norm of the weight.
    pub relative_error: f32,
    /// The largest error in one element.
    pub max_error: f32,
}

pub(super) fn quantize(parts: PartsMut, choose: &dyn Fn(&str, &Param) -> Option<Scheme>) -> Result<QuantizationReport> {
    let (mut report, mut values) = (QuantizationReport::default(), HashMap::new());
    for (name, param) in &parts.params {
        let Some(scheme) = choose(name, param).filter(|_| !values.contains_key(&param.id)) else { continue };
        scheme.check_writable()?;
        if let Err(misfit) = scheme.row_bytes(param.shape().last().copied().unwrap_or(0)) {
            report.skipped.push(Misfit { name: name.clone(), reason: misfit.to_string() });
            values.insert(param.id, None);
            continue;
        }
        let packed = param.quantize(scheme);
        let [relative_error, max_error] = (packed.wait().and_then(|()| errors(param, &packed)))
            .map_err(|cause| Error::new(cause.kind(), format!("{name}: {cause}")))?;
        let (name, bytes_before, bytes_after) = (name.clone(), param.nbytes(), packed.nbytes());
        report.layers.push(QuantizedLayer { name, scheme, bytes_before, bytes_after, relative_error, max_error });
        values.insert(param.id, Some(packed));
    }
    for (_, param) in parts.params {
        values.get(&param.id).into_iter().flatten().for_each(|packed| param.value = packed.clone());
        param.mark();
    }
    Ok(report)
}

fn errors(original: &Tensor, packed: &Tensor) -> Result<[f32; 2]> {
    if original.numel() == 0 {
        return Ok([0.0; 2]);
    }
    let original = original.detach().dequantize().cast(DType::F32);
    let (error, peak) = ((packed.dequantize() - &original).abs(), original.abs().amax_all().maximum(f32::MIN_POSITIVE));
    // Over the peak, squares neither overflow nor all vanish.
    let norm = |x: &Tensor| (x / &peak).pow(2).sum_all().sqrt();
    Ok([(norm(&error) / norm(&original).maximum(f32::MIN_POSITIVE)).item()?, error.amax_all().item()?])
}

impl fmt::Display for QuantizationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.layers.iter().map(|layer| layer.name.len()).max().unwrap_or(0).max(5);
        let size = |bytes: usize| ByteSize(bytes as u64).to_string();
        writeln!(f, "{:width$}  {:>10}  {:>10}  {:>7}  {:>9}  scheme", "layer", "before", "after", "error", "largest")?;
        for QuantizedLayer { name, scheme, bytes_before, bytes_after, relative_error, max_error } in &self.layers {
            let (before, after, percent) = (size(*bytes_before), size(*bytes_after), 100.0 * relative_error);
            writeln!(f, "{name:width$}  {before:>10}  {after:>10}  {percent:6.2}%  {max_error:9.2e}  {scheme}")?;
        }
        let (before, after) =
            self.layers.iter().fold((0, 0), |sums, x| (sums.0 + x.bytes_before, sums.1 + x.bytes_after));
        writeln!(f, "{:width$}  {:>10}  {:>10}", "total", size(before), size(after))?;
        self.skipped.iter().try_for_each(|Misfit { name, reason }| writeln!(f, "{name:width$}  skipped: {reason}"))
    }
}
