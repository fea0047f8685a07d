//! What can be done to any model, given the list of its parts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use super::{
    Buffer, LoadOptions, LoadReport, Param, ParamId, Parts, PartsMut, QuantizationReport, audited_clone, quantize,
    weights,
};
use crate::error::{Site, ensure};
use crate::library::{TensorLibrary, checkpoint, safetensors};
use crate::warning::warn;
use crate::{DType, Device, Error, Result, Scheme, Tensor};

/// A layer or a model. Implement it with [`module!`](crate::module).
///
/// ```
/// use consort::nn::{Linear, Module};
/// use consort::{DType, Device};
///
/// let model = [Linear::new(32, 8, Device::default()), Linear::new(8, 2, Device::default())];
/// let served = model.detached().to_dtype(DType::BF16).to_device(Device::Cpu(1));
/// assert!(served.state_dict().keys().eq(["0.bias", "0.weight", "1.bias", "1.weight"]));
/// ```
pub trait Module {
    /// Lists each field that is itself a module, with [`Parts::add`].
    fn parts<'a>(&'a self, parts: &mut Parts<'a>);

    /// Lists the same fields, under the same names and in the same order.
    fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>);

    /// Every parameter with its name, frozen ones too. A tied one appears under each of its names.
    fn parameters(&self) -> Vec<(String, &Param)> {
        Parts::of(self).params
    }

    /// The same, to be changed.
    fn parameters_mut(&mut self) -> Vec<(String, &mut Param)> {
        PartsMut::of(self).params
    }

    /// Every buffer with its name.
    fn buffers(&self) -> Vec<(String, &Buffer)> {
        Parts::of(self).buffers
    }

    /// Puts every layer in training mode, as it is at first.
    fn train(&mut self) {
        PartsMut::of(self).modes.into_iter().for_each(|mode| mode.evaluating = false);
    }

    /// Puts every layer in evaluation mode: no dropout, and batch norm by its running statistics.
    fn eval(&mut self) {
        PartsMut::of(self).modes.into_iter().for_each(|mode| mode.evaluating = true);
    }

    /// Leaves every parameter out of training. Gradients still flow through the module to its inputs, and batch norm's
    /// running statistics go on moving until [`eval`](Self::eval).
    fn freeze(&mut self) {
        change(self, |value| value.detach(), Tensor::clone);
    }

    /// Makes every float parameter trainable.
    fn unfreeze(&mut self) {
        change(self, |value| if value.is_tracked() { value.clone() } else { Param::leaf(value, true) }, Tensor::clone);
    }

    /// Gives each parameter the values that `change` makes of its name and its old ones, as for clipping weights. A tied
    /// one is changed once, under its first name. It waits for the new values.
    ///
    /// # Errors
    ///
    /// If one has another shape, or fails. The module is then unchanged.
    fn map_parameters(&mut self, mut change: impl FnMut(&str, &Tensor) -> Tensor) -> Result<()>
    where
        Self: Sized,
    {
        let mut state = self.state_dict();
        let mut seen = HashSet::new();
        for (name, param) in self.parameters() {
            match seen.insert(param.id) {
                true => _ = state.insert(name.clone(), change(&name, &param.detach())),
                false => _ = state.remove(&name),
            }
        }
        self.load_state_dict(&state)
    }

    /// A snapshot that tracks nothing, for evaluation and serving. It shares memory until the original is updated.
    /// All of it is frozen, and it keeps the mode: call [`eval`](Self::eval) on it to turn dropout off.
    #[must_use]
    fn detached(&self) -> Self
    where
        Self: Clone,
    {
        changed(self, Tensor::detach, Tensor::clone)
    }

    /// A copy whose parameters have new identities, so that it can sit beside the original in one model without
    /// being tied to it. Ties within it are kept.
    #[must_use]
    fn untied(&self) -> Self
    where
        Self: Clone,
    {
        let (mut copy, mut ids) =
            (changed(self, |value| Param::leaf(value, value.is_tracked()), Tensor::clone), HashMap::new());
        for (_, param) in copy.parameters_mut() {
            param.id = *ids.entry(param.id).or_insert_with(ParamId::fresh);
        }
        copy
    }

    /// A copy on another device, with the same identities.
    #[must_use]
    #[track_caller]
    fn to_device(&self, device: Device) -> Self
    where
        Self: Clone,
    {
        let site = Site::here("to_device");
        let moved = |value: &Tensor| value.within_call(site, || value.converted_lazily(value.dtype(), device));
        changed(self, |value| Param::leaf(&moved(value), value.is_tracked()), moved)
    }

    /// A copy with its floats in another float dtype, with the same identities.
    #[must_use]
    #[track_caller]
    fn to_dtype(&self, dtype: DType) -> Self
    where
        Self: Clone,
    {
        let site = Site::here("to_dtype");
        let cast = |value: &Tensor| {
            value.within_call(site, || {
                ensure!(dtype.is_float(), DType, "weights can be cast only to floats, not to {dtype}");
                let is_cast = value.dtype().is_float() && value.scheme().is_none();
                if is_cast { value.converted_lazily(dtype, value.device()) } else { Ok(value.clone()) }
            })
        };
        changed(self, |value| Param::leaf(&cast(value), value.is_tracked()), cast)
    }

    /// Every parameter and buffer by name, untracked.
    fn state_dict(&self) -> BTreeMap<String, Tensor> {
        let Parts { params, buffers, .. } = Parts::of(self);
        let params = params.into_iter().map(|(name, param)| (name, param.detach()));
        params.chain(buffers.into_iter().map(|(name, buffer)| (name, buffer.get()))).collect()
    }

    /// The [`state_dict`](Self::state_dict) without the frozen parameters: all that training has changed.
    fn trainable_state_dict(&self) -> BTreeMap<String, Tensor> {
        let mut state = self.state_dict();
        for (name, _) in self.parameters().iter().filter(|(_, param)| param.is_frozen()) {
            state.remove(name);
        }
        state
    }

    /// As [`load_state_dict`](Self::load_state_dict), but frozen parameters may be missing, and then stay as they are.
    fn load_trainable_state_dict(&mut self, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        ensure!(!tensors.is_empty(), Invalid, "there is nothing to load: were the weights saved from a frozen model?");
        let (mut all, params) = (tensors.clone(), self.parameters());
        let given: HashSet<ParamId> =
            params.iter().filter(|(name, _)| tensors.contains_key(name)).map(|(_, param)| param.id).collect();
        let kept = params.into_iter().filter(|(_, param)| param.is_frozen() && !given.contains(&param.id));
        all.extend(kept.map(|(name, param)| (name, param.detach())));
        self.load_state_dict(&all)
    }

    /// Sets every parameter and buffer from the tensor of its name, converted to its dtype and device. One name is
    /// enough for a tied parameter, and batch norm's `num_batches_tracked` may be missing. A quantized tensor stays so,
    /// and freezes its parameter.
    ///
    /// # Errors
    ///
    /// Names what is missing, unexpected or of another shape. The module is then unchanged.
    fn load_state_dict(&mut self, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        weights::load_exactly(PartsMut::of(self), tensors)
    }

    /// As [`load_state_dict`](Self::load_state_dict), from any library, of which it reads only what it needs. It blocks.
    ///
    /// A new layer makes its random weights only if they are used, so loading into it needs memory for the model and
    /// one more tensor. Weights that exist are kept until all the new ones are there.
    ///
    /// ```no_run
    /// use consort::library::FileLibrary;
    /// use consort::nn::{Linear, LoadOptions, Module};
    ///
    /// let device = consort::Device::default();
    /// let (mut head, library) = (Linear::new(768, 2, device), FileLibrary::open("model.safetensors", device)?);
    /// let report = head.load_from(&library, LoadOptions::default().rename("classifier.", ""))?;
    /// println!("left in the file: {:?}", report.unused);
    /// # Ok::<(), consort::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Names what is missing or of another shape, unless the options allow that. The module is then unchanged.
    fn load_from(&mut self, library: &dyn TensorLibrary, options: LoadOptions) -> Result<LoadReport> {
        weights::load_from(PartsMut::of(self), library, &options)
    }

    /// Quantizes and freezes every matrix of floats: the weights of linear layers and embeddings. Gradients still flow
    /// through them. It waits, to report each one's error.
    ///
    /// # Errors
    ///
    /// Names the parameter and the block that the scheme cannot hold. The module is then unchanged.
    fn quantize(&mut self, scheme: Scheme) -> Result<QuantizationReport> {
        self.quantize_with(&|_, param| (param.rank() == 2 && param.dtype().is_float()).then_some(scheme))
    }

    /// As [`quantize`](Self::quantize), with a scheme, or none, for each parameter by its name.
    fn quantize_with(&mut self, choose: &dyn Fn(&str, &Param) -> Option<Scheme>) -> Result<QuantizationReport> {
        quantize::quantize(PartsMut::of(self), choose)
    }

    /// Writes the [`state_dict`](Self::state_dict) as a safetensors file, which appears whole or not at all.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        warn_of_broken_ties(self);
        safetensors::save(path, &self.state_dict())
    }

    /// As [`save`](Self::save), for the [`trainable_state_dict`](Self::trainable_state_dict). It refuses a module
    /// that is wholly frozen, as a [`detached`](Self::detached) one is.
    fn save_trainable(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let trains = self.parameters().iter().any(|(_, param)| !param.is_frozen());
        ensure!(trains, Invalid, "every parameter is frozen; save the model that is trained, not a detached one");
        warn_of_broken_ties(self);
        safetensors::save(path, &self.trainable_state_dict())
    }

    /// Reads what [`save_trainable`](Self::save_trainable) wrote, or the weights of a checkpoint.
    fn load_trainable(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let tensors = checkpoint::weights(path.as_ref(), None, is_partitioned(self))?.tensors;
        self.load_trainable_state_dict(&tensors).map_err(|error| in_file(path.as_ref(), &error))
    }

    /// Reads a safetensors file, as [`load_state_dict`](Self::load_state_dict) does. That may be a
    /// [checkpoint](crate::train::Checkpoints) of one model; frozen parameters that it has left out stay as they are. In
    /// a folder, a `model.safetensors` comes before a checkpoint.
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        load(self, path.as_ref(), None)
    }

    /// As [`load`](Self::load), for the model that has this name in a checkpoint of a [`Bundle`](crate::train::Bundle).
    fn load_part(&mut self, path: impl AsRef<Path>, name: &str) -> Result<()>
    where
        Self: Sized,
    {
        load(self, path.as_ref(), Some(name))
    }
}

fn load(module: &mut impl Module, path: &Path, part: Option<&str>) -> Result<()> {
    let checkpoint::Weights { tensors, lacks_frozen } = checkpoint::weights(path, part, is_partitioned(module))?;
    let loaded =
        if lacks_frozen { module.load_trainable_state_dict(&tensors) } else { module.load_state_dict(&tensors) };
    loaded.map_err(|error| in_file(path, &error))
}

fn is_partitioned(module: &impl Module) -> bool {
    module.parameters().iter().any(|(_, param)| param.source().is_some())
}

fn in_file(path: &Path, error: &Error) -> Error {
    Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Maps every parameter and buffer. Tied parameters are mapped once, and so stay tied.
fn change(module: &mut (impl Module + ?Sized), param: impl Fn(&Tensor) -> Tensor, buffer: impl Fn(&Tensor) -> Tensor) {
    let (parts, mut done) = (PartsMut::of(module), HashMap::new());
    for (_, place) in parts.params {
        let Param { id, value, .. } = place;
        let (old, new) = done.entry(*id).or_insert_with(|| (value.clone(), param(value)));
        *value = if old.is(value) && old.is_tracked() == value.is_tracked() { new.clone() } else { param(value) };
        place.mark();
    }
    parts.buffers.iter().for_each(|(_, state)| state.set(&buffer(&state.get())));
}

fn changed<M: Module + Clone>(module: &M, param: impl Fn(&Tensor) -> Tensor, buffer: impl Fn(&Tensor) -> Tensor) -> M {
    let (mut copy, unlisted) = audited_clone(module);
    unlisted.inspect(|unlisted| unlisted.warn());
    change(&mut copy, param, buffer);
    copy
}

/// The file is still written, so that no weights are lost.
fn warn_of_broken_ties(model: &impl Module) {
    let mut firsts = HashMap::new();
    for (name, param) in model.parameters() {
        let (first_name, first) = firsts.entry(param.id()).or_insert((name.clone(), param));
        if !first.is(param) {
            warn(&format!(
                "{first_name} and {name} are tied, but were set apart, and `load` refuses the file if they differ; \
                 `map_parameters` keeps ties"
            ));
        }
    }
}
