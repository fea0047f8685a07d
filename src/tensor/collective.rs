//! The two ends of a collective that a library or a thread of its own runs, and the order of work around it.

use super::launch::apply;
use super::{Tensor, scope};
use crate::actors::{Pending, Reducer};
use crate::devices::Payload;
use crate::error::Site;
use crate::ops::{Dims, Op, Spec};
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
                Self::awaiting(sum, addends[0].spec(), device, "all_reduce")
            };
            Some(parts.iter().map(|part| receive(part.device()).cast(part.dtype())).collect())
        })
    }

    /// Sends the values to the host or, for a `library`, lends them where they are. `is_sum` is as for
    /// [`Client::contribute`](crate::Client::contribute).
    pub(crate) fn lend(&self, library: bool, is_sum: bool, site: Site) -> Pending<Payload> {
        let values = self.forced();
        let lent = values.slot().and_then(|(client, slot)| match library {
            true => client.contribute(values.operand(slot), is_sum, site),
            false => client.send(values.operand(slot), Device::Cpu(0), site),
        });
        lent.unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// A tensor of values that are yet to come.
    #[track_caller]
    pub(crate) fn awaiting(values: Pending<Payload>, spec: Spec, device: Device, operation: &'static str) -> Tensor {
        scope::creation(operation, device, || Ok(Self::receive(spec, device, || Ok(values))))
    }

    /// A tensor with no elements, which exists once these do. Unlike an empty view, it keeps none of their memory.
    pub(crate) fn token(tensors: &[&Tensor]) -> Tensor {
        let spec = Spec { dtype: DType::F32, shape: Dims::of(&[0]) };
        scope::operation("token", tensors, || apply(Op::Fill(0.into(), Box::new(spec)), tensors))
    }

    /// The same values, which no operation gets before the [token](Self::token) exists. It is on the same device.
    pub(super) fn after(self, token: &Tensor) -> Tensor {
        let nothing = token.cast(self.dtype());
        scope::framed(Site::here("token"), &[], Some(token.device()), || {
            self.into_dense().assign(nothing.layout(), &nothing)
        })
    }
}
