//! Sums over several devices that a library of theirs computes.

use super::{Tensor, scope};
use crate::actors::Reducer;
use crate::error::Site;
use crate::{DType, Device};

impl Tensor {
    /// The sum of floats of one shape, which has elements, with a part on each of the reducer's devices. It is added in
    /// `f32`, and is not tracked. Gives `None` if the reducer cannot take these parts, or has stopped.
    #[track_caller]
    pub(crate) fn all_reduce(parts: &[Tensor], reducer: &Reducer) -> Option<Vec<Tensor>> {
        let site = scope::outermost(Site::here("all_reduce"));
        scope::within(site, || {
            let addends: Vec<Tensor> =
                parts.iter().map(|part| part.forced().detach().dequantize().cast(DType::F32)).collect();
            let operand = |addend: &Tensor| {
                let (client, slot) = addend.slot().ok().filter(|(client, _)| reducer.has_member(client))?;
                Some((client.clone(), addend.operand(slot)))
            };
            let mut sums = reducer.sum(addends.iter().map(operand).collect::<Option<_>>()?, site)?;
            let mut receive = |device: Device| {
                let sum = sums.remove(&device).expect("each device has one part");
                scope::creation("all_reduce", device, || Ok(Self::receive(addends[0].spec(), device, || Ok(sum))))
            };
            Some(parts.iter().map(|part| receive(part.device()).cast(part.dtype())).collect())
        })
    }
}
