//! Loading named tensors into a module, all or nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use super::{Param, ParamId, PartsMut};
use crate::error::{ensure, error};
use crate::library::TensorLibrary;
use crate::{Result, Tensor};

/// A report's text names no more tensors than this for each kind of mismatch.
const LISTED: usize = 4;
/// Many files of batch norm's weights lack it, and PyTorch loads them.
const OPTIONAL_BUFFER: &str = "num_batches_tracked";

type Rename<'a> = Box<dyn Fn(String) -> Option<String> + 'a>;
type Transform<'a> = Box<dyn Fn(&str, Tensor) -> Tensor + 'a>;

/// How [`Module::load_from`](super::Module::load_from) matches a library's names to a module's.
#[derive(Default)]
#[must_use]
pub struct LoadOptions<'a> {
    renames: Vec<Rename<'a>>,
    transforms: Vec<Transform<'a>>,
    partial: bool,
    exact: bool,
}

impl<'a> LoadOptions<'a> {
    /// Replaces a part of each of the library's names. Renames apply in the order in which they are given.
    pub fn rename(self, from: &'a str, to: &'a str) -> Self {
        self.rename_with(move |name| Some(name.replace(from, to)))
    }

    /// Renames by a function. A tensor for which it gives `None` is ignored, and not reported.
    pub fn rename_with(mut self, rename: impl Fn(String) -> Option<String> + 'a) -> Self {
        self.renames.push(Box::new(rename));
        self
    }

    /// Changes each tensor, given its new name, before its shape is checked: to transpose, quantize or dequantize it.
    pub fn transform(mut self, transform: impl Fn(&str, Tensor) -> Tensor + 'a) -> Self {
        self.transforms.push(Box::new(transform));
        self
    }

    /// Loads what fits, and only reports what is missing or misshapen, as for a model with a new head. It is still
    /// an error if nothing fits.
    pub fn partial(self) -> Self {
        Self { partial: true, ..self }
    }

    /// Makes an unused tensor an error too.
    pub fn exact(self) -> Self {
        Self { exact: true, ..self }
    }
}

impl fmt::Debug for LoadOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions")
            .field("partial", &self.partial)
            .field("exact", &self.exact)
            .finish_non_exhaustive()
    }
}

/// A tensor that did not fit.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Misfit {
    /// Its name in the module.
    pub name: String,
    /// How it differs from what was needed.
    pub reason: String,
}

/// How a library differed from a module.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The module's names that the library lacks.
    pub missing: Vec<String>,
    /// The library's names that the module lacks.
    pub unused: Vec<String>,
    /// The module's names whose tensors are of another shape or kind.
    pub misshapen: Vec<Misfit>,
}

impl LoadReport {
    /// Whether they did not differ.
    pub fn is_exact(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let misshapen: Vec<String> =
            self.misshapen.iter().map(|Misfit { name, reason }| format!("{name} is {reason}")).collect();
        let describe = |(label, items): (&str, &[String])| {
            let first: Vec<String> = items.iter().take(LISTED).map(|item| item.escape_debug().to_string()).collect();
            let rest = if items.len() > LISTED { format!(" and {} more", items.len() - LISTED) } else { String::new() };
            (!items.is_empty()).then(|| format!("{label}{}{rest}", first.join(", ")))
        };
        let kinds = [("missing ", &self.missing[..]), ("unexpected ", &self.unused), ("", &misshapen)];
        let problems: Vec<_> = kinds.into_iter().filter_map(describe).collect();
        f.write_str(&if problems.is_empty() { "every tensor fits".into() } else { problems.join("; ") })
    }
}

pub(super) fn load_from(parts: PartsMut, library: &dyn TensorLibrary, options: &LoadOptions) -> Result<LoadReport> {
    let own = parts.names();
    let listed = BTreeSet::from_iter(library.paths());
    let (mut paths, mut unused) = (BTreeMap::new(), Vec::new());
    for path in &listed {
        match options.renames.iter().try_fold(path.clone(), |name, rename| rename(name)) {
            Some(name) if !own.contains(&name) => unused.push(path.clone()),
            Some(name) if paths.contains_key(&name) => {
                return Err(error!(Invalid, "{:?} and {path:?} are both renamed to {name:?}", paths[&name]));
            }
            renamed => paths.extend(renamed.map(|name| (name, path))),
        }
    }
    let fetch = |name: &String| {
        // A library need not list all that it has.
        let Some(path) = paths.get(name).copied().or(Some(name).filter(|name| !listed.contains(*name))) else {
            return Ok(None);
        };
        let transformed = |tensor| options.transforms.iter().fold(tensor, |tensor, transform| transform(name, tensor));
        Ok(library.query_blocking(&path.as_str().into())?.map(transformed))
    };
    load(parts, fetch, unused, options)
}

pub(super) fn load_exactly(parts: PartsMut, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let own = parts.names();
    let unused = tensors.keys().filter(|name| !own.contains(name)).cloned().collect();
    load(parts, |name| Ok(tensors.get(name).cloned()), unused, &LoadOptions::default().exact()).map(drop)
}

/// Each tensor is converted before the next is fetched, so that only one is held in both forms.
fn load(
    parts: PartsMut,
    fetch: impl Fn(&String) -> Result<Option<Tensor>>,
    unused: Vec<String>,
    options: &LoadOptions,
) -> Result<LoadReport> {
    let mut report = LoadReport { unused, ..LoadReport::default() };
    let mut params = HashMap::<ParamId, (&String, Tensor)>::new();
    let mut absent = Vec::new();
    let mut given = HashSet::new();
    for (name, param) in &parts.params {
        let Some(source) = fetch(name)? else {
            absent.push((name, param.id));
            continue;
        };
        given.insert(param.id);
        let Some(value) = fitted(name, param, source, &mut report)? else { continue };
        let (first, earlier) = params.entry(param.id).or_insert_with(|| (name, value.clone()));
        ensure!(
            are_equal(earlier, &value)?,
            Invalid,
            "{first} and {name} are tied in the model, but have different weights"
        );
    }
    report.missing.extend(absent.into_iter().filter(|(_, id)| !given.contains(id)).map(|(name, _)| name.clone()));

    let mut buffers = Vec::new();
    for (name, buffer) in &parts.buffers {
        match fetch(name)? {
            Some(source) => buffers.extend(fitted(name, &buffer.get(), source, &mut report)?.map(|new| (buffer, new))),
            None if name.rsplit('.').next() == Some(OPTIONAL_BUFFER) => {}
            None => report.missing.push(name.clone()),
        }
    }
    let any_fits = !params.is_empty() || !buffers.is_empty();
    let whole = (options.partial && any_fits) || (report.missing.is_empty() && report.misshapen.is_empty());
    ensure!(whole && (report.unused.is_empty() || !options.exact), Shape, "the weights do not fit the model: {report}");

    buffers.into_iter().for_each(|(buffer, value)| buffer.set(&value.forced()));
    let params: HashMap<ParamId, Tensor> = params.into_iter().map(|(id, (_, value))| (id, value)).collect();
    for (_, param) in parts.params {
        if let Some(value) = params.get(&param.id) {
            // Ties share one leaf, unless only some of them are frozen.
            let is_alike = value.is_tracked() == param.is_tracked();
            param.value = if is_alike { value.clone() } else { Param::leaf(value, param.is_tracked()) };
            param.mark();
        }
    }
    Ok(report)
}

/// A NaN equals another here.
fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.is(b) {
        return Ok(true);
    }
    let (a, b) = (&a.forced_once(), b.forced_once().to(a.device()));
    Ok(!a.ne(&b).logical_and(a.eq(a).logical_or(b.eq(&b))).any_all().item::<bool>()?)
}

/// What `new` becomes in the place of `old`, once that has been computed, unless it is lazy or partitioned; or nothing, if the
/// report says why not.
fn fitted(name: &str, old: &Tensor, new: Tensor, report: &mut LoadReport) -> Result<Option<Tensor>> {
    new.check()?;
    let reason = if new.shape() != old.shape() {
        format!("{:?}, not {:?}", new.shape(), old.shape())
    } else if new.dtype().is_float() != old.dtype().is_float() {
        format!("{}, not {}", new.dtype(), old.dtype())
    } else {
        let value = Param::successor(old, &new);
        drop(new);
        return value.wait_unless_elsewhere().map(|()| Some(value));
    };
    report.misshapen.push(Misfit { name: name.into(), reason });
    Ok(None)
}
