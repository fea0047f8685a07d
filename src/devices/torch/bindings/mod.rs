//! Safe calls to the parts of libtorch that tch does not bind. Each file declares the functions of its C++ namesake.

pub(super) mod attention;
pub(super) mod kernels;
pub(super) mod runtime;

use std::ffi::{CStr, c_char};

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

use super::Outcome;

type Handle = *const C_tensor;
/// Where a binding puts a result.
type Place = *mut C_tensor;
/// Null, or the text of an exception.
type Thrown = *const c_char;

/// # Safety
///
/// `message` must be what a binding has just returned on this thread.
unsafe fn checked(message: Thrown) -> Outcome<()> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: it is a C string that lasts until the next call.
    Err(TchError::Torch(unsafe { CStr::from_ptr(message) }.to_string_lossy().into()))
}

/// Makes a call that puts a tensor in each of `N` places.
///
/// # Safety
///
/// `call` must return what a binding has just returned.
unsafe fn results<const N: usize>(call: impl FnOnce(&[Place; N]) -> Thrown) -> Outcome<[Tensor; N]> {
    let mut results = std::array::from_fn(|_| Tensor::new());
    let places = results.each_mut().map(Tensor::as_mut_ptr);
    // SAFETY: the caller's promise is the one that this asks for.
    unsafe { checked(call(&places)) }.map(|()| results)
}
