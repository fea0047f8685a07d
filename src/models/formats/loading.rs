//! Filling a model from a weights file, one tensor at a time.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Format, gguf, names, timm};
use crate::library::FileLibrary;
use crate::models::errors::invalid;
use crate::models::family::Family;
use crate::models::model::{Architecture, Head, initialize, is_classifier, is_pooler};
use crate::models::text::Settings;
use crate::nn::LoadOptions;
use crate::{DType, Result, Scheme, Tensor};

/// The names of the table of the tokens' embeddings in decoders.
const TABLES: [&str; 2] = ["wte.weight", "embed_tokens.weight"];
/// How many values of each weight go into the checksum.
const SAMPLE: usize = 64;

/// What to make of a file's tensors.
#[derive(Clone, Debug)]
pub(in crate::models) struct Plan {
    pub format: Format,
    pub dtype: DType,
    pub scheme: Option<Scheme>,
    pub dequantizes: bool,
    pub has_new_head: bool,
    pub is_lazy: bool,
}

impl Plan {
    pub(in crate::models) fn new(format: Format) -> Self {
        Self { format, dtype: DType::F32, scheme: None, dequantizes: false, has_new_head: false, is_lazy: false }
    }

    fn packed(&self, name: &str, x: Tensor) -> Tensor {
        let is_quantized = |scheme: &Scheme| {
            let fits = matches!(*x.shape(), [_, width] if scheme.row_bytes(width).is_ok());
            fits && !is_classifier(name) && !is_pooler(name)
        };
        match self.scheme.filter(is_quantized) {
            Some(scheme) => x.quantize(scheme),
            None if self.dequantizes => x.dequantize(),
            None => x,
        }
    }
}

/// From a file's tensors to the model's.
#[derive(Clone)]
struct Conversion {
    plan: Plan,
    family: Family,
    /// The width of a head, if the file interleaves the halves that RoPE turns.
    interleaved_width: Option<usize>,
}

impl Conversion {
    fn apply(&self, name: &str, mut x: Tensor) -> Tensor {
        if self.plan.format == Format::Transformers && names::is_transposed(self.family, name) && x.rank() == 2 {
            x = x.dequantize().transpose(0, 1);
        }
        if let Some(width) = self.interleaved_width.filter(|_| name.contains(".q_proj.") || name.contains(".k_proj.")) {
            x = gguf::in_halves(x, width);
        }
        self.plan.packed(name, x)
    }
}

fn table_in(weights: &FileLibrary) -> Option<String> {
    weights.tensors().map(|tensor| tensor.name).find(|name| TABLES.iter().any(|table| name.ends_with(table)))
}

/// Whether a decoder's file has an output layer that is not a copy of its embeddings.
pub(in crate::models) fn has_own_output(weights: &FileLibrary) -> Result<bool> {
    let Some(table) = table_in(weights).filter(|_| weights.info(names::OUTPUT).is_some()) else { return Ok(false) };
    let table = weights.tensor(&table)?;
    let output = weights.tensor(names::OUTPUT)?;
    Ok(table.shape() != output.shape() || table.ne(&output).any_all().item()?)
}

/// Returns a checksum of the first values of every weight, as the file has them.
pub(in crate::models) fn load(model: &mut dyn Architecture, weights: &FileLibrary, plan: &Plan) -> Result<u32> {
    let config = model.settings().clone();
    let head = model.head();
    let own: HashSet<String> = model.state_dict().into_keys().collect();
    // A file of tied weights may have only their other name.
    let absent_table = TABLES.into_iter().find(|table| own.contains(*table) && !own.contains(names::OUTPUT));
    let absent_table = absent_table.filter(|_| plan.format == Format::Transformers && table_in(weights).is_none());
    let stored_names = RefCell::new(HashMap::new());
    let rename = |stored: String| {
        let name = match plan.format {
            Format::Transformers => names::from_file(config.family, &stored),
            Format::Gguf { .. } => gguf::own_name(config.family, &stored)?,
            Format::Timm => timm::own_name(&stored),
        };
        let name = absent_table.filter(|_| name == names::OUTPUT).map_or(name, String::from);
        stored_names.borrow_mut().insert(name.clone(), stored);
        let is_replaced = plan.has_new_head && is_classifier(&name);
        (!is_replaced && (own.contains(&name) || !names::is_spare(head, &name))).then_some(name)
    };

    let interleaved_width = match plan.format {
        Format::Gguf { is_interleaved: true } => Some(Settings::read(&config)?.blocks[0].head_width),
        _ => None,
    };
    let samples = RefCell::new(Vec::new());
    let conversion = Conversion { plan: plan.clone(), family: config.family, interleaved_width };
    let library = Arc::new(weights.clone());
    let transform = |name: &str, x: Tensor| {
        samples.borrow_mut().extend(sample(&x));
        let x = conversion.apply(name, x);
        if !plan.is_lazy || x.scheme().is_some() {
            return x;
        }
        let stored = stored_names.borrow().get(name).map_or(name, String::as_str).to_owned();
        let (conversion, library, name) = (conversion.clone(), library.clone(), name.to_owned());
        Tensor::lazy(x.shape(), x.dtype(), x.device(), move || Ok(conversion.apply(&name, library.tensor(&stored)?)))
    };

    let mut report =
        model.load_from(weights, LoadOptions::default().rename_with(rename).transform(transform).partial())?;
    let is_new = |name: &str| {
        let may_lack_pooler = plan.has_new_head || head == Head::None;
        plan.has_new_head && is_classifier(name) || may_lack_pooler && is_pooler(name)
    };
    let new: Vec<String> = report.missing.extract_if(.., |name| is_new(name)).collect();
    if !report.is_exact() {
        return Err(invalid(format!("the weights do not fit the model's settings: {report}")));
    }
    initialize(model, &|name| new.iter().any(|own| own == name))?;

    let mut checksum = flate2::Crc::new();
    Tensor::cat(&samples.take(), 0).to_vec::<f32>()?.iter().for_each(|value| checksum.update(&value.to_le_bytes()));
    Ok(checksum.sum())
}

/// The first values of a weight, in a buffer of their own, so that the weight's can be freed.
fn sample(x: &Tensor) -> Option<Tensor> {
    let first_row = (x.rank() > 0 && x.numel() > 0).then(|| x.narrow(0, 0, 1).dequantize().flatten(0, -1))?;
    Some(first_row.narrow(0, 0, SAMPLE.min(first_row.numel())).cast(DType::F32).abs())
}
