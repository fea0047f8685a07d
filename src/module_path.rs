//! Where a layer lies in its model, such as `blocks.7.down`, as a number that every instruction can carry.
//!
//! A parameter learns its path when its model lists it, and marks its tensor with that whenever it is used. An operation
//! takes the path of its first marked operand, so its error can name the layer, from the device and the backward pass too.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::RwLock;

/// Paths are never freed. Once they take this many bytes, new ones stay unknown.
const MAX_BYTES: usize = 16 << 20;

/// The default is an unknown path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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
    fn of(path: &str) -> Self {
        let mut table = TABLE.write();
        if !table.numbers.contains_key(path) && table.bytes + path.len() <= MAX_BYTES {
            let path: &'static str = String::from(path).leak();
            let number = table.paths.len() as u32 + 1;
            table.paths.push(path);
            table.numbers.insert(path, number);
            table.bytes += path.len();
        }
        Self(table.numbers.get(path).copied().unwrap_or_default())
    }

    pub(crate) fn is_known(self) -> bool {
        self.0 > 0
    }

    pub(crate) fn text(self) -> Option<&'static str> {
        self.0.checked_sub(1).map(|place| TABLE.read().paths[place as usize])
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

    /// It writes only a change, so that threads which share a model do not contend.
    #[inline]
    pub(crate) fn set(&self, path: ModulePath) {
        if self.get() != path {
            self.0.store(path.0, Ordering::Relaxed);
        }
    }

    /// Takes the path of the module that holds the parameter of this name. A known path that ends with the new one is kept,
    /// since only a part of the model is then being listed.
    pub(crate) fn learn(&self, parameter: &str) {
        let Some((path, _)) = parameter.rsplit_once('.') else { return };
        let start = self.get().text().and_then(|known| known.strip_suffix(path));
        if !start.is_some_and(|start| start.is_empty() || start.ends_with('.')) {
            self.set(ModulePath::of(path));
        }
    }
}

impl Clone for PathCell {
    fn clone(&self) -> Self {
        Self(AtomicU32::new(self.get().0))
    }
}
