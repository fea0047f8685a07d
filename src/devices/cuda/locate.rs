//! Finds NVIDIA's libraries: where the loader looks, and then in CUDA toolkits and in Python's packages.
//!
//! Few people put PyTorch's wheels on the loader's path, and most who have a GPU have those wheels. The search runs no
//! Python, and takes no folder that is relative to the current one, where anybody may have left a file.

use std::env::{self, split_paths};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Ends a remedy such as "install X".
pub(super) const PLACES: &str = "where the loader looks, in CUDA_HOME, or in the active Python environment";

/// The folders of a toolkit, a conda environment or a wheel that hold libraries.
const LIBRARY_FOLDERS: &[&str] = if cfg!(windows) { &["bin/x64", "bin", "Library/bin"] } else { &["lib64", "lib"] };
const PYTHON: &str = if cfg!(windows) { "python.exe" } else { "python3" };

/// The first library that loads, and its file. `names` are in order of preference, but an earlier place wins over an
/// earlier name, so that the user can choose.
pub(super) fn load(names: &[&str]) -> Option<(Library, PathBuf)> {
    names.iter().find_map(|name| ask_loader(name)).or_else(|| {
        let folders = folders(&|name| env::var_os(name));
        let mut files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        files.find_map(|file| Some((open(&file)?, file)))
    })
}

/// The library in this file, which has an absolute path.
pub(super) fn open(file: &Path) -> Option<Library> {
    if !file.is_file() {
        return None;
    }
    // SAFETY: this loads NVIDIA's library, which anything that uses CUDA has to trust.
    #[cfg(not(windows))]
    let opened = unsafe { Library::new(file) };
    // SAFETY: as above. The flag has the libraries that it needs looked for beside it.
    #[cfg(windows)]
    let opened = unsafe {
        use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
        Library::load_with_flags(std::path::absolute(file).ok()?, LOAD_WITH_ALTERED_SEARCH_PATH).map(Into::into)
    };
    opened.inspect_err(|cause| tracing::debug!(file = %file.display(), ?cause, "a library does not load")).ok()
}

#[cfg(target_os = "linux")]
fn ask_loader(name: &str) -> Option<(Library, PathBuf)> {
    use std::ffi::{CStr, OsStr, c_char};
    use std::os::unix::ffi::OsStrExt;

    use libloading::os::unix;

    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        _base: usize,
        file: *const c_char,
    }

    // SAFETY: this loads NVIDIA's library, which anything that uses CUDA has to trust. `dlinfo` writes one pointer, to
    // a record that lasts as long as the handle.
    unsafe {
        let handle = unix::Library::new(name).ok()?.into_raw();
        let library = unix::Library::from_raw(handle);
        let mut map = std::ptr::null::<LinkMap>();
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        let file = OsStr::from_bytes(CStr::from_ptr(map.as_ref()?.file).to_bytes());
        Some((library.into(), std::path::absolute(file).ok()?))
    }
}

/// Windows' own search would take in the current folder, so this looks only beside the program and on its `PATH`.
#[cfg(not(target_os = "linux"))]
fn ask_loader(name: &str) -> Option<(Library, PathBuf)> {
    let beside = env::current_exe().ok().map(|program| program.with_file_name(name));
    let path = env::var_os("PATH").unwrap_or_default();
    let files = beside.into_iter().chain(split_paths(&path).map(|folder| folder.join(name)));
    files.filter(|file| file.is_absolute()).find_map(|file| Some((open(&file)?, file)))
}

/// The folders to search after the loader's, in order. `variable` reads the environment.
fn folders(variable: &dyn Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let root = |name: &str| variable(name).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let system = |folder: &str| Some(PathBuf::from(folder)).filter(|folder| folder.is_absolute());
    let toolkits = [root("CUDA_HOME"), root("CUDA_PATH"), system("/usr/local/cuda"), root("CONDA_PREFIX")];

    let libtorch = root("LIBTORCH");
    let user = match cfg!(windows) {
        true => root("APPDATA").map(|folder| folder.join("Python")),
        false => root("HOME").map(|folder| folder.join(".local")),
    };
    let mut sites = Vec::new();
    sites.extend([root("VIRTUAL_ENV"), root("CONDA_PREFIX")].into_iter().flatten().flat_map(site_packages));
    sites.extend(libtorch.as_deref().and_then(Path::parent).map(PathBuf::from));
    sites.extend(python_prefixes(&variable("PATH").unwrap_or_default()).into_iter().flat_map(site_packages));
    let others = [root("PYTHONUSERBASE").or(user), system("/usr/local"), system("/usr")];
    sites.extend(others.into_iter().flatten().flat_map(site_packages));

    let mut folders: Vec<_> = toolkits.into_iter().flatten().flat_map(library_folders).collect();
    for site in sites {
        folders.extend(entries(&site.join("nvidia"), "").into_iter().flat_map(library_folders));
        folders.extend(cfg!(windows).then(|| site.join("torch/lib")));
    }
    // A libtorch that is not a wheel has NVIDIA's libraries beside its own.
    folders.extend(libtorch.map(|folder| folder.join("lib")));
    folders.retain(|folder| folder.is_dir());
    folders
}

fn library_folders(root: PathBuf) -> impl Iterator<Item = PathBuf> {
    LIBRARY_FOLDERS.iter().map(move |folder| root.join(folder))
}

/// Where the first Python on `path` may be installed: around the command, and around the file that it links to.
fn python_prefixes(path: &OsString) -> Vec<PathBuf> {
    let mut commands = split_paths(path).filter(|folder| folder.is_absolute()).map(|folder| folder.join(PYTHON));
    let Some(command) = commands.find(|command| command.is_file()) else { return Vec::new() };
    let target = command.canonicalize().ok();
    // On Windows the command is in the prefix itself, unless that is a virtual environment.
    let levels = if cfg!(windows) { 1..=2 } else { 2..=2 };
    let files = [Some(command), target].into_iter().flatten();
    files.flat_map(|file| levels.clone().filter_map(move |level| file.ancestors().nth(level).map(Into::into))).collect()
}

/// The folders in which a Python that is installed at `prefix` may keep packages.
fn site_packages(prefix: PathBuf) -> Vec<PathBuf> {
    let versions = match cfg!(windows) {
        true => [vec![prefix.join("Lib")], entries(&prefix, "Python3")].concat(),
        false => ["lib", "lib64"].map(|folder| entries(&prefix.join(folder), "python3")).concat(),
    };
    versions.iter().flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name))).collect()
}

/// What a folder holds whose name begins with `start`, sorted so that each run finds the same library.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    use super::*;

    fn search(variables: &[(&str, PathBuf)]) -> Vec<PathBuf> {
        folders(&|name| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn toolkits_come_before_wheels_and_the_active_environment_before_the_users() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let expected = [
            "toolkit/lib64",
            "conda/lib",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib",
            "venv/lib/python3.12/site-packages/nvidia/nccl/lib",
            "site/nvidia/cudnn/lib",
            "python/lib/python3.9/dist-packages/nvidia/cublas/lib",
            "home/.local/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib",
            "site/torch/lib",
        ]
        .map(at);
        for folder in expected.iter().chain(&["python/bin", "links"].map(at)) {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(at("python/bin/python3.9"), "").unwrap();
        std::os::unix::fs::symlink(at("python/bin/python3.9"), at("links/python3")).unwrap();

        let mut found = search(&[
            ("HOME", at("home")),
            ("PATH", at("links")),
            ("LIBTORCH", at("site/torch")),
            ("VIRTUAL_ENV", at("venv")),
            ("CONDA_PREFIX", at("conda")),
            ("CUDA_HOME", at("toolkit")),
        ]);
        found.retain(|folder| folder.starts_with(&root));
        assert_eq!(found, expected);
    }

    #[test]
    fn a_folder_that_is_relative_to_the_current_one_is_not_searched() {
        let toolkit = tempfile::tempdir().unwrap();
        fs::create_dir(toolkit.path().join("lib")).unwrap();
        let up: PathBuf = env::current_dir().unwrap().components().map(|_| "..").collect();
        let relative = up.join(toolkit.path().strip_prefix("/").unwrap());
        assert!(relative.join("lib").is_dir());
        for name in ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LIBTORCH"] {
            assert_ne!(search(&[(name, toolkit.path().into())]), search(&[]));
            assert_eq!(search(&[(name, relative.clone())]), search(&[]));
        }
    }

    #[test]
    fn the_path_is_that_of_the_file_which_the_loader_chose() {
        let (_library, file) = load(&["libconsort-absent.so", "libm.so.6", "libc.so.6"]).unwrap();
        assert!(file.is_absolute() && file.is_file() && file.ends_with("libm.so.6"), "{file:?}");
        assert!(load(&["libconsort-absent.so"]).is_none());
    }
}
