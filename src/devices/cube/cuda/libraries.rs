//! Which of cuBLASLt and cuDNN a GPU may use for what. Each is opened, and each path checked, at its first use.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::super::conv::Pass;
use super::super::gpu::Gpu;
use super::super::libraries::{Libraries, Product};
use super::super::view::View;
use super::flash::{self, Flash};
use super::{calls, checks, padding};
use crate::devices::cuda::{self, CublasLt, Cudnn};
use crate::devices::{CudaLibraries, FALLBACK, GpuSettings};
use crate::ops::{AttentionOp, Conv};
use crate::{DType, ErrorKind, Result};

const CUBLASLT: &str = "cuBLASLt";
const CUDNN: &str = "cuDNN";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Family {
    Products,
    Convolution,
    Attention,
}

/// What is checked as one. Only attention has paths for its gradient and for masks, since those are other kernels.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Path {
    family: Family,
    pub dtype: DType,
    pub is_backward: bool,
    pub is_masked: bool,
}

/// Why a family's library has been passed over, on any GPU.
static PROBLEMS: Mutex<BTreeMap<Family, String>> = Mutex::new(BTreeMap::new());

impl Family {
    fn name(self) -> &'static str {
        ["products", "convolution", "attention"][self as usize]
    }

    fn of(self, dtype: DType) -> Path {
        Path { family: self, dtype, is_backward: false, is_masked: false }
    }

    fn library(self) -> &'static str {
        if self == Self::Products { CUBLASLT } else { CUDNN }
    }

    /// Notes why the family takes a slower path. There is one warning for each library.
    fn fall_back(self, cause: String) {
        let mut problems = PROBLEMS.lock();
        let is_news = !problems.keys().any(|other| other.library() == self.library());
        problems.entry(self).or_insert_with(|| cause.clone());
        drop(problems);
        if is_news {
            tracing::warn!(target: FALLBACK, "{cause}. Slower kernels run in place of {}'s", self.library());
        }
    }
}

pub(super) struct NvidiaLibraries {
    gpu: Arc<cuda::Gpu>,
    settings: GpuSettings,
    cublaslt: OnceCell<Result<CublasLt, String>>,
    cudnn: OnceCell<Result<Cudnn, String>>,
    /// Whether each path may be used. An answer never changes, so neither do an operation's bits.
    passed: RefCell<HashMap<Path, bool>>,
}

impl NvidiaLibraries {
    pub(super) fn new(gpu: &Arc<cuda::Gpu>, settings: GpuSettings) -> Self {
        Self {
            gpu: gpu.clone(),
            settings,
            cublaslt: OnceCell::new(),
            cudnn: OnceCell::new(),
            passed: RefCell::default(),
        }
    }

    /// The library, if it is there and has passed `check` for this path.
    fn checked<'a, L>(
        &self,
        library: &'a Result<L, String>,
        path @ Path { family, dtype, .. }: Path,
        check: impl FnOnce(&L) -> Result<checks::Finding>,
    ) -> Result<Option<&'a L>> {
        let known = self.passed.borrow().get(&path).copied();
        let has_passed = match known {
            Some(has_passed) => has_passed,
            None => {
                let failure =
                    |cause| format!("{} fails its check of {} in {dtype}: {cause}", family.library(), family.name());
                let finding = match self.gpu.untimed(|| library.as_ref().map(check)) {
                    Err(problem) => Err(problem.clone()),
                    Ok(Ok(finding)) => finding.map_err(failure),
                    Ok(Err(error)) if error.kind() == ErrorKind::Engine => Err(failure(error.to_string())),
                    // A lack of memory, or of the device, says nothing of the library.
                    Ok(Err(error)) => return Err(error),
                };
                let has_passed = finding.map_err(|cause| family.fall_back(cause)).is_ok();
                *self.passed.borrow_mut().entry(path).or_insert(has_passed)
            }
        };
        Ok(library.as_ref().ok().filter(|_| has_passed))
    }

    fn cublaslt(&self) -> &Result<CublasLt, String> {
        self.cublaslt.get_or_init(|| self.gpu.untimed(|| CublasLt::open(&self.gpu)))
    }

    fn cudnn(&self) -> &Result<Cudnn, String> {
        self.cudnn.get_or_init(|| self.gpu.untimed(|| Cudnn::open(&self.gpu)))
    }

    /// cuDNN, if it is to be asked for this attention.
    fn for_attention(
        &self,
        gpu: &Gpu,
        settings: &AttentionOp,
        inputs: &[View],
        is_backward: bool,
    ) -> Result<Option<Flash<'_>>> {
        if !flash::suits(self.settings, settings, inputs) {
            return Ok(None);
        }
        // A forward pass that draws dropout needs the backward pass too.
        let is_backward = is_backward || settings.dropout.is_some();
        let path = Path { is_backward, is_masked: inputs.len() > 3, ..Family::Attention.of(inputs[0].dtype) };
        let fastest = !self.settings.deterministic;
        let check = |cudnn: &Cudnn| checks::attention(gpu, Flash { cudnn, fastest }, path);
        Ok(self.checked(self.cudnn(), path, check)?.map(|cudnn| Flash { cudnn, fastest }))
    }
}

impl Libraries for NvidiaLibraries {
    fn multiplies(&self, gpu: &Gpu, dtype: DType) -> Result<bool> {
        let check = |library: &CublasLt| checks::products(gpu, library, self.settings, dtype);
        Ok(self.checked(self.cublaslt(), Family::Products.of(dtype), check)?.is_some())
    }

    fn with_alignment(&self, gpu: &Gpu, product: &Product, run: &dyn Fn(&Product) -> Result<()>) -> Result<()> {
        padding::with_alignment(gpu, product, run)
    }

    fn multiply(&self, product: &Product) -> Result<bool> {
        let Ok(library) = self.cublaslt() else { return Ok(false) };
        calls::multiply(library, self.settings, product).map(calls::is_queued)
    }

    fn convolve(&self, gpu: &Gpu, conv: &Conv, pass: Pass, operands: [&View; 3]) -> Result<bool> {
        let dtype = operands[0].dtype;
        let check = |cudnn: &Cudnn| checks::convolution(gpu, cudnn, self.settings, dtype);
        let Some(cudnn) = self.checked(self.cudnn(), Family::Convolution.of(dtype), check)? else { return Ok(false) };
        calls::convolve(gpu, cudnn, self.settings, conv, pass, operands).map(calls::is_queued)
    }

    fn attend(&self, gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<bool> {
        let Some(flash) = self.for_attention(gpu, settings, inputs, false)? else { return Ok(false) };
        flash.forward(gpu, settings, inputs, outputs).map(calls::is_queued)
    }

    fn attend_backward(&self, gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<bool> {
        let Some(flash) = self.for_attention(gpu, settings, &inputs[3..], true)? else { return Ok(false) };
        flash.backward(gpu, settings, inputs, outputs).map(calls::is_queued)
    }
}

/// What has been found, and what checks have failed so far. This opens no GPU.
pub(in crate::devices) fn report() -> Result<CudaLibraries> {
    let mut report = CudaLibraries::default();
    let is_on = GpuSettings::get()?.libraries;
    for (name, describe) in [(CUBLASLT, CublasLt::describe as fn() -> _), (CUDNN, cuda::describe_cudnn)] {
        match if is_on { describe() } else { Err("the libraries are turned off".into()) } {
            Ok(found) => report.found.insert(name, found),
            Err(problem) => report.problems.insert(name, problem),
        };
    }
    let problems = PROBLEMS.lock();
    let works = |family: Family| report.found.contains_key(family.library()) && !problems.contains_key(&family);
    for family in [Family::Products, Family::Convolution, Family::Attention] {
        let library = [family, Family::Products].into_iter().find(|&family| works(family));
        report.paths.insert(family.name(), library.map_or("Consort", Family::library));
    }
    for (family, problem) in problems.iter() {
        report.problems.entry(family.library()).or_insert_with(|| problem.clone());
    }
    Ok(report)
}
