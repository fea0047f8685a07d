//! How urgent work is.

use std::fmt;

use crate::error::error;
use crate::{Error, Result};

/// How urgent a job is. Work outside any job is `Normal`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Runs when nothing else can. If that is never, it still gets about a tenth of the time.
    Low,
    /// Runs before `Low` work and after `High` work. If `High` work never ends, it still gets about a tenth of the time.
    #[default]
    Normal,
    /// Waits for earlier `High` work and for its own inputs. A long operation of a lower priority gives way to it.
    High,
}

impl Priority {
    /// The lowest first.
    pub const ALL: &[Self] = &Self::LEVELS;
    pub(crate) const LEVELS: [Self; 3] = [Self::Low, Self::Normal, Self::High];
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["low", "normal", "high"][*self as usize])
    }
}

impl std::str::FromStr for Priority {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = Self::LEVELS.into_iter().find(|priority| text.trim().eq_ignore_ascii_case(&priority.to_string()));
        named.ok_or_else(|| error!(Invalid, "unknown priority {text:?}; write low, normal or high"))
    }
}
