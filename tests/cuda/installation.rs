//! Machines that lack a library, or have versions that do not match; and the cache of compiled kernels.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use consort::Job;

use crate::emulation::*;
use crate::harness::{assert_mentions, vector};

/// The line for `cuda:0` in `consort devices`.
fn listing(options: &str) -> String {
    let table = stdout(&emulator(options).args([CONSORT, "devices"]).output().unwrap());
    table.lines().find(|line| line.starts_with("cuda:0")).unwrap().into()
}

#[test]
fn what_is_missing_is_named_with_its_remedy() {
    assert_mentions(listing("--without driver"), &["libcuda", "install"]);
    assert_mentions(listing("--without nvrtc"), &["libnvrtc", "install"]);
    assert_mentions(listing("--gpus 0"), &["CUDA_ERROR_NO_DEVICE", "nvidia-smi"]);
    assert_mentions(listing("--driver 12.8"), &["12.8", "13.0", "update the driver", "libnvrtc.so.12"]);
    assert_mentions(listing("--driver 11.4"), &["11.4", "11.7 or later"]);
    assert_mentions(listing("--capability 7.0"), &["7.0", "older libnvrtc"]);
    assert_mentions(listing("--inject no-pinned-memory"), &["broken", "pin host memory"]);
}

#[test]
fn nvrtc_may_be_newer_than_the_driver_or_older_than_the_gpu() {
    for options in ["", "--nvrtc 13.2", "--capability 7.5", "--capability 12.0", "--capability 14.0"] {
        let line = listing(options);
        assert!(line.contains("Emulated GPU") && !line.contains("broken"), "{options}: {line}");
    }
}

#[test]
fn an_async_job_may_copy_between_gpus_that_are_still_starting_or_never_will() {
    on_each(&["--gpus 2", "--without driver"], |options| {
        let [from, to] = gpus();
        let copy = async { vector(&[1.0], from).to(to).to_vec_async::<f32>().await };
        match pollster::block_on(Job::new().run(copy)) {
            Ok(values) => assert_eq!((options, &*values), ("--gpus 2", &[1.0][..])),
            Err(error) => assert_mentions(format!("{options}: {error}"), &["--without driver", "libcuda"]),
        }
    });
}

#[test]
fn using_one_gpu_touches_no_other() {
    let log = tempfile::NamedTempFile::new().unwrap();
    for (devices, used) in [("cuda:1", &[1][..]), ("cuda:2,cuda:1", &[1, 2])] {
        let mut command = emulator(&format!("--gpus 3 --log {}", log.path().display()));
        stdout(&command.args([CONSORT, "train", "--steps", "1", "--devices", devices]).output().unwrap());
        let mut touched: Vec<usize> =
            parse_log(&fs::read_to_string(&log).unwrap()).iter().map(|call| call.gpu).collect();
        touched.sort_unstable();
        touched.dedup();
        assert_eq!(touched, used);
    }
}

#[test]
fn each_kernel_is_compiled_once_and_a_damaged_or_unwritable_cache_does_no_harm() {
    let open_with = |cache: &Path| {
        let output = emulator("").args([CONSORT, "devices"]).env("CONSORT_KERNEL_CACHE", cache).output().unwrap();
        assert!(!stdout(&output).contains("broken"), "{output:?}");
    };
    let cache = tempfile::tempdir().unwrap();
    let files = || -> Vec<_> { fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path()).collect() };
    let written = |file: &Path| -> SystemTime { fs::metadata(file).unwrap().modified().unwrap() };
    open_with(cache.path());
    let kernels = files();
    let [kept, damaged, ..] = &*kernels else { panic!("there is a file for each kernel, not {kernels:?}") };
    let first_written = written(kept);
    let whole = fs::read(damaged).unwrap();
    fs::write(damaged, &whole[..whole.len() - 40]).unwrap();

    open_with(cache.path());
    assert_eq!((files().len(), written(kept)), (kernels.len(), first_written));
    assert_eq!(fs::read(damaged).unwrap().len(), whole.len());
    open_with(&kept.join("inside-a-file"));
}
