//! Where a parameter lies in its model, such as `blocks.7.down.weight`, as a number that every instruction can carry.
//!
//! A parameter learns its path when its model lists it, and marks its tensor with that whenever it is used. An operation
//! takes the path of its first marked operand, so its error can name the layer, from the device and the backward pass too.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::RwLock;

/// Paths are never freed. Once they take this many bytes, new ones stay unknown.
const MAX_BYTES: usize = 16 << 20;

/// The bit of a path that says that it has a layer's name before the parameter's.
const HAS_LAYER: u32 = 1 << 31;

/// The default is an unknown path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ModulePath(u32);

#[derive(Default)]
struct Table {
    /// The first has the number 1.
    paths: Vec<&'static str>,
    numbers: HashMap<&'static str, u32>,
    bytes: usize,
}

static TABLE: LazyLock<RwLock<Table>> = LazyLock::new(RwLock::default);

impl ModulePath {
    pub(crate) fn of(path: &str) -> Self {
        let mut table = TABLE.write();
        if !table.numbers.contains_key(path) && table.bytes + path.len() <= MAX_BYTES {
            let path: &'static str = String::from(path).leak();
            let number = table.paths.len() as u32 + 1;
            table.paths.push(path);
            table.numbers.insert(path, if path.contains('.') { number | HAS_LAYER } else { number });
            table.bytes += path.len();
        }
        Self(table.numbers.get(path).copied().unwrap_or_default())
    }

    pub(crate) fn is_known(self) -> bool {
        self.0 > 0
    }

    pub(crate) fn has_layer(self) -> bool {
        self.0 & HAS_LAYER > 0
    }

    pub(crate) fn parameter(self) -> Option<&'static str> {
        (self.0 & !HAS_LAYER).checked_sub(1).map(|place| TABLE.read().paths[place as usize])
    }

    /// The path of the layer that holds the parameter.
    pub(crate) fn layer(self) -> Option<&'static str> {
        self.parameter()?.rsplit_once('.').map(|(layer, _)| layer)
    }
}

/// A path that can be changed through a shared reference.
#[derive(Debug, Default)]
pub(crate) struct PathCell(AtomicU32);

impl PathCell {
    #[inline]
    pub(crate) fn get(&self) -> ModulePath {
        ModulePath(self.0.load(Ordering::Relaxed))
    }

    pub(crate) fn set(&self, path: ModulePath) {
        self.0.store(path.0, Ordering::Relaxed);
    }

    /// Takes this path. A known path that ends with the new one is kept, since only a part of the model is then being listed.
    pub(crate) fn learn(&self, path: &str) {
        let start = self.get().parameter().and_then(|known| known.strip_suffix(path));
        if !path.is_empty() && !start.is_some_and(|start| start.is_empty() || start.ends_with('.')) {
            self.set(ModulePath::of(path));
        }
    }
}

impl Clone for PathCell {
    fn clone(&self) -> Self {
        Self(AtomicU32::new(self.get().0))
    }
}
