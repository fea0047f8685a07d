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

/// The same kind of error, with the place that it comes from.
pub(super) fn at(place: impl Display, cause: &Error) -> Error {
    Error::new(cause.kind(), format!("{place}: {cause}"))
}

/// Returns an [`invalid`] error with this message, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::models::errors::invalid(format!($($message)+)));
        }
    }};
}

pub(super) use require;
