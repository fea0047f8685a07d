//! The functions of NVRTC that Consort calls, as `nvrtc.h` declares them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

use super::locate;

/// The first version with `__grid_constant__`. Memory pools are older.
const OLDEST: Version = Version(11, 7);

/// Of CUDA: major and minor.
#[derive(Clone, Copy, Hash, PartialEq, PartialOrd)]
pub(super) struct Version(pub c_int, pub c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// `nvrtcResult`, of which 0 is success.
type Status = c_int;
type Program = *mut c_void;
type Text = *const c_char;

/// The pair of functions that give the size and the bytes of one of a program's outputs.
struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> Status,
}

pub(super) struct Nvrtc {
    pub version: Version,
    get_error_string: unsafe extern "C" fn(Status) -> Text,
    get_num_supported_archs: unsafe extern "C" fn(*mut c_int) -> Status,
    get_supported_archs: unsafe extern "C" fn(*mut c_int) -> Status,
    create_program: unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> Status,
    compile_program: unsafe extern "C" fn(Program, c_int, *const Text) -> Status,
    destroy_program: unsafe extern "C" fn(*mut Program) -> Status,
    log: Output,
    ptx: Output,
    cubin: Output,
    _library: Library,
    /// NVRTC asks the loader for its builtins by name. Outside the loader's folders, it finds them only if they are
    /// already loaded.
    _builtins: Option<Library>,
}

/// What to compile for: a compute capability, such as 90 for 9.0.
#[derive(Clone, Copy, Hash)]
pub(super) enum Target {
    /// Machine code, which an older driver of the same major version can load, where it could not load PTX.
    Cubin(i32),
    /// For the driver to finish.
    Ptx(i32),
}

impl Nvrtc {
    /// The newest one whose code the driver can run, or the cause and the remedy. The driver must have been found.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: LazyLock<Result<Nvrtc, String>> = LazyLock::new(Nvrtc::load);
        LOADED.as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        let driver = driver_version();
        if driver < OLDEST {
            return Err(format!("the NVIDIA driver is of CUDA {driver}, and must be of {OLDEST} or later; update it"));
        }
        let names: Vec<_> = (OLDEST.0..=driver.0).rev().map(file_name).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        // One that is too new comes last, only so that the message can name it.
        let found = locate::load(&names).or_else(|| locate::load(&[&file_name(driver.0 + 1)]));
        let remedy = format!(
            "install {}, from the CUDA toolkit or PyPI's nvidia-cuda-nvrtc, {}",
            file_name(driver.0),
            locate::PLACES
        );
        let (library, file) = found.ok_or_else(|| format!("there is no NVRTC (libnvrtc was not found); {remedy}"))?;
        let nvrtc =
            Self::bind(library, &file).map_err(|cause| format!("NVRTC is too old or damaged ({cause}); {remedy}"))?;
        match nvrtc.version {
            old if old < OLDEST => Err(format!("NVRTC is of CUDA {old}, and must be of {OLDEST} or later; {remedy}")),
            new if new.0 > driver.0 => Err(format!(
                "the driver is of CUDA {driver}, and cannot run the code of NVRTC {new}; update the driver, or {remedy}"
            )),
            _ => Ok(nvrtc),
        }
    }

    fn bind(library: Library, file: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: each function is given its own type, and the library is kept beside them. `nvrtcVersion` writes two
        // integers.
        unsafe {
            let output =
                |size: &str, bytes: &str| Ok(Output { size: *library.get(size)?, bytes: *library.get(bytes)? });
            let mut version = Version(0, 0);
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status = *library.get("nvrtcVersion")?;
            get_version(&raw mut version.0, &raw mut version.1);
            Ok(Self {
                version,
                get_error_string: *library.get("nvrtcGetErrorString")?,
                get_num_supported_archs: *library.get("nvrtcGetNumSupportedArchs")?,
                get_supported_archs: *library.get("nvrtcGetSupportedArchs")?,
                create_program: *library.get("nvrtcCreateProgram")?,
                compile_program: *library.get("nvrtcCompileProgram")?,
                destroy_program: *library.get("nvrtcDestroyProgram")?,
                log: output("nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?,
                ptx: output("nvrtcGetPTXSize", "nvrtcGetPTX")?,
                cubin: output("nvrtcGetCUBINSize", "nvrtcGetCUBIN")?,
                _library: library,
                _builtins: locate::open(&file.with_file_name(builtins_name(version))),
            })
        }
    }

    /// The compute capabilities that it compiles for.
    pub(super) fn architectures(&self) -> Vec<i32> {
        let mut count = 0;
        // SAFETY: the first call writes one integer, and the second that many.
        unsafe {
            (self.get_num_supported_archs)(&raw mut count);
            let mut known = vec![0; count as usize];
            (self.get_supported_archs)(known.as_mut_ptr());
            known
        }
    }

    /// Code that the driver can load, or NVRTC's complaints. Each header is a name and its text.
    pub(super) fn compile(&self, source: &str, headers: &[[&CStr; 2]], target: Target) -> Result<Vec<u8>, String> {
        let source = CString::new(source).map_err(|cause| cause.to_string())?;
        let [names, texts] = [0, 1].map(|part| headers.iter().map(|header| header[part].as_ptr()).collect::<Vec<_>>());
        let count = headers.len() as c_int;
        let mut program = null_mut();
        // SAFETY: all the strings end with a zero, and there are `count` of each kind. The program is used only until
        // it is destroyed.
        unsafe {
            let create = self.create_program;
            self.check(create(&raw mut program, source.as_ptr(), null(), count, texts.as_ptr(), names.as_ptr()))?;
            let code = self.build(program, target);
            (self.destroy_program)(&raw mut program);
            code
        }
    }

    /// # Safety
    ///
    /// The program is alive.
    unsafe fn build(&self, program: Program, target: Target) -> Result<Vec<u8>, String> {
        let (option, code) = match target {
            Target::Cubin(architecture) => (format!("--gpu-architecture=sm_{architecture}\0"), &self.cubin),
            Target::Ptx(architecture) => (format!("--gpu-architecture=compute_{architecture}\0"), &self.ptx),
        };
        let read = |output: &Output| {
            let mut size = 0;
            // SAFETY: the call writes one size.
            self.check(unsafe { (output.size)(program, &raw mut size) })?;
            let mut bytes = vec![0; size];
            // SAFETY: the call writes that many bytes.
            self.check(unsafe { (output.bytes)(program, bytes.as_mut_ptr()) }).map(|()| bytes)
        };
        // SAFETY: there is one option, which ends with a zero.
        match self.check(unsafe { (self.compile_program)(program, 1, [option.as_ptr().cast()].as_ptr()) }) {
            Ok(()) => read(code),
            Err(cause) => {
                let log = read(&self.log)?;
                Err(format!("{cause}: {}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])))
            }
        }
    }

    fn check(&self, status: Status) -> Result<(), String> {
        match status {
            0 => Ok(()),
            // SAFETY: it returns a static string for any status.
            _ => Err(unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy().into()),
        }
    }
}

/// The driver must have been found.
pub(super) fn driver_version() -> Version {
    let mut number = 0;
    // SAFETY: the call writes one integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&raw mut number) };
    Version(number / 1000, number % 1000 / 10)
}

/// The library of one major version. From 11.2 on, all of version 11 have that one's name.
fn file_name(major: c_int) -> String {
    match (cfg!(windows), major) {
        (true, 11) => "nvrtc64_112_0.dll".into(),
        (true, _) => format!("nvrtc64_{major}0_0.dll"),
        (false, 11) => "libnvrtc.so.11.2".into(),
        (false, _) => format!("libnvrtc.so.{major}"),
    }
}

fn builtins_name(Version(major, minor): Version) -> String {
    match cfg!(windows) {
        true => format!("nvrtc-builtins64_{major}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{major}.{minor}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the real NVRTC: scripts/test-all libraries"]
    fn the_real_nvrtc_finds_its_builtins_wherever_it_is() {
        let (library, file) = locate::load(&[&file_name(13), &file_name(12)]).expect("NVRTC is installed");
        let nvrtc = Nvrtc::bind(library, &file).unwrap();
        let code = nvrtc.compile("__global__ void root(float* x) { *x = sqrtf(*x); }", &[], Target::Cubin(80));
        assert!(code.unwrap().starts_with(b"\x7fELF"));
    }
}
