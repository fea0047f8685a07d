//! The functions of cuDNN that Consort calls, as `cudnn_graph.h` of version 9 declares them, and its descriptors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::constants::{INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED, INTERNAL_ERROR_HOST_ALLOCATION_FAILED};
use crate::devices::cuda::locate;

/// The libraries that the main one needs for graphs. The others depend on the first.
const PARTS: [&str; 4] =
    ["cudnn_graph", "cudnn_engines_precompiled", "cudnn_engines_runtime_compiled", "cudnn_heuristic"];
pub(super) const REMEDY: &str = "install cuDNN 9 for the driver's version of CUDA, from NVIDIA's packages or PyPI's \
                                 nvidia-cudnn-cu12 or nvidia-cudnn-cu13";

/// `cudnnStatus_t`, of which 0 is success.
type Status = c_int;
type Raw = *mut c_void;

/// `cudnnHandle_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(Raw);

/// A call that cuDNN did not carry out.
#[derive(Debug)]
pub(super) struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    /// When the driver has no room for a kernel, only the message says so.
    pub(super) fn is_out_of_memory(&self) -> bool {
        matches!(self.status, INTERNAL_ERROR_HOST_ALLOCATION_FAILED | INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
            || ["OUT_OF_MEMORY", "out of memory"].iter().any(|words| self.message.contains(words))
    }
}

/// As cuDNN counts: 9.10.2 is 91002.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Version(pub usize);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10000, self.0 / 100 % 100, self.0 % 100)
    }
}

pub(super) struct Api {
    pub version: Version,
    pub path: PathBuf,
    /// The major version of CUDA that it was built for.
    cuda: usize,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    get_last_error_string: unsafe extern "C" fn(*mut u8, usize),
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, CUstream) -> Status,
    create_descriptor: unsafe extern "C" fn(c_int, *mut Raw) -> Status,
    destroy_descriptor: unsafe extern "C" fn(Raw) -> Status,
    set_attribute: unsafe extern "C" fn(Raw, c_int, c_int, i64, *const c_void) -> Status,
    get_attribute: unsafe extern "C" fn(Raw, c_int, c_int, i64, *mut i64, *mut c_void) -> Status,
    finalize: unsafe extern "C" fn(Raw) -> Status,
    execute: unsafe extern "C" fn(Handle, Raw, Raw) -> Status,
    libraries: Vec<Library>,
}

impl Api {
    /// The library, or the cause and the remedy. It is never unloaded.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Api, String>> = LazyLock::new(Api::load);
        LOADED.as_ref().map_err(String::clone)
    }

    /// cuDNN opens its parts, cuBLASLt and NVRTC by name. Its own search path does not find them all in a wheel, and it
    /// may end the process if it misses a part or cuBLASLt. A name finds a library that is already open, so this opens
    /// them all first.
    fn load() -> Result<Self, String> {
        let name = file_name("cudnn", 9);
        let absent = || format!("there is no cuDNN 9 ({name} was not found); {REMEDY}, {}", locate::PLACES);
        let (main, path) = locate::load(&[&name]).ok_or_else(absent)?;
        let open = |part| locate::open(&path.with_file_name(file_name(part, 9))).ok_or(part);
        let parts = PARTS.into_iter().map(open).collect::<Result<_, _>>().map_err(|part| {
            format!("{} is missing beside {}, or does not load; {REMEDY}", file_name(part, 9), path.display())
        })?;
        let mut api = Self::bind(main, parts, path).map_err(|cause| format!("cuDNN is damaged ({cause}); {REMEDY}"))?;

        let name = file_name("cublasLt", api.cuda);
        let absent = || format!("cuDNN needs {name}, which was not found; install cuBLAS {}", locate::PLACES);
        api.libraries.push(locate::load(&[&name]).ok_or_else(absent)?.0);
        // Without NVRTC, cuDNN refuses the engines that it compiles at run time, and still has its convolutions.
        api.libraries.extend(open_nvrtc(api.cuda).into_iter().flatten());
        Ok(api)
    }

    fn bind(main: Library, parts: Vec<Library>, path: PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: each function is given its own type, and the library is kept beside them.
        unsafe {
            let number = |name: &str| main.get::<unsafe extern "C" fn() -> usize>(name).map(|function| function());
            Ok(Self {
                version: Version(number("cudnnGetVersion")?),
                cuda: number("cudnnGetCudartVersion")? / 1000,
                path,
                get_error_string: *main.get("cudnnGetErrorString")?,
                get_last_error_string: *main.get("cudnnGetLastErrorString")?,
                create: *main.get("cudnnCreate")?,
                destroy: *main.get("cudnnDestroy")?,
                set_stream: *main.get("cudnnSetStream")?,
                create_descriptor: *main.get("cudnnBackendCreateDescriptor")?,
                destroy_descriptor: *main.get("cudnnBackendDestroyDescriptor")?,
                set_attribute: *main.get("cudnnBackendSetAttribute")?,
                get_attribute: *main.get("cudnnBackendGetAttribute")?,
                finalize: *main.get("cudnnBackendFinalize")?,
                execute: *main.get("cudnnBackendExecute")?,
                libraries: parts.into_iter().chain([main]).collect(),
            })
        }
    }

    fn check(&self, status: Status) -> Result<(), Failure> {
        if status == 0 {
            return Ok(());
        }
        let mut detail = [0; 1024];
        // SAFETY: the first call writes no more than it is told, and the second returns a static string for any status.
        let name = unsafe {
            (self.get_last_error_string)(detail.as_mut_ptr(), detail.len() - 1);
            CStr::from_ptr((self.get_error_string)(status)).to_string_lossy()
        };
        let detail = CStr::from_bytes_until_nul(&detail).unwrap_or_default().to_string_lossy();
        let message = match detail.trim() {
            "" => name.into(),
            detail => format!("{name} ({detail})"),
        };
        Err(Failure { status, message })
    }

    /// A handle for the current context, which queues its work on `stream`.
    ///
    /// # Safety
    ///
    /// The stream is of that context, and outlives the handle.
    pub(super) unsafe fn create(&self, stream: CUstream) -> Result<Handle, Failure> {
        let mut handle = Handle(null_mut());
        // SAFETY: the first call writes one handle, which is not used after it is destroyed.
        unsafe {
            self.check((self.create)(&raw mut handle))?;
            self.check((self.set_stream)(handle, stream)).inspect_err(|_| self.destroy(handle))?;
        }
        Ok(handle)
    }

    /// # Safety
    ///
    /// Neither the handle nor a plan that was made with it is used again.
    pub(super) unsafe fn destroy(&self, handle: Handle) {
        // SAFETY: the caller's promise is the one that this asks for.
        unsafe { (self.destroy)(handle) };
    }

    /// # Safety
    ///
    /// The handle is alive, and `addresses` has memory for each of the plan's tensors and for its workspace.
    pub(super) unsafe fn execute(
        &self,
        handle: Handle,
        plan: &Descriptor,
        addresses: &Descriptor,
    ) -> Result<(), Failure> {
        // SAFETY: the caller's promise is the one that this asks for.
        self.check(unsafe { (self.execute)(handle, plan.0, addresses.0) })
    }
}

/// The NVRTC of cuDNN's major version of CUDA, which may not be the one that compiles Consort's kernels, and the
/// builtins that it opens by name.
fn open_nvrtc(cuda: usize) -> Option<Vec<Library>> {
    let name = if cfg!(windows) { format!("nvrtc64_{cuda}0_0.dll") } else { file_name("nvrtc", cuda) };
    let (nvrtc, path) = locate::load(&[&name])?;
    let mut minor = 0;
    // SAFETY: the function is given its own type, and writes two integers.
    unsafe {
        let get_version = nvrtc.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion").ok()?;
        get_version(&mut 0, &raw mut minor);
    }
    let builtins = match cfg!(windows) {
        true => format!("nvrtc-builtins64_{cuda}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{cuda}.{minor}"),
    };
    Some(locate::open(&path.with_file_name(builtins)).into_iter().chain([nvrtc]).collect())
}

fn file_name(library: &str, major: usize) -> String {
    if cfg!(windows) { format!("{library}64_{major}.dll") } else { format!("lib{library}.so.{major}") }
}

/// A property of a descriptor, whose value is a list of `T`.
pub(super) struct Attribute<T> {
    name: c_int,
    kind: c_int,
    element: PhantomData<T>,
}

impl<T> Attribute<T> {
    /// # Safety
    ///
    /// `T` has the layout of the `cudnnBackendAttributeType_t` that `kind` is.
    pub(super) const unsafe fn new(name: c_int, kind: c_int) -> Self {
        Self { name, kind, element: PhantomData }
    }

    pub(super) fn is(self, value: &T) -> Setting<'_> {
        self.are(std::slice::from_ref(value))
    }

    pub(super) fn are(self, values: &[T]) -> Setting<'_> {
        let Self { name, kind, .. } = self;
        Setting { name, kind, count: values.len() as i64, values: values.as_ptr().cast(), borrow: PhantomData }
    }
}

/// An attribute with its value.
pub(super) struct Setting<'a> {
    name: c_int,
    kind: c_int,
    count: i64,
    values: *const c_void,
    borrow: PhantomData<&'a ()>,
}

/// `cudnnBackendDescriptor_t`, which stands for anything from a tensor to a compiled plan.
#[repr(transparent)]
pub(super) struct Descriptor(Raw);

impl Descriptor {
    /// One for cuDNN to fill in, through [`Self::read`].
    pub(super) fn blank(kind: c_int) -> Result<Self, Failure> {
        let mut raw = null_mut();
        // SAFETY: the call writes one descriptor.
        api().check(unsafe { (api().create_descriptor)(kind, &raw mut raw) })?;
        Ok(Self(raw))
    }

    /// One that cuDNN has validated. The descriptors among its settings should outlive it.
    pub(super) fn new<'a>(kind: c_int, settings: impl IntoIterator<Item = Setting<'a>>) -> Result<Self, Failure> {
        let descriptor = Self::blank(kind)?;
        for Setting { name, kind, count, values, .. } in settings {
            // SAFETY: the setting borrows that many values of that kind.
            api().check(unsafe { (api().set_attribute)(descriptor.0, name, kind, count, values) })?;
        }
        // SAFETY: the descriptor is alive.
        api().check(unsafe { (api().finalize)(descriptor.0) })?;
        Ok(descriptor)
    }

    /// Fills in the first of `values`, and returns how many there are. With no room, it only counts.
    pub(super) fn read<T>(&self, attribute: Attribute<T>, values: &mut [T]) -> Result<usize, Failure> {
        let Attribute { name, kind, .. } = attribute;
        let room = values.len() as i64;
        let values = if room == 0 { null_mut() } else { values.as_mut_ptr().cast() };
        let mut count = 0;
        // SAFETY: the call writes one count, and no more values than there is room for.
        api().check(unsafe { (api().get_attribute)(self.0, name, kind, room, &raw mut count, values) })?;
        Ok(count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is not used again.
        unsafe { (api().destroy_descriptor)(self.0) };
    }
}

fn api() -> &'static Api {
    Api::get().expect("descriptors are made only after cuDNN has loaded")
}
