//! The functions of NCCL that Consort calls, as `nccl.h` of version 2 declares them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use parking_lot::RwLock;

use super::context::{Context, describe};
use super::locate;

/// Packages without development files, PyTorch's among them, have only the first.
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// `ncclFloat32`.
const FLOAT32: c_int = 7;
/// `ncclUint8`.
const UINT8: c_int = 1;
/// `ncclUnhandledCudaError`.
const CUDA_ERROR: Status = 1;
/// `ncclSum`.
const SUM: c_int = 0;
/// How long the end of the process waits for calls that are running.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

/// `ncclResult_t`, of which 0 is success.
type Status = c_int;

/// `ncclComm_t`: one GPU's end of a communicator.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Comm(*mut c_void);

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Comm {}

/// `ncclUniqueId`: what the processes of one communicator have in common.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

type Input = *const c_void;
type Output = *mut c_void;

pub(super) struct Nccl {
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    comm_init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Status,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    comm_init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> Status,
    comm_get_async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    comm_abort: unsafe extern "C" fn(Comm) -> Status,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    all_reduce: unsafe extern "C" fn(Input, Output, usize, c_int, c_int, Comm, CUstream) -> Status,
    reduce_scatter: unsafe extern "C" fn(Input, Output, usize, c_int, c_int, Comm, CUstream) -> Status,
    reduce: unsafe extern "C" fn(Input, Output, usize, c_int, c_int, c_int, Comm, CUstream) -> Status,
    all_gather: unsafe extern "C" fn(Input, Output, usize, c_int, Comm, CUstream) -> Status,
    broadcast: unsafe extern "C" fn(Input, Output, usize, c_int, c_int, Comm, CUstream) -> Status,
    _library: Library,
}

/// What a collective does. The lists have an entry for each place in the communicator.
pub(super) enum Pattern {
    /// A sum of this many floats.
    Sum(usize),
    /// A sum of floats, of which each place gets the next so many.
    Scatter(Vec<usize>),
    /// Each place gives this many bytes, and all get them joined.
    Gather(Vec<usize>),
}

/// One GPU's share of a collective. An address is 0 if there are no elements.
pub(super) struct Share {
    pub comm: Comm,
    pub input: CUdeviceptr,
    pub output: CUdeviceptr,
    pub stream: CUstream,
}

/// Calls hold it to read. The end of the process takes it for good, before NCCL's own destructors run.
static CALLS: RwLock<()> = RwLock::new(());

unsafe extern "C" {
    safe fn atexit(hook: extern "C" fn()) -> c_int;
}

extern "C" fn end_calls() {
    if !CALLS.is_locked_exclusive() {
        std::mem::forget(CALLS.try_write_for(EXIT_PATIENCE));
    }
}

impl Nccl {
    /// The library, or why there is none.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Nccl, String>> = LazyLock::new(|| {
            let (library, _) = locate::load(&NAMES).ok_or_else(|| {
                format!("there is no NCCL (libnccl.so.2 was not found); install it {}", locate::PLACES)
            })?;
            Nccl::bind(library).map_err(|cause| format!("NCCL is too old or damaged: {cause}"))
        });
        LOADED.as_ref().map_err(String::clone)
    }

    fn bind(library: Library) -> Result<Self, libloading::Error> {
        // SAFETY: each field has its function's type, and the library is kept beside them.
        unsafe {
            Ok(Self {
                get_error_string: *library.get("ncclGetErrorString")?,
                comm_init_all: *library.get("ncclCommInitAll")?,
                get_unique_id: *library.get("ncclGetUniqueId")?,
                comm_init_rank: *library.get("ncclCommInitRank")?,
                comm_get_async_error: *library.get("ncclCommGetAsyncError")?,
                comm_abort: *library.get("ncclCommAbort")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                reduce: *library.get("ncclReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                broadcast: *library.get("ncclBroadcast")?,
                _library: library,
            })
        }
    }

    /// `context` is that of any GPU that takes part. With none current, the runtime under NCCL would open GPU 0.
    fn call(&self, context: &Context, call: impl FnOnce() -> Status) -> Result<(), String> {
        let _running = CALLS.read();
        match context.within(call).map_err(describe)? {
            0 => Ok(()),
            status => {
                // SAFETY: it returns a static string for any status.
                let meaning = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
                Err(format!("NCCL reports \"{meaning}\"; NCCL_DEBUG=WARN makes it say more"))
            }
        }
    }

    /// A communicator over these GPUs: each one's end, in order.
    pub(super) fn connect(&self, contexts: &[&Context]) -> Result<Vec<Comm>, String> {
        let gpus: Vec<c_int> = contexts.iter().map(|context| context.index as c_int).collect();
        let mut comms = vec![Comm(std::ptr::null_mut()); gpus.len()];
        // SAFETY: both lists have the length that is given.
        let init = || unsafe { (self.comm_init_all)(comms.as_mut_ptr(), gpus.len() as c_int, gpus.as_ptr()) };
        self.call(contexts[0], init)?;
        // Hooks run in reverse order, so this one is ahead of all that NCCL has registered by now.
        atexit(end_calls);
        Ok(comms)
    }

    pub(super) fn unique_id(&self, context: &Context) -> Result<UniqueId, String> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the call writes one id.
        self.call(context, || unsafe { (self.get_unique_id)(&raw mut id) })?;
        Ok(id)
    }

    /// These GPUs' ends of a communicator with so many `places`, from the place `first` on. It waits for the other processes.
    pub(super) fn join(
        &self,
        contexts: &[&Context],
        id: UniqueId,
        first: usize,
        places: usize,
    ) -> Result<Vec<Comm>, String> {
        let mut comms = vec![Comm(std::ptr::null_mut()); contexts.len()];
        self.group(contexts[0], |statuses| {
            for (place, (comm, context)) in (first..).zip(comms.iter_mut().zip(contexts)) {
                // SAFETY: the call writes one handle, at the latest when the group ends.
                let init = || unsafe { (self.comm_init_rank)(comm, places as c_int, id, place as c_int) };
                statuses.push(context.within(init).unwrap_or(CUDA_ERROR));
            }
        })?;
        atexit(end_calls);
        Ok(comms)
    }

    /// Makes some calls as one, each of which adds its status to the list.
    fn group(&self, context: &Context, calls: impl FnOnce(&mut Vec<Status>)) -> Result<(), String> {
        self.call(context, || {
            // SAFETY: the group is ended below, on this thread.
            let mut statuses = vec![unsafe { (self.group_start)() }];
            calls(&mut statuses);
            // SAFETY: as above.
            statuses.push(unsafe { (self.group_end)() });
            statuses.into_iter().find(|&status| status != 0).unwrap_or(0)
        })
    }

    /// Launches a collective on all of this process's GPUs together. With pieces of unequal size, it is a call for each.
    ///
    /// # Safety
    ///
    /// There is a share for each of this process's ends of a live communicator. Its memory has the sizes that the pattern
    /// gives, and stays allocated until the collective has ended.
    pub(super) unsafe fn launch(&self, context: &Context, shares: &[Share], pattern: &Pattern) -> Result<(), String> {
        let are_equal = |sizes: &[usize]| sizes.iter().all(|&size| size == sizes[0]);
        // SAFETY: the caller's promise is the one that these ask for.
        self.group(context, |statuses| unsafe {
            for &Share { comm, input, output, stream } in shares {
                let (from, to) = (input as Input, output as Output);
                match pattern {
                    Pattern::Sum(count) => {
                        statuses.push((self.all_reduce)(from, to, *count, FLOAT32, SUM, comm, stream))
                    }
                    Pattern::Scatter(counts) if are_equal(counts) => {
                        statuses.push((self.reduce_scatter)(from, to, counts[0], FLOAT32, SUM, comm, stream));
                    }
                    Pattern::Scatter(counts) => statuses.extend(pieces(counts).map(|(root, start, count)| {
                        let from = from.wrapping_byte_add(start * size_of::<f32>());
                        (self.reduce)(from, to, count, FLOAT32, SUM, root, comm, stream)
                    })),
                    Pattern::Gather(bytes) if are_equal(bytes) => {
                        statuses.push((self.all_gather)(from, to, bytes[0], UINT8, comm, stream));
                    }
                    Pattern::Gather(bytes) => statuses.extend(pieces(bytes).map(|(root, start, count)| {
                        (self.broadcast)(from, to.wrapping_byte_add(start), count, UINT8, root, comm, stream)
                    })),
                }
            }
        })
    }

    /// What NCCL's own threads have found wrong, if anything.
    ///
    /// # Safety
    ///
    /// `comm` has not been aborted.
    pub(super) unsafe fn check(&self, context: &Context, comm: Comm) -> Result<(), String> {
        self.call(context, || {
            let mut found = 0;
            // SAFETY: the communicator is alive, and the call writes one status.
            let status = unsafe { (self.comm_get_async_error)(comm, &raw mut found) };
            if status == 0 { found } else { status }
        })
    }

    /// Makes this GPU leave its collectives, and frees its end. It may wait for the other ends to be aborted too.
    ///
    /// # Safety
    ///
    /// `comm` is not used again.
    pub(super) unsafe fn abort(&self, context: &Context, comm: Comm) -> Result<(), String> {
        // SAFETY: the caller's promise is the one that this asks for.
        self.call(context, || unsafe { (self.comm_abort)(comm) })
    }
}

/// The place, the start and the size of each piece that is not empty.
fn pieces(sizes: &[usize]) -> impl Iterator<Item = (c_int, usize, usize)> {
    let starts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
    (0..).zip(starts).zip(sizes).map(|((place, start), &size)| (place, start, size)).filter(|piece| piece.2 > 0)
}
