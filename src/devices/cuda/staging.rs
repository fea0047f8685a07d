//! Copies between the host and a GPU, through a bounded amount of pinned memory.
//!
//! A copy from ordinary memory would block behind the GPU's work. Pinned memory cannot be swapped out, so it is taken
//! only as it is needed, a chunk at a time, and a copy of any size goes through the same few chunks.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr};
use parking_lot::Mutex;

use super::context::Context;
use super::gpu::{Allocation, Gpu, Span};
use super::stream::{Event, Stream};
use super::timeline::Label;
use crate::Result;

const CHUNK: usize = 4 << 20;
/// Uploads run this many chunks ahead of the GPU, and then wait for it.
const UPLOAD_CHUNKS: usize = 8;
/// One is filled while the other is emptied.
const DOWNLOAD_CHUNKS: usize = 2;
/// Small uploads share a chunk, each starting at a multiple of this.
const ALIGNMENT: usize = 256;

#[derive(Default)]
pub(super) struct Staging {
    /// Oldest first. The last is being filled.
    uploads: Mutex<VecDeque<Chunk>>,
    /// Those that no download is using.
    downloads: Mutex<Vec<Chunk>>,
}

impl Staging {
    /// Queues a copy to the start of `target`. All calls must name the same stream.
    pub(super) fn upload(&self, data: &[u8], target: &Allocation, stream: &Stream) -> Result<()> {
        assert!(data.len() <= target.bytes, "an upload lies within its allocation");
        let mut chunks = self.uploads.lock();
        for (offset, piece) in (0..).step_by(CHUNK).zip(data.chunks(CHUNK)) {
            if chunks.back().is_none_or(|last| last.used + piece.len() > CHUNK) {
                let oldest = if chunks.len() == UPLOAD_CHUNKS { chunks.pop_front() } else { None };
                chunks.push_back(oldest.map_or_else(|| Chunk::new(&stream.context), Chunk::emptied)?);
            }
            chunks.back_mut().expect("there is one with room").send(
                &target.gpu,
                piece,
                target.address + offset,
                stream,
            )?;
        }
        Ok(())
    }

    /// Copies behind what `stream` has queued, and waits for that. `data` is as long as `source`.
    pub(super) fn download(&self, source: &Span, data: &mut [u8], stream: &Stream) -> Result<()> {
        assert_eq!(data.len(), source.bytes, "a download fills its buffer");
        let mut coming: VecDeque<(Chunk, &mut [u8])> = VecDeque::new();
        for (offset, piece) in (0..).step_by(CHUNK).zip(data.chunks_mut(CHUNK)) {
            if coming.len() == DOWNLOAD_CHUNKS {
                coming.pop_front().map_or(Ok(()), |(chunk, piece)| self.collect(chunk, piece))?;
            }
            let spare = self.downloads.lock().pop();
            let mut chunk = spare.map_or_else(|| Chunk::new(&stream.context), Ok)?;
            chunk.fetch(&source.allocation.gpu, source.address + offset, piece.len(), stream)?;
            coming.push_back((chunk, piece));
        }
        coming.into_iter().try_for_each(|(chunk, piece)| self.collect(chunk, piece))
    }

    fn collect(&self, chunk: Chunk, piece: &mut [u8]) -> Result<()> {
        let chunk = chunk.emptied()?;
        // SAFETY: the copy that wrote this many bytes has finished.
        piece.copy_from_slice(unsafe { std::slice::from_raw_parts(chunk.start, piece.len()) });
        let mut spare = self.downloads.lock();
        if spare.len() < DOWNLOAD_CHUNKS {
            spare.push(chunk);
        }
        Ok(())
    }

    /// Gives back the chunks that no download is using.
    pub(super) fn release(&self) {
        let uploads = std::mem::take(&mut *self.uploads.lock());
        let downloads = std::mem::take(&mut *self.downloads.lock());
        drop((uploads, downloads));
    }
}

/// [`CHUNK`] bytes of pinned memory.
struct Chunk {
    context: Arc<Context>,
    start: *mut u8,
    /// Copies may be using this many bytes from the start.
    used: usize,
    /// The end of those copies.
    copied: Event,
}

// SAFETY: it owns its memory.
unsafe impl Send for Chunk {}

impl Chunk {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let copied = Event::new(context)?;
        let mut start = null_mut();
        let _gate = context.between_collectives();
        // SAFETY: the call writes one pointer.
        context.call("pin host memory for a copy", || unsafe { sys::cuMemHostAlloc(&raw mut start, CHUNK, 0) })?;
        Ok(Self { context: context.clone(), start: start.cast(), used: 0, copied })
    }

    /// Waits for its copies.
    fn emptied(mut self) -> Result<Self> {
        self.copied.wait()?;
        self.used = 0;
        Ok(self)
    }

    /// Queues a copy of `data` to device memory that has room for it.
    fn send(&mut self, gpu: &Gpu, data: &[u8], target: CUdeviceptr, stream: &Stream) -> Result<()> {
        // SAFETY: no copy is using the bytes past `used`.
        let room = unsafe { std::slice::from_raw_parts_mut(self.start.add(self.used), CHUNK - self.used) };
        room[..data.len()].copy_from_slice(data);
        self.used += data.len().next_multiple_of(ALIGNMENT);
        // SAFETY: those bytes are left alone until `copied` is reached.
        let copy = || unsafe { sys::cuMemcpyHtoDAsync_v2(target, room.as_ptr().cast(), data.len(), stream.raw()) };
        let lap = gpu.begin_stream_work(stream);
        self.context.call("copy from the host", copy)?;
        gpu.end_stream_work(lap, stream, Label { stream: "uploads", name: "upload", bytes: data.len() });
        stream.record(&self.copied)
    }

    /// Queues a copy of no more than [`CHUNK`] bytes of device memory into an empty chunk.
    fn fetch(&mut self, gpu: &Gpu, source: CUdeviceptr, bytes: usize, stream: &Stream) -> Result<()> {
        self.used = bytes;
        // SAFETY: the chunk has room, and is left alone until `copied` is reached.
        let copy = || unsafe { sys::cuMemcpyDtoHAsync_v2(self.start.cast(), source, bytes, stream.raw()) };
        let lap = gpu.begin_stream_work(stream);
        self.context.call("copy to the host", copy)?;
        gpu.end_stream_work(lap, stream, Label { stream: "downloads", name: "download", bytes });
        stream.record(&self.copied)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.used > 0 {
            // A wait fails only if the GPU has stopped, and then so have its copies.
            let _ = self.copied.wait();
        }
        let _gate = self.context.between_collectives();
        // SAFETY: no copy is using the memory.
        self.context.attempt(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
