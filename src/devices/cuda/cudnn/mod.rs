//! Convolution and attention through cuDNN 9, which is loaded at run time.
//!
//! `convolution` and `attention` turn a request into a `graph`, or decline it. `plan` has cuDNN compile a graph,
//! through `api`. [`Cudnn`] keeps the plans, and runs them on a GPU's compute stream.
//!
//! Its own tests have the real library validate and compile graphs for GPUs that are only described to it. They
//! cannot create a handle or run a plan: the suite `runtime` does that, on a machine with a GPU.

mod api;
mod attention;
mod constants;
mod convolution;
mod graph;
mod plan;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

pub(in crate::devices) use attention::{Attention, Dropout, Gradients};
pub(in crate::devices) use convolution::{Convolution, Pass};

use self::api::{Api, Failure, Handle, REMEDY, Version};
use self::constants::{INTERNAL_ERROR, NOT_SUPPORTED};
use self::graph::{Call, Graph};
use self::plan::Plan;
use super::Outcome;
use super::context::capability;
use super::gpu::Gpu;
use crate::error::error;
use crate::{Error, Result};

/// How many plans and refusals are kept for each GPU. A convolutional network needs a few hundred.
const CAPACITY: usize = 1024;

/// A tensor on the device. Its sizes and strides count elements.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Operand {
    pub address: u64,
    pub sizes: [usize; 4],
    pub strides: [usize; 4],
}

impl Operand {
    /// The number of elements from the first to the last.
    fn span(&self) -> usize {
        1 + self.sizes.iter().zip(self.strides).map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>()
    }

    /// Many of cuDNN's kernels index with 32 bits, and it has no empty tensors.
    fn is_indexable(&self) -> bool {
        !self.sizes.contains(&0) && self.span() <= i32::MAX as usize
    }
}

/// What cuDNN's limits depend on.
#[derive(Clone, Copy)]
struct Platform {
    version: Version,
    /// The GPU's compute capability, such as 90 for 9.0.
    capability: i32,
}

/// cuDNN's answer for one graph.
struct Entry {
    /// The plan, or why there is none.
    plan: Result<Plan, String>,
    last_use: u64,
    has_run: bool,
}

/// cuDNN on one GPU.
pub(in crate::devices) struct Cudnn {
    gpu: Arc<Gpu>,
    api: &'static Api,
    handle: Handle,
    platform: Platform,
    plans: RefCell<HashMap<Graph, Entry>>,
    /// Counts the uses of `plans`.
    clock: Cell<u64>,
}

// SAFETY: any thread may use a handle and its plans, one at a time.
unsafe impl Send for Cudnn {}

/// The version and the path of the library, or the cause and the remedy. This opens no GPU.
pub(in crate::devices) fn describe() -> Result<String, String> {
    Api::get().map(|api| format!("{} ({})", api.version, api.path.display()))
}

impl Cudnn {
    /// Fails with the cause and the remedy.
    pub(in crate::devices) fn open(gpu: &Arc<Gpu>) -> Result<Self, String> {
        let api = Api::get()?;
        let [major, minor] = capability(gpu.index())?;
        let platform = Platform { version: api.version, capability: 10 * major + minor };
        if platform.version >= Version(91100) && platform.capability < 75 {
            return Err(format!("cuDNN {} does not run on compute capability {major}.{minor}; use 9.10", api.version));
        }
        // SAFETY: the GPU, and so its stream, is kept beside the handle.
        let created =
            exclusively(gpu, || unsafe { api.create(gpu.compute.raw()) }).map_err(|error| error.to_string())?;
        let handle = created
            .map_err(|failure| format!("cuDNN {} does not start: {}; {REMEDY}", api.version, failure.message))?;
        Ok(Self { gpu: gpu.clone(), api, handle, platform, plans: RefCell::default(), clock: Cell::new(0) })
    }

    /// # Safety
    ///
    /// Each operand lies in memory of this GPU that the compute stream may use. The one that is written overlaps no
    /// other.
    pub(in crate::devices) unsafe fn convolve(&self, convolution: &Convolution) -> Result<Outcome> {
        match convolution.call() {
            // SAFETY: the caller's promise is the one that this asks for.
            Ok(call) => unsafe { self.run(&call) },
            Err(reason) => Ok(declined(reason)),
        }
    }

    /// # Safety
    ///
    /// The operands have the sizes that [`Attention`] gives, and lie in memory of this GPU that the compute stream may
    /// use. Those that are written overlap no other.
    pub(in crate::devices) unsafe fn attend(&self, attention: &Attention) -> Result<Outcome> {
        match attention.call(self.platform) {
            // SAFETY: the caller's promise is the one that this asks for.
            Ok(call) => unsafe { self.run(&call) },
            Err(reason) => Ok(declined(reason)),
        }
    }

    /// Whether `attention` is a backward pass that has a plan, which this builds. Only the alignment of the addresses
    /// matters, so 0 can stand for memory that is not yet allocated.
    pub(in crate::devices) fn can_attend_backward(&self, attention: &Attention) -> bool {
        let has_plan = |call: Call| self.with_entry(&call.graph, |entry| Ok(entry.plan.is_ok())).unwrap_or(false);
        attention.gradients.is_some() && attention.call(self.platform).is_ok_and(has_plan)
    }

    /// # Safety
    ///
    /// The call's addresses are those of its tensors, in memory that the compute stream may use.
    unsafe fn run(&self, call: &Call) -> Result<Outcome> {
        self.with_entry(&call.graph, |entry| {
            let plan = match &entry.plan {
                Ok(plan) => plan,
                Err(reason) => return Ok(declined(reason)),
            };
            let workspace = (plan.bytes > 0).then(|| self.gpu.allocate(plan.bytes)).transpose()?;
            let execute = || {
                let addresses = plan.bind(call, workspace.as_ref().map_or(0, |workspace| workspace.address))?;
                // SAFETY: the workspace is freed behind this work in its stream, and the rest is the caller's promise.
                unsafe { self.api.execute(self.handle, &plan.compiled, &addresses) }
            };
            // The driver may put off loading a kernel until its first launch.
            let executed = if entry.has_run { within(&self.gpu, execute) } else { exclusively(&self.gpu, execute) };
            match executed? {
                Ok(()) => {
                    entry.has_run = true;
                    Ok(Outcome::Queued)
                }
                // Some engines find only now that they cannot do the work.
                Err(failure) if !entry.has_run && (NOT_SUPPORTED..INTERNAL_ERROR).contains(&failure.status) => {
                    let outcome = declined(&failure.message);
                    self.unload(std::mem::replace(&mut entry.plan, Err(failure.message)));
                    Ok(outcome)
                }
                Err(failure) => Err(self.blame("run a plan", &failure)),
            }
        })
    }

    /// Gives `work` the graph's entry, which is made if there is none.
    fn with_entry<T>(&self, graph: &Graph, work: impl FnOnce(&mut Entry) -> Result<T>) -> Result<T> {
        self.gpu.healthy()?;
        let now = self.clock.replace(self.clock.get() + 1);
        let mut plans = self.plans.borrow_mut();
        if let Some(entry) = plans.get_mut(graph) {
            entry.last_use = now;
            return work(entry);
        }
        if plans.len() >= CAPACITY {
            // Unloading waits for the GPU, so the older half goes at once.
            let mut uses: Vec<_> = plans.values().map(|entry| entry.last_use).collect();
            let median = *uses.select_nth_unstable(CAPACITY / 2).1;
            self.unload(plans.extract_if(|_, entry| entry.last_use < median).collect::<Vec<_>>());
        }
        let plan = self.gpu.with_room(|| match exclusively(&self.gpu, || Plan::build(graph, &self.handle))? {
            Err(failure) if failure.is_out_of_memory() => Err(self.blame("build a plan", &failure)),
            built => Ok(built.map_err(|failure| failure.message)),
        })?;
        work(plans.entry(graph.clone()).or_insert(Entry { plan, last_use: now, has_run: false }))
    }

    /// Drops plans, once the kernels that they hold have ended. On a lost GPU, none is still running.
    fn unload<T>(&self, plans: T) {
        let _ = self.gpu.compute.mark().and_then(|queued| queued.wait());
        let _ = exclusively(&self.gpu, || drop(plans));
    }

    fn blame(&self, purpose: &str, failure: &Failure) -> Error {
        // If the cause is that the GPU has failed, any call to the driver finds that out.
        match self.gpu.compute.mark() {
            Err(error) => error,
            Ok(_) if failure.is_out_of_memory() => error!(OutOfMemory, "out of memory: cuDNN cannot {purpose}"),
            Ok(_) => error!(Engine, "cuDNN cannot {purpose}: {}", failure.message),
        }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.unload(self.plans.take());
        // SAFETY: the plans are gone, and the handle is not used again.
        let _ = exclusively(&self.gpu, || unsafe { self.api.destroy(self.handle) });
    }
}

/// Runs `work` with the GPU's context current.
fn within<T>(gpu: &Gpu, work: impl FnOnce() -> T) -> Result<T> {
    gpu.context.call_library("call cuDNN", work)
}

/// As [`within`], for work that may wait for the whole GPU.
fn exclusively<T>(gpu: &Gpu, work: impl FnOnce() -> T) -> Result<T> {
    let _gate = gpu.context.between_collectives();
    within(gpu, work)
}

fn declined(reason: &str) -> Outcome {
    Outcome::Declined(format!("cuDNN declines: {reason}"))
}

/// Declines for `reason` unless a condition holds.
fn require(holds: bool, reason: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(reason) }
}
