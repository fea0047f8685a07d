//! The functions and constants of cuBLASLt that Consort uses, as `cublasLt.h` of versions 11 to 13 declares them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::super::locate;
use super::super::nvrtc::driver_version;

/// The first major version in which a product has a compute type of its own.
const OLDEST: c_int = 11;

/// `cublasStatus_t`.
pub(super) type Status = c_int;
pub(super) const CUBLAS_STATUS_SUCCESS: Status = 0;
pub(super) const CUBLAS_STATUS_ALLOC_FAILED: Status = 3;
pub(super) const CUBLAS_STATUS_INVALID_VALUE: Status = 7;
pub(super) const CUBLAS_STATUS_ARCH_MISMATCH: Status = 8;
pub(super) const CUBLAS_STATUS_NOT_SUPPORTED: Status = 15;

pub(super) const CUDA_R_32F: c_int = 0;
pub(super) const CUDA_R_16F: c_int = 2;
pub(super) const CUDA_R_16BF: c_int = 14;
pub(super) const CUBLAS_COMPUTE_32F: c_int = 68;
pub(super) const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
pub(super) const CUBLAS_OP_N: i32 = 0;
pub(super) const CUBLAS_OP_T: i32 = 1;
pub(super) const CUBLASLT_EPILOGUE_BIAS: u32 = 4;
pub(super) const CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// The kinds of descriptor: `cublasLtMatmulDesc_t`, `cublasLtMatrixLayout_t` and `cublasLtMatmulPreference_t`.
pub(super) enum Operation {}
pub(super) enum Layout {}
pub(super) enum Preference {}

/// An attribute of descriptors of the kind `K`, whose value is a `T`.
pub(super) struct Attribute<K, T>(pub c_int, pub PhantomData<(K, T)>);

const fn attribute<K, T>(number: c_int) -> Attribute<K, T> {
    Attribute(number, PhantomData)
}

pub(super) const CUBLASLT_MATMUL_DESC_TRANSA: Attribute<Operation, i32> = attribute(3);
pub(super) const CUBLASLT_MATMUL_DESC_TRANSB: Attribute<Operation, i32> = attribute(4);
pub(super) const CUBLASLT_MATMUL_DESC_EPILOGUE: Attribute<Operation, u32> = attribute(7);
pub(super) const CUBLASLT_MATMUL_DESC_BIAS_POINTER: Attribute<Operation, Address> = attribute(8);
pub(super) const CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: Attribute<Layout, i32> = attribute(5);
pub(super) const CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: Attribute<Layout, i64> = attribute(6);
pub(super) const CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: Attribute<Preference, u64> = attribute(1);
pub(super) const CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: Attribute<Preference, u32> = attribute(3);
pub(super) const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: Attribute<Preference, u32> = attribute(5);
pub(super) const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: Attribute<Preference, u32> = attribute(6);
pub(super) const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: Attribute<Preference, u32> = attribute(7);
pub(super) const CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: Attribute<Preference, u32> = attribute(8);

/// A handle or a descriptor.
pub(super) type Raw = *mut c_void;
/// A pointer to device memory.
pub(super) type Address = *mut c_void;

/// `cublasLtMatmulAlgo_t`.
pub(super) type Algorithm = [u64; 8];

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Choice {
    pub algorithm: Algorithm,
    pub workspace_bytes: usize,
    pub state: Status,
    _waves: f32,
    _reserved: [c_int; 4],
}

// The library writes a whole one.
const _: () = assert!(size_of::<Choice>() == 96);

/// The functions that each kind of descriptor has.
struct Methods {
    set: unsafe extern "C" fn(Raw, c_int, *const c_void, usize) -> Status,
    destroy: unsafe extern "C" fn(Raw) -> Status,
}

pub(super) struct Api {
    /// Major, minor and patch.
    pub version: [c_int; 3],
    pub file: PathBuf,
    pub create: unsafe extern "C" fn(*mut Raw) -> Status,
    pub get_heuristic: unsafe extern "C" fn(
        handle: Raw,
        operation: Raw,
        a_layout: Raw,
        b_layout: Raw,
        c_layout: Raw,
        d_layout: Raw,
        preference: Raw,
        wanted: c_int,
        choices: *mut Choice,
        found: *mut c_int,
    ) -> Status,
    pub matmul: unsafe extern "C" fn(
        handle: Raw,
        operation: Raw,
        alpha: *const f32,
        a: Address,
        a_layout: Raw,
        b: Address,
        b_layout: Raw,
        beta: *const f32,
        c: Address,
        c_layout: Raw,
        d: Address,
        d_layout: Raw,
        algorithm: *const Algorithm,
        workspace: Address,
        workspace_bytes: usize,
        stream: CUstream,
    ) -> Status,
    get_status_name: unsafe extern "C" fn(Status) -> *const c_char,
    create_operation: unsafe extern "C" fn(*mut Raw, c_int, c_int) -> Status,
    create_layout: unsafe extern "C" fn(*mut Raw, c_int, u64, u64, i64) -> Status,
    create_preference: unsafe extern "C" fn(*mut Raw) -> Status,
    operations: Methods,
    layouts: Methods,
    preferences: Methods,
    _library: Library,
}

impl Api {
    /// The library, or the cause and the remedy. The driver must have been found.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Api, String>> = LazyLock::new(|| Api::load(driver_version().0));
        LOADED.as_ref().map_err(String::clone)
    }

    /// One whose major version is no later than `driver`, the driver's.
    pub(super) fn load(driver: c_int) -> Result<Self, String> {
        let names: Vec<_> = (OLDEST..=driver).rev().map(file_name).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let wanted = file_name(driver);
        let remedy = format!("install {wanted}, from the CUDA toolkit or PyPI's nvidia-cublas, {}", locate::PLACES);
        let (library, file) = locate::load(&names)
            .ok_or_else(|| format!("there is no cuBLASLt for a driver of CUDA {driver}; {remedy}"))?;
        Self::bind(library, file).map_err(|cause| format!("cuBLASLt is too old or damaged ({cause}); {remedy}"))
    }

    fn bind(library: Library, file: PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: each function is given its own type, and the library is kept beside them. `cublasLtGetProperty`
        // writes one integer, and its properties from 0 to 2 are the parts of the version.
        unsafe {
            let methods =
                |set: &str, destroy: &str| Ok(Methods { set: *library.get(set)?, destroy: *library.get(destroy)? });
            let get_property: unsafe extern "C" fn(c_int, *mut c_int) -> Status =
                *library.get("cublasLtGetProperty")?;
            let mut version = [0; 3];
            for (property, part) in (0..).zip(&mut version) {
                get_property(property, part);
            }
            Ok(Self {
                version,
                file,
                create: *library.get("cublasLtCreate")?,
                get_heuristic: *library.get("cublasLtMatmulAlgoGetHeuristic")?,
                matmul: *library.get("cublasLtMatmul")?,
                get_status_name: *library.get("cublasLtGetStatusName")?,
                create_operation: *library.get("cublasLtMatmulDescCreate")?,
                create_layout: *library.get("cublasLtMatrixLayoutCreate")?,
                create_preference: *library.get("cublasLtMatmulPreferenceCreate")?,
                operations: methods("cublasLtMatmulDescSetAttribute", "cublasLtMatmulDescDestroy")?,
                layouts: methods("cublasLtMatrixLayoutSetAttribute", "cublasLtMatrixLayoutDestroy")?,
                preferences: methods("cublasLtMatmulPreferenceSetAttribute", "cublasLtMatmulPreferenceDestroy")?,
                _library: library,
            })
        }
    }

    pub(super) fn name(&self, status: Status) -> String {
        // SAFETY: it returns a static string for any status.
        unsafe { CStr::from_ptr((self.get_status_name)(status)) }.to_string_lossy().into()
    }

    /// Its alpha and beta are `f32`s on the host.
    pub(super) fn operation(&'static self, compute_type: c_int) -> Result<Descriptor<Operation>, Status> {
        // SAFETY: the call writes one handle.
        Descriptor::new(&self.operations, |raw| unsafe { (self.create_operation)(raw, compute_type, CUDA_R_32F) })
    }

    /// Of one column-major matrix.
    pub(super) fn layout(
        &'static self,
        data_type: c_int,
        [rows, columns]: [u64; 2],
        leading: i64,
    ) -> Result<Descriptor<Layout>, Status> {
        // SAFETY: the call writes one handle.
        Descriptor::new(&self.layouts, |raw| unsafe { (self.create_layout)(raw, data_type, rows, columns, leading) })
    }

    pub(super) fn preference(&'static self) -> Result<Descriptor<Preference>, Status> {
        // SAFETY: the call writes one handle.
        Descriptor::new(&self.preferences, |raw| unsafe { (self.create_preference)(raw) })
    }
}

/// It lives on the host, and a call that is given it keeps nothing of it.
pub(super) struct Descriptor<K> {
    raw: Raw,
    methods: &'static Methods,
    kind: PhantomData<K>,
}

impl<K> Descriptor<K> {
    fn new(methods: &'static Methods, create: impl FnOnce(*mut Raw) -> Status) -> Result<Self, Status> {
        let mut raw = null_mut();
        check(create(&raw mut raw))?;
        Ok(Self { raw, methods, kind: PhantomData })
    }

    pub(super) fn raw(&self) -> Raw {
        self.raw
    }

    pub(super) fn set<T>(&mut self, attribute: Attribute<K, T>, value: T) -> Result<(), Status> {
        // SAFETY: the descriptor is alive, and the call reads no more of the value than its size.
        check(unsafe { (self.methods.set)(self.raw, attribute.0, (&raw const value).cast(), size_of::<T>()) })
    }
}

impl<K> Drop for Descriptor<K> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is not used again.
        unsafe { (self.methods.destroy)(self.raw) };
    }
}

pub(super) fn check(status: Status) -> Result<(), Status> {
    if status == CUBLAS_STATUS_SUCCESS { Ok(()) } else { Err(status) }
}

fn file_name(major: c_int) -> String {
    if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") }
}
