//! A pool of device memory that is allocated and freed in the order of streams.
//!
//! It is ours alone, so that its settings and its figures leave the application's default pool as it is.

use std::mem::{transmute, zeroed};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUmemPool_attribute::{
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
    CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
};
use cudarc::driver::sys::{self, CUdeviceptr, CUmemLocation, CUmemPool_attribute, CUmemoryPool, CUresult};

use super::context::{Context, attribute};
use super::stream::Stream;
use crate::Result;
use crate::error::ensure;

pub(super) struct Pool {
    context: Arc<Context>,
    raw: CUmemoryPool,
}

// SAFETY: the driver's handles may be used on any thread, and on several at once.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// It keeps what is freed until it is trimmed.
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let supported = attribute(context.index, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
        ensure!(supported != Ok(0), Device, "its driver has no memory pools, as on some virtual GPUs; use `vulkan`");
        // SAFETY: the properties are numbers and a pointer, and zero is the default of each.
        let mut properties: sys::CUmemPoolProps = unsafe { zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(context.index);
        let mut raw = null_mut();
        // SAFETY: the call reads the properties, and writes one handle.
        context.call("create a pool", || unsafe { sys::cuMemPoolCreate(&raw mut raw, &raw const properties) })?;
        let pool = Self { context: context.clone(), raw };

        // SAFETY: this attribute is a 64-bit integer.
        unsafe { pool.set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX) }?;
        // To reuse memory, the driver could otherwise make one stream wait for another, even for another GPU's.
        // SAFETY: this attribute is an `int`.
        unsafe { pool.set(CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32) }?;
        Ok(pool)
    }

    /// # Safety
    ///
    /// The attribute is of type `T`.
    unsafe fn set<T>(&self, which: CUmemPool_attribute, mut value: T) -> Result<()> {
        // SAFETY: the pool is alive, and the rest is the caller's promise.
        let set = || unsafe { sys::cuMemPoolSetAttribute(self.raw, which, (&raw mut value).cast()) };
        self.context.call("create a pool", set)
    }

    /// The memory is there once `stream`, which may be another GPU's, has got this far.
    pub(super) fn allocate(&self, bytes: usize, stream: &Stream) -> Result<CUdeviceptr, CUresult> {
        let mut address = 0;
        // SAFETY: both handles are alive, and the call writes one address.
        let allocate = || unsafe { sys::cuMemAllocFromPoolAsync(&raw mut address, bytes, self.raw, stream.raw()) };
        match stream.context.attempt(allocate) {
            CUresult::CUDA_SUCCESS => Ok(address),
            result => Err(result),
        }
    }

    /// Lets another GPU read and write all of the pool's memory, present and future.
    pub(super) fn share_with(&self, peer: u32) -> CUresult {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(peer), flags };
        let _gate = self.context.between_collectives();
        // SAFETY: the pool is alive, and the call reads one description.
        self.context.attempt(|| unsafe { sys::cuMemPoolSetAccess(self.raw, &raw const access, 1) })
    }

    /// What the pool has taken from the GPU, and no allocation uses.
    pub(super) fn idle_bytes(&self) -> usize {
        self.figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT).saturating_sub(self.figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT))
    }

    /// Gives back idle memory past `keep` bytes. Only frees that the host has waited for count.
    pub(super) fn trim(&self, keep: usize) {
        let total = self.figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT).saturating_add(keep);
        let _gate = self.context.between_collectives();
        // SAFETY: the pool is alive.
        self.context.attempt(|| unsafe { sys::cuMemPoolTrimTo(self.raw, total) });
    }

    /// 0 if the GPU has failed.
    fn figure(&self, which: CUmemPool_attribute) -> usize {
        let mut bytes = 0u64;
        // SAFETY: the pool is alive, and its figures are 64-bit integers.
        self.context.attempt(|| unsafe { sys::cuMemPoolGetAttribute(self.raw, which, (&raw mut bytes).cast()) });
        bytes as usize
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver lets the frees that are queued finish.
        self.context.attempt(|| unsafe { sys::cuMemPoolDestroy(self.raw) });
    }
}

/// The name of the index's field differs between versions of the bindings, and its place does not.
fn location(gpu: u32) -> CUmemLocation {
    // SAFETY: a location is its type and then its index, each of 32 bits.
    unsafe { transmute([sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, gpu]) }
}
