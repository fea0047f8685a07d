//! What is declined, and what the real library and its headers can say of our calls on a machine with no GPU.
//!
//! Without a GPU there is no handle. The library then checks each attribute's size, and logs the problem as it has
//! understood it, but it does not check the problem or choose an algorithm.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::api::*;
use super::problem::restate;
use super::*;
use crate::devices::cuda::locate;

/// Dense and row-major: three of 24 x 40, times three of 40 x 16.
const DENSE: Gemm = Gemm {
    batch: 3,
    rows: 24,
    columns: 16,
    depth: 40,
    dtype: DType::F32,
    output_dtype: DType::F32,
    left: at(0x1_0000, [960, 40, 1]),
    right: at(0x2_0000, [640, 16, 1]),
    output: at(0x3_0000, [384, 16, 1]),
    bias: None,
    alpha: 1.0,
    accumulate: false,
    tf32: false,
    fastest: false,
};

const fn at(address: u64, strides: [usize; 3]) -> Matrices {
    Matrices { address, strides }
}

#[test]
fn what_the_library_cannot_do_is_declined_with_the_reason() {
    for (gemm, reason) in [
        (Gemm { left: at(0, [0, 80, 2]), ..DENSE }, "neither row-major nor column-major"),
        (Gemm { left: at(0, [0, 0, 1]), ..DENSE }, "neither row-major nor column-major"),
        (Gemm { right: at(0, [0, 15, 1]), ..DENSE }, "neither row-major nor column-major"),
        (Gemm { right: at(0, [0, 1 << 31, 1]), ..DENSE }, "not 2147483648"),
        (Gemm { rows: 1 << 31, ..DENSE }, "not 2147483648"),
        (Gemm { depth: 0, ..DENSE }, "not 0"),
        (Gemm { batch: 0, ..DENSE }, "not 0"),
        (Gemm { batch: 1 << 16, ..DENSE }, "not 65536"),
        (Gemm { output: at(0, [0, 16, 1]), ..DENSE }, "overlap"),
        (Gemm { output: at(0, [383, 16, 1]), ..DENSE }, "overlap"),
        (Gemm { output: at(0, [16, 47, 1]), ..DENSE }, "overlap"),
        (Gemm { output: at(0, [384, 1, 24]), bias: Some(256), ..DENSE }, "row-major output"),
        (Gemm { bias: Some(264), ..DENSE }, "aligned to 16"),
        (Gemm { output_dtype: DType::F16, ..DENSE }, "no product of"),
        (Gemm { dtype: DType::I32, output_dtype: DType::I32, ..DENSE }, "not used for"),
    ] {
        let declined = restate(&gemm).unwrap_err();
        assert!(declined.contains(reason), "{gemm:?}: {declined}");
    }
    assert!(restate(&Gemm { output: at(0, [16, 48, 1]), ..DENSE }).is_ok());
}

#[test]
fn a_plan_is_shared_by_addresses_of_the_same_alignment_only() {
    let problem = |address| restate(&Gemm { right: at(address, [640, 16, 1]), ..DENSE }).unwrap().0;
    assert_eq!(problem(0x1_0000), problem(0x7_0040));
    assert_eq!([0x1_0000, 0x1_0010, 0x1_0004].map(|address| problem(address).a.alignment), [64, 16, 4]);
}

fn real() -> &'static Api {
    static LOADED: LazyLock<Api> = LazyLock::new(|| Api::load(13).unwrap());
    &LOADED
}

/// The real library's account of the problem that we give to its heuristic.
fn as_understood(gemm: &Gemm) -> String {
    static LOG: Mutex<String> = Mutex::new(String::new());
    type Logger = unsafe extern "C" fn(c_int, *const c_char, *const c_char);
    unsafe extern "C" fn record(_: c_int, function: *const c_char, message: *const c_char) {
        // SAFETY: the library passes two strings.
        let [function, message] = [function, message].map(|text| unsafe { CStr::from_ptr(text) });
        if function == c"cublasLtMatmulAlgoGetHeuristic" {
            LOG.lock().push_str(&message.to_string_lossy());
        }
    }
    const API_TRACE: c_int = 16;

    let library = locate::open(&real().file).unwrap();
    // SAFETY: each function is given its own type. The heuristic refuses a null handle.
    let planned = unsafe {
        let log_to = library.get::<unsafe extern "C" fn(*const c_char) -> Status>("cublasLtLoggerOpenFile").unwrap();
        log_to(if cfg!(windows) { c"NUL" } else { c"/dev/null" }.as_ptr());
        library.get::<unsafe extern "C" fn(Logger) -> Status>("cublasLtLoggerSetCallback").unwrap()(record);
        library.get::<unsafe extern "C" fn(c_int) -> Status>("cublasLtLoggerSetMask").unwrap()(API_TRACE);
        Plan::new(real(), null_mut(), &restate(gemm).unwrap().0, LARGE_WORKSPACE)
    };
    // Any other status would be from a descriptor that it has refused.
    assert_eq!(real().name(planned.err().unwrap()), "CUBLAS_STATUS_NOT_INITIALIZED");
    std::mem::take(&mut LOG.lock())
}

#[test]
#[ignore = "needs the real cuBLASLt: scripts/test-all libraries"]
fn the_real_library_understands_our_descriptors_as_we_mean_them() {
    let linear = Gemm {
        dtype: DType::BF16,
        output_dtype: DType::BF16,
        right: at(0x2_0002, [0, 1, 40]),
        bias: Some(0x4_0020),
        tf32: true,
        ..DENSE
    };
    let gradient = Gemm { batch: 1, dtype: DType::F16, output: at(0x3_0000, [7, 1, 32]), ..DENSE };
    let loose = Gemm { tf32: true, fastest: true, ..DENSE };
    // The log leaves out each attribute that has its default value.
    let cases: [(Gemm, &[&str]); 4] = [
        (
            DENSE,
            &[
                "Adesc=[type=R_32F rows=16 cols=40 ld=16 batchCount=3 stridedBatchOffset=640]",
                "Bdesc=[type=R_32F rows=40 cols=24 ld=40 batchCount=3 stridedBatchOffset=960]",
                "Cdesc=[type=R_32F rows=16 cols=24 ld=16 batchCount=3 stridedBatchOffset=384]",
                "Ddesc=[type=R_32F rows=16 cols=24 ld=16 batchCount=3 stridedBatchOffset=384]",
                "reductionSchemeMask=REDUCTION_SCHEME_COMPUTE_TYPE maxWorkspaceSizeinBytes=33554432",
                "computeDesc=[computeType=COMPUTE_32F scaleType=R_32F]",
            ],
        ),
        (
            linear,
            &[
                "Adesc=[type=R_16BF rows=40 cols=16 ld=40 batchCount=3]",
                "minBytesAlignmentA=2 minBytesAlignmentB=16 minBytesAlignmentC=32 minBytesAlignmentD=32",
                "[computeType=COMPUTE_32F scaleType=R_32F transa=OP_T epilogue=EPILOGUE_BIAS biasPointer=0x20]",
            ],
        ),
        (
            gradient,
            &[
                "Adesc=[type=R_16F rows=40 cols=24 ld=40] Bdesc=[type=R_16F rows=16 cols=40 ld=16]",
                "Ddesc=[type=R_32F rows=24 cols=16 ld=32]",
                "transa=OP_T transb=OP_T]",
            ],
        ),
        (loose, &["[maxWavesCount=0.0 maxWorkspaceSizeinBytes=", "computeType=COMPUTE_32F_FAST_TF32"]),
    ];
    for (gemm, parts) in cases {
        let understood = as_understood(&gemm);
        for part in parts {
            assert!(understood.contains(part), "{part} is not in {understood}");
        }
    }
}

#[test]
#[ignore = "needs the real cuBLASLt: scripts/test-all libraries"]
fn the_real_library_refuses_an_attribute_of_the_wrong_size() {
    let mut layout = real().layout(CUDA_R_32F, [8, 8], 8).unwrap();
    let wide = Attribute::<Layout, i64>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT.0, PhantomData);
    assert_eq!(layout.set(wide, 2), Err(CUBLAS_STATUS_INVALID_VALUE));
    assert_eq!(layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2), Ok(()));
}

#[test]
#[ignore = "needs the real cuBLASLt: scripts/test-all libraries"]
fn each_constant_and_each_attributes_type_is_that_of_the_real_headers() {
    let folder = real().file.parent().unwrap().with_file_name("include");
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    let headers = ["cublasLt.h", "cublas_api.h", "library_types.h"].map(read).concat();
    let number = |text: &str| -> i32 {
        let digits = text.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        digits.unwrap().parse().unwrap()
    };

    let ours = include_str!("api.rs").lines().filter_map(|line| line.strip_prefix("pub(super) const "));
    let ours: Vec<_> = ours.map(|line| line.split_once(": ").unwrap()).collect();
    assert_eq!(ours.len(), include_str!("api.rs").matches("const CU").count());
    for (name, declaration) in ours {
        let (our_type, our_value) = declaration.split_once(" = ").unwrap();
        let parts = headers.match_indices(name).map(|(start, _)| (&headers[..start], &headers[start + name.len()..]));
        let mut definitions = parts.filter(|(_, after)| after.trim_start().starts_with("= "));
        let (before, after) = definitions.next().unwrap_or_else(|| panic!("the headers lack {name}"));
        assert_eq!(number(our_value), number(after), "{name}");

        // An attribute's comment names its type.
        let Some((_, value_type)) = our_type.split_once(", ") else { continue };
        let comment = &before[before.rfind("/**").unwrap()..];
        let expected = match value_type.trim_end_matches('>') {
            "Address" => "const void *".into(),
            integer => format!("* {}int{}_t,", if integer.starts_with('u') { "u" } else { "" }, &integer[1..]),
        };
        assert!(comment.contains(&expected), "{name} is not {expected}: {comment}");
    }
}
