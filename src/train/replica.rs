//! One device's copy of a model and its optimizer.

use std::collections::BTreeMap;

use super::Optimizer;
use super::sharding::Share;
use crate::nn::Module;
use crate::tensor::Role;
use crate::{Client, DType, Device, Result, Tensor, get_client};

#[derive(Clone, Debug)]
pub(super) struct Replica<M> {
    pub client: Client,
    pub model: M,
    pub optimizer: Optimizer,
    pub share: Share,
    /// It missed an update that the others took, and has yet to copy it.
    pub behind: bool,
}

impl<M: Module + Clone> Replica<M> {
    /// One that only stands for its device, until it is [renewed](Self::renewed).
    pub(super) fn placeholder(model: &M, optimizer: &Optimizer, device: Device) -> Result<Self> {
        let mut optimizer = optimizer.clone();
        optimizer.keep_only(&Default::default());
        Ok(Self { client: get_client(device)?, model: model.clone(), optimizer, share: Share::new(1.0), behind: false })
    }

    /// A replica in this one's place, with other values. It waits for the copy, so that one which has failed is never used.
    pub(super) fn renewed(&self, model: &M, optimizer: &Optimizer) -> Result<Self> {
        let device = self.device();
        let (client, model, optimizer) = (get_client(device)?, model.to_device(device), optimizer.to_device(device));
        model.state_dict().values().chain(optimizer.tensors()).try_for_each(|x| x.wait())?;
        set_buffers(&model, &buffers(&model));
        Ok(Self { client, model, optimizer, share: self.share, behind: false })
    }

    pub(super) fn device(&self) -> Device {
        self.client.device()
    }

    /// The model with its weights rounded to `dtype`. They are leaves, so each gradient is whole as early as it can be.
    pub(super) fn rounded(&self, dtype: DType) -> M {
        let mut model = self.model.clone();
        let mut params = model.parameters_mut();
        params.retain(|(_, param)| param.dtype().is_float());
        let wider = params.iter().filter(|(_, param)| param.scheme().is_none() && param.dtype() != dtype);
        let wider: BTreeMap<_, &Tensor> = wider.map(|(_, param)| (param.id(), &param.value)).collect();
        let converted = Tensor::cast_all(&wider.values().copied().collect::<Vec<_>>(), dtype);
        let mut converted: BTreeMap<_, Tensor> = wider.into_keys().zip(converted).collect();

        let mut rounded = BTreeMap::new();
        for (_, param) in params {
            let round = || {
                let value = converted.remove(&param.id()).unwrap_or_else(|| param.detach());
                if param.scheme().is_some() || param.is_frozen() { value } else { value.as_leaf(Role::Param) }
            };
            param.value = rounded.entry(param.id()).or_insert_with(round).clone();
        }
        model
    }
}

pub(super) fn buffers(model: &impl Module) -> Vec<Tensor> {
    model.buffers().iter().map(|(_, buffer)| buffer.get()).collect()
}

/// Unlike a user's edit, this reaches no other replica.
pub(super) fn set_buffers(model: &impl Module, values: &[Tensor]) {
    for ((_, buffer), value) in model.buffers().into_iter().zip(values) {
        buffer.set(value);
        buffer.take_edit();
    }
}
