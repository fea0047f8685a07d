//! Making the errors of this module.

use std::fmt::Display;
use std::path::Path;

use crate::{Error, ErrorKind};

pub(super) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message.to_string())
}

pub(super) fn in_file(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::File, format!("{}: {cause}", path.display()))
}

/// Returns an error of this kind and with this message, unless the condition holds.
macro_rules! require {
    ($holds:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)));
        }
    }};
}

pub(super) use require;
