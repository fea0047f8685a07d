//! The emulator itself: it must catch each mistake in the programs in `tests/emulator`, and keep its contract.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::emulation::*;
use crate::harness::assert_mentions;

/// Some mistakes show only in the late order.
fn run(program: &str, mistake: &str, options: &str) -> Output {
    let mut command = emulator(&format!("--gpus 2 --order late --patience 1 {options}"));
    command.args(["sh", "-c", r#"exec "$EMULATED_CUDA_HOME/$0" "$1""#, program, mistake]).output().unwrap()
}

fn make(mistake: &str, options: &str) -> Output {
    run("mistakes", mistake, options)
}

#[test]
fn a_right_program_passes_in_every_order_and_is_counted() {
    let stats = tempfile::NamedTempFile::new().unwrap();
    for order in ["late", "eager", "1", "2", "3"] {
        let output = make("none", &format!("--order {order} --stats {}", stats.path().display()));
        assert_eq!(stdout(&output), "the sum is right\n");
        let gpu = |waits: u64, bytes_to_host: u64| {
            json!({
                "launches": 1, "library_calls": 0, "collectives": 1, "host_waits": waits,
                "bytes_to_host": bytes_to_host, "bytes_from_host": 256, "bytes_to_peers": 256,
            })
        };
        let written: Value = fs::read_to_string(&stats).unwrap().parse().unwrap();
        assert_eq!(written, json!({"gpus": [gpu(2, 256), gpu(1, 0)]}));
    }
}

#[test]
fn each_mistake_is_caught() {
    for (mistake, complaint) in [
        ("no-event-wait", "the sum is wrong"),
        ("no-host-wait", "the sum is wrong"),
        ("no-barrier", "the sum is wrong"),
        ("never-written", "the sum is wrong"),
        ("staging-reused", "the sum is wrong"),
        ("split-barrier", "at different barriers"),
        ("overrun", "goes outside its memory"),
        ("use-after-free", "memory that has been freed"),
        ("free-on-other-stream", "memory that has been freed"),
        ("foreign-pointer", "GPU 0 is given a pointer from GPU 1"),
        ("private-pool", "has not been shared"),
        ("no-context", "no current context"),
        ("wrong-context", "not loaded in the current context"),
        ("tall-grid", "past the limit on a grid's sizes"),
        ("much-shared", "past the limit on shared memory"),
        ("not-cuda", "nvrtcCompileProgram"),
        ("absent-rank", "rank 1 has not queued it"),
        ("crossed-order", "rank 1 has it behind other work"),
        ("blocking-call", "a deadlock is possible"),
    ] {
        let output = make(mistake, "");
        assert!(!output.status.success() && stderr(&output).contains(complaint), "{mistake}: {output:?}");
    }
    assert_eq!(make("host-access", "").status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_right_product_passes_in_every_order_and_is_counted() {
    let [log, stats] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    for order in ["late", "eager", "1"] {
        let options = format!("--order {order} --log {} --stats {}", log.path().display(), stats.path().display());
        assert_eq!(stdout(&run("product_mistakes", "none", &options)), "the product is right\n");
        let stats = fs::read_to_string(&stats).unwrap();
        assert_eq!([column(&stats, "library_calls"), column(&stats, "launches")], [[1, 0], [0, 0]]);
        assert_mentions(fs::read_to_string(&log).unwrap(), &["0 library cublasLtMatmul f32 flops=35840\n"]);
    }
}

#[test]
fn each_mistake_with_cublaslt_is_caught_and_each_of_its_faults_shows() {
    let fails = |mistake: &str, options: &str, complaint: &str| {
        let output = run("product_mistakes", mistake, options);
        assert!(!output.status.success() && stderr(&output).contains(complaint), "{mistake} {options}: {output:?}");
    };
    for (mistake, complaint) in [
        ("attribute-size", "has 8 bytes, not 4"),
        ("mixed-types", "the types do not go together"),
        ("no-transpose", "the sizes do not match"),
        ("short-leading", "the leading dimension of A is too small"),
        ("huge-size", "past 32 bits"),
        ("huge-batch", "past its limit"),
        ("unequal-batches", "the batch counts differ"),
        ("batches-overlap", "the matrices of D overlap each other"),
        ("output-is-input", "D overlaps A"),
        ("past-the-end", "runs past its allocation"),
        ("false-alignment", "B is not aligned to the 16 bytes"),
        ("late-bias", "the bias is not aligned"),
        ("null-bias", "the bias is null"),
        ("row-major-bias", "a bias needs a column-major D"),
        ("small-workspace", "smaller than the algorithm needs"),
        ("odd-workspace", "the workspace is not aligned to the 256 bytes"),
        ("workspace-is-input", "the workspace overlaps A"),
        ("workspace-freed-early", "cublasLtMatmul uses memory that has been freed"),
        ("other-algorithm", "the algorithm is for another operation"),
        ("destroyed-layout", "does not exist"),
        ("device-alpha", "must be on the host"),
        ("no-context", "no current context"),
        ("wrong-context", "the handle is of another context"),
        ("loads-in-collective", "a deadlock is possible"),
        ("never-written", "the product is wrong"),
        ("tf32", "the product is wrong"),
    ] {
        fails(mistake, "", complaint);
    }
    fails("none", "--inject cublaslt-wrong", "the product is wrong");
    fails("none", "--inject cublaslt-declines", "there is no algorithm");
    fails("none", "--inject fault:0:1", "gave 700");
}

#[test]
fn only_the_stand_ins_can_be_opened_by_name_or_by_path() {
    const OPEN: &str = "import ctypes, sys; ctypes.CDLL(sys.argv[1])";
    let opens = |mut emulator: Command, library: &str| {
        let output = emulator.args(["python3", "-c", OPEN, library]).output().unwrap();
        assert!(output.status.success() || stderr(&output).contains("OSError"), "{output:?}");
        output.status.success()
    };
    // Any library will do as a real one, under a real one's name.
    let decoy =
        stdout(&emulator("").args(["sh", "-c", r#"printf %s "$EMULATED_CUDA_HOME/hide.so""#]).output().unwrap());
    let wheel = tempfile::tempdir().unwrap();
    let install = |name: &str| {
        let file = wheel.path().join(name);
        fs::copy(&decoy, &file).unwrap();
        file.into_os_string().into_string().unwrap()
    };
    assert!(opens(emulator(""), &install("libother.so")));
    for name in ["libcublas.so.13", "libcublasLt.so.12", "libcudnn.so.9", "libcudart.so.13"] {
        assert!(!opens(emulator(""), &install(name)), "{name}");
    }
    for (library, name) in [
        ("driver", "libcuda.so.1"),
        ("nccl", "libnccl.so.2"),
        ("cublaslt", "libcublasLt.so.13"),
        ("nvrtc", "libnvrtc.so.13"),
    ] {
        let file = install(name);
        let without = || emulator(&format!("--without {library}"));
        assert!(opens(emulator(""), name) && !opens(without(), name) && !opens(without(), &file), "{name}");
        assert_eq!(opens(emulator(""), &file), library == "nvrtc", "{name}");
    }
}

#[test]
#[ignore = "needs the real cuBLASLt: scripts/test-all libraries"]
fn our_declarations_of_cublaslt_are_nvidias() {
    let ours = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/cublaslt.h");
    let header = fs::read_to_string(ours).unwrap();
    let words = || header.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    let constants = words().filter(|word| word.starts_with("CUBLAS")).map(|word| word.trim().to_string());
    let functions = words().filter_map(|word| word.strip_suffix('(')).filter(|word| word.starts_with("cublasLt"));
    let fields = ["algo", "workspaceSize", "state", "wavesCount", "reserved"];
    let facts: Vec<_> = constants
        .chain(functions.map(|function| format!("typeid({function}).name()")))
        .chain(fields.map(|field| format!("offsetof(cublasLtMatmulHeuristicResult_t, {field})")))
        .chain(["sizeof(cublasLtMatmulHeuristicResult_t)".into()])
        .map(|fact| format!("std::cout << \"{fact} \" << {fact} << '\\n';\n"))
        .collect();
    let folder = tempfile::tempdir().unwrap();
    let source = format!("#include <iostream>\n#include <typeinfo>\nint main() {{\n{}}}", facts.concat());
    fs::write(folder.path().join("facts.cpp"), source).unwrap();

    let facts_of = |header: &str| {
        let script = r#"g++ -include "$0" facts.cpp -o facts -I "$EMULATED_CUDA_TOOLKIT/include" \
            -I "$VIRTUAL_ENV"/lib/python3*/site-packages/nvidia/cu13/include && ./facts"#;
        stdout(&emulator("").args(["sh", "-c", script, header]).current_dir(&folder).output().unwrap())
    };
    let real = facts_of("cublasLt.h");
    assert_mentions(&real, &["CUBLAS_OP_T 1\n", "typeid(cublasLtMatmul)"]);
    assert_eq!(facts_of(ours), real);
}

#[test]
fn the_commands_output_and_status_are_passed_on_and_a_bad_option_is_named() {
    let output = emulator("").args(["sh", "-c", "echo \"$0\"; exit 3", "two words"]).output().unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(3), &b"two words\n"[..]));
    for (options, cause) in [("--gpus many true", "--gpus"), ("--inject ants true", "ants"), ("--gpus 2", "command")] {
        let output = emulator(options).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_mentions(stderr(&output), &[cause]);
    }
}

#[test]
fn collectives_span_processes_and_their_mistakes_are_caught() {
    for (mishap, processes, options, outcome) in [
        ("none", "01 23", "", "the results are right\nthe results are right"),
        ("late", "0 0", "", "the results are right\nthe results are right"),
        ("none", "0123", "--inject nccl-zeros", "the all-reduce is wrong"),
        ("none", "01 2 3", "--inject nccl-error:3:2", "aborted after an error"),
        ("other-kind", "01 23", "", "disagree on the kind"),
        ("other-size", "01 23", "", "disagree on the size"),
        ("other-root", "01 23", "", "disagree on the root"),
        ("killed", "01 23", "", "aborted after a timeout"),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = emulator(&format!("--gpus 4 --patience 1 {options}"));
        let script = format!(r#"exec "$EMULATED_CUDA_HOME/collectives" {mishap} {processes}"#);
        let output = command.args(["sh", "-c", &script]).env("TMPDIR", scratch.path()).output().unwrap();
        assert_mentions(format!("{}{}", String::from_utf8_lossy(&output.stdout), stderr(&output)), &[outcome]);
    }
}
