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

pub(super) struct Nccl {
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    comm_init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Status,
    comm_get_async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    comm_abort: unsafe extern "C" fn(Comm) -> Status,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    all_reduce: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> Status,
    _library: Library,
}

/// One GPU's share of an all-reduce.
pub(super) struct Share {
    pub comm: Comm,
    pub addend: CUdeviceptr,
    pub sum: CUdeviceptr,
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
                comm_get_async_error: *library.get("ncclCommGetAsyncError")?,
                comm_abort: *library.get("ncclCommAbort")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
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

    /// Launches a sum of `count` floats on all GPUs together.
    ///
    /// # Safety
    ///
    /// There is a share for each end of a live communicator, whose memory stays allocated until the sum has ended.
    pub(super) unsafe fn all_reduce(&self, context: &Context, shares: &[Share], count: usize) -> Result<(), String> {
        // SAFETY: the caller's promise is the one that these ask for.
        self.call(context, || unsafe {
            let mut statuses = vec![(self.group_start)()];
            for Share { comm, addend, sum, stream } in shares {
                statuses.push((self.all_reduce)(*addend as _, *sum as _, count, FLOAT32, SUM, *comm, *stream));
            }
            statuses.push((self.group_end)());
            statuses.into_iter().find(|&status| status != 0).unwrap_or(0)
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
