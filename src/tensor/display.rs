//! Printing tensors, in the manner of PyTorch.

use std::fmt;

use super::Tensor;
use crate::{DType, Result};

/// A tensor of more elements than this shows only the edges of each dimension.
const THRESHOLD: usize = 1000;
const EDGE: usize = 3;
const LINE: usize = 80;
const OPENING: &str = "tensor(";

impl Tensor {
    /// Its scheme, or else its dtype.
    pub(crate) fn encoding(&self) -> String {
        self.scheme().map_or_else(|| self.dtype().to_string(), String::from)
    }
}

/// Shows what the handle knows, and never waits.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({:?}, {}, {}{}",
            &*self.layout().shape,
            self.encoding(),
            self.device(),
            if self.is_tracked() { ", tracked" } else { "" }
        )?;
        match self.known_failure() {
            None => f.write_str(")"),
            Some(error) => write!(f, ", failed: {error})"),
        }
    }
}

/// Shows the values, and so waits for them. A precision, as in `{:.2}`, sets the decimals of floats.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shortened = self.numel() > THRESHOLD;
        let cut: Vec<bool> = self.layout().shape.iter().map(|&size| shortened && size > 2 * EDGE).collect();
        let shown = edges(self.detach(), &cut);
        let cells = match cells(&shown, f.precision()) {
            Ok(cells) => cells,
            Err(error) => return write!(f, "{OPENING}failed: {error})"),
        };
        f.write_str(OPENING)?;
        if cells.is_empty() {
            f.write_str("[]")?;
        } else {
            let width = cells.iter().map(String::len).max().unwrap_or(0);
            nest(f, &cells, shown.shape(), &cut, width, OPENING.len())?;
        }
        if shortened || cells.is_empty() {
            write!(f, ", shape={:?}", self.shape())?;
        }
        write!(
            f,
            ", dtype={}, device={}{})",
            self.encoding(),
            self.device(),
            if self.is_tracked() { ", tracked" } else { "" }
        )
    }
}

/// The two ends of each dimension that is `cut`. All are narrowed before any is joined, so the rest is never copied.
fn edges(x: Tensor, cut: &[bool]) -> Tensor {
    let Some(dim) = cut.iter().rposition(|&cut| cut) else { return x };
    Tensor::cat(&[0, -(EDGE as i64)].map(|start| edges(x.narrow(dim, start, EDGE), &cut[..dim])), dim)
}

fn cells(x: &Tensor, precision: Option<usize>) -> Result<Vec<String>> {
    if x.dtype() == DType::Bool {
        return Ok(x.to_vec::<bool>()?.iter().map(bool::to_string).collect());
    }
    if !x.dtype().is_float() {
        return Ok(x.cast(DType::I64).to_vec::<i64>()?.iter().map(i64::to_string).collect());
    }
    let values = x.cast(DType::F32).to_vec::<f32>()?;
    let sizes = || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, greatest) = (sizes().fold(f32::MAX, f32::min), sizes().fold(0.0, f32::max));
    let whole = precision.is_none() && sizes().all(|size| size.fract() == 0.0);
    let scientific = greatest > 1e8 || (!whole && precision.is_none() && (least < 1e-4 || greatest / least > 1e3));
    let decimals = precision.unwrap_or(4);
    let cell = |value: &f32| match value {
        _ if !value.is_finite() => value.to_string().to_lowercase(),
        _ if scientific => format!("{value:.decimals$e}"),
        _ if whole => format!("{value:.0}."),
        _ => format!("{value:.decimals$}"),
    };
    Ok(values.iter().map(cell).collect())
}

fn nest(
    f: &mut fmt::Formatter<'_>,
    cells: &[String],
    shape: &[usize],
    cut: &[bool],
    width: usize,
    indent: usize,
) -> fmt::Result {
    let Some((&size, inner)) = shape.split_first() else {
        return write!(f, "{:>width$}", cells[0]);
    };
    let mut items: Vec<Option<&[String]>> = cells.chunks(cells.len() / size).map(Some).collect();
    if cut[0] {
        items.insert(EDGE, None);
    }
    let per_line = if inner.is_empty() { (LINE.saturating_sub(indent) / (width + 2)).max(1) } else { 1 };
    f.write_str("[")?;
    for (number, item) in items.into_iter().enumerate() {
        match number {
            0 => {}
            _ if number % per_line != 0 => f.write_str(", ")?,
            _ => write!(f, ",{}{:indent$} ", "\n".repeat(inner.len().max(1)), "")?,
        }
        match item {
            Some(cells) => nest(f, cells, inner, &cut[1..], width, indent + 1)?,
            None => f.write_str("...")?,
        }
    }
    f.write_str("]")
}
