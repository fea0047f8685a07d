//! With the feature `tch`: compiles our bindings to libtorch, and tells programs where that library is.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "tch")]
    libtorch();
}

#[cfg(feature = "tch")]
fn libtorch() {
    use std::env::var;
    use std::path::PathBuf;

    const BINDINGS: &str = "src/devices/torch/bindings";
    println!("cargo::rerun-if-env-changed=CONSORT_CHECK_ONLY");
    // With the feature `tch/doc-only` too, the code can be checked on a machine that has no libtorch.
    if var("CONSORT_CHECK_ONLY").is_ok() {
        return println!("cargo::rustc-env=CONSORT_LIBTORCH_HAS_CUDA=false");
    }
    // torch-sys does not name the folder on Windows.
    let lib = var("DEP_TCH_LIBTORCH_LIB")
        .map(PathBuf::from)
        .or_else(|_| var("LIBTORCH").map(|root| PathBuf::from(root).join("lib")));
    let lib = lib.expect("set LIBTORCH to libtorch's folder: see docs/devices.md");
    let include = var("LIBTORCH_INCLUDE")
        .map_or_else(|_| lib.with_file_name("include"), |root| PathBuf::from(root).join("include"));
    let abi = var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    for file in ["attention.cpp", "caught.h", "kernels.cpp", "runtime.cpp"] {
        println!("cargo::rerun-if-changed={BINDINGS}/{file}");
    }
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .debug(false)
        .include(include)
        .define("_GLIBCXX_USE_CXX11_ABI", &*abi)
        .files(["attention", "kernels", "runtime"].map(|name| format!("{BINDINGS}/{name}.cpp")))
        .compile("consort_libtorch");

    let has_cuda = ["libtorch_cuda.so", "torch_cuda.dll"].iter().any(|name| lib.join(name).exists());
    println!("cargo::rustc-env=CONSORT_LIBTORCH_HAS_CUDA={has_cuda}");
    // Link arguments reach only this package's programs. A dependent's build script gets DEP_CONSORT_LIBTORCH_LIB.
    println!("cargo::metadata=libtorch_lib={}", lib.display());
    if var("CARGO_CFG_UNIX").is_ok() {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    }
}
