//! libtorch's settings and allocators. All of them are the whole process's.

use std::ffi::{c_int, c_void};

use super::{Outcome, Place, Thrown, checked, results};
use crate::GpuSettings;

type Take = extern "C" fn(usize) -> *mut u8;
type GiveBack = unsafe extern "C" fn(*mut u8);

unsafe extern "C" {
    fn consort_configure_cuda(tf32: bool, deterministic: bool) -> Thrown;
    fn consort_set_host_allocator(take: Take, give_back: GiveBack) -> Thrown;
    fn consort_idle_cuda_bytes(bytes: &mut i64, index: c_int) -> Thrown;
    fn consort_empty_cuda_cache() -> Thrown;
    fn consort_adopt(
        result: &[Place; 1],
        start: *mut u8,
        bytes: i64,
        index: c_int,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Thrown;
}

/// Follows the settings, and makes products of half types add up in `f32`.
pub(crate) fn configure_cuda(settings: GpuSettings) -> Outcome<()> {
    // SAFETY: it takes only values.
    unsafe { checked(consort_configure_cuda(settings.tf32, settings.deterministic)) }
}

/// Tensors that exist already go back to the allocator that they came from.
///
/// # Safety
///
/// `take` returns null, or that many bytes at a multiple of 64. `give_back` accepts whatever `take` has returned.
pub(crate) unsafe fn set_host_allocator(take: Take, give_back: GiveBack) -> Outcome<()> {
    // SAFETY: the caller's promise is the one that this asks for.
    unsafe { checked(consort_set_host_allocator(take, give_back)) }
}

/// What libtorch keeps for reuse on a GPU that it has used.
pub(crate) fn idle_cuda_bytes(index: usize) -> Outcome<usize> {
    let mut bytes = 0;
    // SAFETY: it writes one integer.
    unsafe { checked(consort_idle_cuda_bytes(&mut bytes, index as c_int)) }.map(|()| bytes as usize)
}

/// Gives that back, on every GPU. It waits for them.
pub(crate) fn empty_cuda_cache() -> Outcome<()> {
    // SAFETY: it takes no arguments.
    unsafe { checked(consort_empty_cuda_cache()) }
}

/// A vector of `u8` in memory that is not libtorch's. `owner` is dropped with the last view of it, on any thread.
///
/// # Safety
///
/// The bytes are on `device`, which is the CPU or a CUDA one, and are the tensor's alone for as long as `owner` lives.
pub(crate) unsafe fn adopt<T: Send + 'static>(start: *mut u8, bytes: usize, device: tch::Device, owner: T) -> Outcome {
    unsafe extern "C" fn release<T>(owner: *mut c_void) {
        // SAFETY: this is the box that was given up below, and libtorch calls only once.
        drop(unsafe { Box::from_raw(owner.cast::<T>()) });
    }
    let index = if let tch::Device::Cuda(index) = device { index as c_int } else { -1 };
    let owner = Box::into_raw(Box::new(owner)).cast();
    // SAFETY: `release` takes the box, which at worst is leaked if the call fails. The rest is the caller's promise.
    let [tensor] = unsafe { results(|result| consort_adopt(result, start, bytes as i64, index, owner, release::<T>))? };
    Ok(tensor)
}
