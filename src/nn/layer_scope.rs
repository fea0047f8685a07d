//! Naming a layer that has no parameter to be named by.

use crate::module_path::ModulePath;
use crate::tensor::in_layer;

/// A name for the operations of a layer, which their errors and traces give. That includes failures that only the device
/// finds, and the backward pass. Without one, only an operation that takes a parameter knows its layer.
///
/// ```
/// use consort::{Device, Tensor, nn::LayerScope};
///
/// let scope = LayerScope::new("decoder.lookup");
/// let values = Tensor::arange(0, 3, 1, Device::default());
/// let picked = scope.in_scope(|| values.index_select(0, &(&values + 1)));
/// assert_eq!(picked.wait().unwrap_err().module(), Some("decoder.lookup"));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct LayerScope(ModulePath);

impl LayerScope {
    /// Each distinct name is kept until the process ends. Once names take 16 MiB, new ones are not given in errors or traces.
    pub fn new(name: &str) -> Self {
        // A path is that of a parameter, so its layer is what comes before the last dot.
        Self(ModulePath::of(&format!("{name}.")))
    }

    /// Runs `body`, and gives this name to the operations that it queues on this thread.
    pub fn in_scope<T>(self, body: impl FnOnce() -> T) -> T {
        in_layer(self.0, body)
    }
}
