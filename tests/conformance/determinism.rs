//! The CPU gives the same bits at every SIMD level and on any number of threads.
//!
//! Both settings are read once in a process, so the test runs this binary again for each, and compares digests.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;

use consort::{Device, Tensor};

use crate::array::Array;
use crate::placement::Placement;
use crate::program::this_program;
use crate::{Outcome, case, runner, workloads};

/// Set for a child, which prints its digests instead of starting children.
const CHILD: &str = "CONSORT_TEST_DIGESTS";
const PREFIX: &str = "digest of ";

/// The values of `CONSORT_SIMD` that this CPU has, best last.
fn levels() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            return ["portable", "avx2", "avx512"][..2 + usize::from(wide)].to_vec();
        }
    }
    vec![if cfg!(target_arch = "aarch64") { "neon" } else { "portable" }]
}

/// Every NaN counts as the same value; the two zeros do not.
fn print_digest(name: &str, tensors: &[Tensor]) -> Outcome<()> {
    let mut hasher = DefaultHasher::new();
    for tensor in tensors {
        let array = Array::read(tensor)?;
        let bits = |value: f64| if value.is_nan() { u64::MAX } else { value.to_bits() };
        match array.floats() {
            Some(values) => values.into_iter().map(bits).collect::<Vec<_>>().hash(&mut hasher),
            None => array.bytes.hash(&mut hasher),
        }
    }
    println!("\n{PREFIX}{name}: {:016x}", hasher.finish());
    Ok(())
}

fn print_digests() -> Outcome<()> {
    let device = Device::default();
    for folder in case::folders() {
        for case in case::load(&folder)? {
            let results = runner::observe(&case, device, Placement::Dense)?;
            print_digest(&case.id, &results.into_iter().map(|result| result.got).collect::<Vec<_>>())?;
        }
    }
    workloads::for_each(device, print_digest)
}

fn digests(level: &str, threads: usize) -> Vec<String> {
    let output = this_program(&[])
        .args(["--exact", "determinism::results_are_bit_equal_across_simd_levels_and_threads", "--nocapture"])
        .envs([(CHILD, "1"), ("CONSORT_SIMD", level), ("CONSORT_THREADS", &threads.to_string())])
        .output()
        .unwrap();
    let problem = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{level} on {threads} threads failed:\n{problem}");
    let lines = String::from_utf8_lossy(&output.stdout);
    lines.lines().filter_map(|line| line.strip_prefix(PREFIX)).map(String::from).collect()
}

#[test]
fn results_are_bit_equal_across_simd_levels_and_threads() -> Outcome<()> {
    if std::env::var_os(CHILD).is_some() {
        return print_digests();
    }
    let levels = levels();
    let settings = [(0, 1), (1, 2), (2, 5)].map(|(rank, threads)| (levels[rank.min(levels.len() - 1)], threads));
    let [want, others @ ..] = thread::scope(|scope| {
        let children = settings.map(|(level, threads)| scope.spawn(move || digests(level, threads)));
        children.map(|child| child.join().unwrap())
    });
    assert!(!want.is_empty(), "the child printed no digests");
    for (got, (level, threads)) in others.into_iter().zip(&settings[1..]) {
        let changed: Vec<_> = got.iter().zip(&want).filter(|(got, want)| got != want).map(|(got, _)| got).collect();
        assert!(got == want, "{level} on {threads} threads differs from {} on one: {changed:#?}", levels[0]);
    }
    runner::announce(&format!("{} digests agree at {} and on 1, 2 and 5 threads", want.len(), levels.join(", ")));
    Ok(())
}
