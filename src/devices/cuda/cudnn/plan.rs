//! Describes a graph to cuDNN, and has it choose and compile an engine.
//!
//! The choice is the first engine, in the order of cuDNN's heuristics, whose numerical notes are allowed and whose
//! workspace is in proportion to the operands. So it depends on the graph, the GPU's model and the library alone.

use std::ffi::c_int;

use super::Pass;
use super::api::{Attribute, Descriptor, Failure, Handle, Setting};
use super::constants::*;
use super::graph::{ALIGNMENT, Call, Graph, Id, Operation, Storage, Tensor};

/// An engine may ask for this much workspace, and for [`WORKSPACE_PER_ELEMENT`] more for each element of its operands.
const WORKSPACE_BASE: usize = 256 << 20;
const WORKSPACE_PER_ELEMENT: usize = 16;
/// Scratch tensors start at multiples of this, as allocations do.
const SCRATCH_ALIGNMENT: usize = 256;

/// The GPU that a plan is for.
pub(super) trait Target {
    /// What tells a descriptor of this kind about the GPU, if it needs telling.
    fn setting(&self, kind: c_int) -> Option<Setting<'_>>;
}

impl Target for Handle {
    fn setting(&self, kind: c_int) -> Option<Setting<'_>> {
        match kind {
            OPERATIONGRAPH => Some(OPERATIONGRAPH_HANDLE.is(self)),
            EXECUTION_PLAN => Some(EXECUTION_PLAN_HANDLE.is(self)),
            _ => None,
        }
    }
}

pub(super) struct Plan {
    pub compiled: Descriptor,
    /// The memory that a run needs: cuDNN's workspace, and then the scratch tensors.
    pub bytes: usize,
    /// Where each scratch tensor starts in that memory.
    scratch: Vec<(Id, usize)>,
    /// The descriptors that `compiled` was made from, each before those that it refers to.
    _sources: Vec<Descriptor>,
}

impl Plan {
    pub(super) fn build(graph: &Graph, target: &impl Target) -> Result<Self, Failure> {
        let mut sources = Vec::new();
        let described = describe(graph, target, &mut sources)?;
        let (compiled, config, mut bytes) = choose(graph, &described, target, &mut sources)?;
        sources.extend([described, config]);
        sources.reverse();

        let mut scratch = Vec::new();
        for (id, tensor) in graph.tensors.iter().enumerate().filter(|(_, tensor)| tensor.storage == Storage::Scratch) {
            bytes = bytes.next_multiple_of(SCRATCH_ALIGNMENT);
            scratch.push((id, bytes));
            bytes += tensor.sizes.iter().product::<usize>() * size_of::<f32>();
        }
        Ok(Self { compiled, bytes, scratch, _sources: sources })
    }

    /// The addresses for one run, whose [`Self::bytes`] start at `workspace`. Some of them point into `call`.
    pub(super) fn bind(&self, call: &Call, workspace: u64) -> Result<Descriptor, Failure> {
        let numbers = call.numbers.iter().map(|(id, bits)| (*id, std::ptr::from_ref(bits) as u64));
        let scratch = self.scratch.iter().map(|&(id, start)| (id, workspace + start as u64));
        let all = call.addresses.iter().copied().chain(numbers).chain(scratch);
        let (ids, addresses): (Vec<_>, Vec<_>) = all.map(|(id, address)| (unique_id(id), address)).unzip();
        let settings = [
            VARIANT_PACK_UNIQUE_IDS.are(&ids),
            VARIANT_PACK_DATA_POINTERS.are(&addresses),
            VARIANT_PACK_WORKSPACE.is(&workspace),
        ];
        Descriptor::new(VARIANT_PACK, settings)
    }
}

/// The compiled plan, its engine's configuration and the size of its workspace.
fn choose(
    graph: &Graph,
    described: &Descriptor,
    target: &impl Target,
    sources: &mut Vec<Descriptor>,
) -> Result<(Descriptor, Descriptor, usize), Failure> {
    let mut first_refusal = None;
    // Moving on after a lack of memory would make the choice depend on what is free.
    let mut pass_over = |failure: Failure| {
        if failure.is_out_of_memory() {
            return Err(failure);
        }
        first_refusal.get_or_insert(failure);
        Ok(())
    };
    for mode in [None, Some(HEUR_MODE_A), Some(HEUR_MODE_FALLBACK)] {
        let configs = match mode {
            None => prefer(graph, described, target, sources),
            Some(mode) => suggest(mode, described, target),
        };
        for config in configs.or_else(|failure| pass_over(failure).map(|()| Vec::new()))? {
            match compile(graph, &config, target) {
                Ok((compiled, bytes)) => return Ok((compiled, config, bytes)),
                Err(failure) => pass_over(failure)?,
            }
        }
    }
    Err(first_refusal.unwrap_or_else(|| unsupported("no engine matches the graph".into())))
}

/// The configuration of the graph's preferred engine, if it has one.
fn prefer(
    graph: &Graph,
    described: &Descriptor,
    target: &impl Target,
    sources: &mut Vec<Descriptor>,
) -> Result<Vec<Descriptor>, Failure> {
    let Some((index, knobs)) = graph.preferred else { return Ok(Vec::new()) };
    let engine = make(ENGINE, [ENGINE_OPERATION_GRAPH.is(described), ENGINE_GLOBAL_INDEX.is(&index)], target)?;
    let turn = |(knob, value): &(c_int, i64)| {
        Descriptor::new(KNOB_CHOICE, [KNOB_CHOICE_KNOB_TYPE.is(knob), KNOB_CHOICE_KNOB_VALUE.is(value)])
    };
    let knobs = knobs.iter().map(turn).collect::<Result<Vec<_>, _>>()?;
    let config = Descriptor::new(ENGINECFG, [ENGINECFG_ENGINE.is(&engine), ENGINECFG_KNOB_CHOICES.are(&knobs)])?;
    sources.extend(knobs.into_iter().chain([engine]));
    Ok(vec![config])
}

/// The configurations that one of cuDNN's heuristics suggests, best first.
fn suggest(mode: c_int, described: &Descriptor, target: &impl Target) -> Result<Vec<Descriptor>, Failure> {
    let heuristic = make(ENGINEHEUR, [ENGINEHEUR_OPERATION_GRAPH.is(described), ENGINEHEUR_MODE.is(&mode)], target)?;
    let most = heuristic.read(ENGINEHEUR_RESULTS, &mut [])?;
    let mut configs = (0..most).map(|_| Descriptor::blank(ENGINECFG)).collect::<Result<Vec<_>, _>>()?;
    let count = heuristic.read(ENGINEHEUR_RESULTS, &mut configs)?;
    configs.truncate(count);
    Ok(configs)
}

/// The plan and the size of its workspace, if the graph allows this engine.
fn compile(graph: &Graph, config: &Descriptor, target: &impl Target) -> Result<(Descriptor, usize), Failure> {
    let mut engine = [Descriptor::blank(ENGINE)?];
    config.read(ENGINECFG_ENGINE, &mut engine)?;
    let mut notes = vec![-1; engine[0].read(ENGINE_NUMERICAL_NOTE, &mut [])?];
    engine[0].read(ENGINE_NUMERICAL_NOTE, &mut notes)?;
    if notes.iter().any(|note| graph.forbidden.contains(note)) {
        return Err(unsupported("its engine is not deterministic, or loses precision".into()));
    }

    let compiled = make(EXECUTION_PLAN, [EXECUTION_PLAN_ENGINE_CONFIG.is(config)], target)?;
    let mut bytes = [0];
    compiled.read(EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
    let bytes = bytes[0] as usize;
    let operands = graph.tensors.iter().filter(|tensor| matches!(tensor.storage, Storage::Device { .. }));
    let elements: usize = operands.map(|tensor| tensor.sizes.iter().product::<usize>()).sum();
    if bytes > WORKSPACE_BASE + WORKSPACE_PER_ELEMENT * elements {
        return Err(unsupported(format!("its engine needs a workspace of {bytes} bytes")));
    }
    Ok((compiled, bytes))
}

/// cuDNN's form of the graph. The descriptors that it is made of go into `sources`.
fn describe(graph: &Graph, target: &impl Target, sources: &mut Vec<Descriptor>) -> Result<Descriptor, Failure> {
    let tensors = graph.tensors.iter().enumerate().map(describe_tensor).collect::<Result<Vec<_>, _>>()?;
    let mut details = Vec::new();
    let operations = graph.operations.iter().map(|operation| describe_operation(operation, &tensors, &mut details));
    let operations = operations.collect::<Result<Vec<_>, _>>()?;
    let described = make(OPERATIONGRAPH, [OPERATIONGRAPH_OPS.are(&operations)], target)?;
    sources.extend([tensors, details, operations].into_iter().flatten());
    Ok(described)
}

fn describe_tensor((id, tensor): (Id, &Tensor)) -> Result<Descriptor, Failure> {
    let alignment = match tensor.storage {
        Storage::Device { alignment } => alignment,
        Storage::Host => align_of::<u32>() as u64,
        Storage::Virtual | Storage::Scratch => ALIGNMENT,
    };
    Descriptor::new(
        TENSOR,
        [
            TENSOR_UNIQUE_ID.is(&unique_id(id)),
            TENSOR_DATA_TYPE.is(&tensor.data_type),
            TENSOR_DIMENSIONS.are(&signed(tensor.sizes)),
            TENSOR_STRIDES.are(&signed(tensor.strides)),
            TENSOR_BYTE_ALIGNMENT.is(&(alignment as i64)),
            TENSOR_IS_VIRTUAL.is(&(tensor.storage == Storage::Virtual)),
            TENSOR_IS_BY_VALUE.is(&(tensor.storage == Storage::Host)),
        ],
    )
}

/// Most operations keep their parameters in a second descriptor, which goes into `details`.
fn describe_operation(
    operation: &Operation,
    tensors: &[Descriptor],
    details: &mut Vec<Descriptor>,
) -> Result<Descriptor, Failure> {
    let port = |attribute: Attribute<Descriptor>, id: Id| attribute.is(&tensors[id]);
    match *operation {
        Operation::Pointwise { mode, precision, axis, inputs, output } => {
            let settings = [POINTWISE_MODE.is(&mode), POINTWISE_MATH_PREC.is(&precision)];
            let axis = axis.as_ref().map(|axis| POINTWISE_AXIS.is(axis));
            let detail = details.push_mut(Descriptor::new(POINTWISE, settings.into_iter().chain(axis))?);
            let settings = [
                OPERATION_POINTWISE_PW_DESCRIPTOR.is(detail),
                OPERATION_POINTWISE_ALPHA1.is(&1.0),
                OPERATION_POINTWISE_ALPHA2.is(&1.0),
                port(OPERATION_POINTWISE_YDESC, output),
            ];
            let ports = [OPERATION_POINTWISE_XDESC, OPERATION_POINTWISE_BDESC, OPERATION_POINTWISE_TDESC];
            let inputs = ports.into_iter().zip(inputs).filter_map(|(attribute, id)| Some(port(attribute, id?)));
            Descriptor::new(OPERATION_POINTWISE, settings.into_iter().chain(inputs))
        }
        Operation::Matmul { left, right, output } => {
            let detail = details.push_mut(Descriptor::new(MATMUL, [MATMUL_COMP_TYPE.is(&DATA_FLOAT)])?);
            let settings = [
                OPERATION_MATMUL_DESC.is(detail),
                port(OPERATION_MATMUL_ADESC, left),
                port(OPERATION_MATMUL_BDESC, right),
                port(OPERATION_MATMUL_CDESC, output),
            ];
            Descriptor::new(OPERATION_MATMUL, settings)
        }
        Operation::Reduce { operator, input, output } => {
            let settings = [REDUCTION_OPERATOR.is(&operator), REDUCTION_COMP_TYPE.is(&DATA_FLOAT)];
            let detail = details.push_mut(Descriptor::new(REDUCTION, settings)?);
            let settings = [
                OPERATION_REDUCTION_DESC.is(detail),
                port(OPERATION_REDUCTION_XDESC, input),
                port(OPERATION_REDUCTION_YDESC, output),
            ];
            Descriptor::new(OPERATION_REDUCTION, settings)
        }
        Operation::Reshape { input, output } => {
            let settings = [port(OPERATION_RESHAPE_XDESC, input), port(OPERATION_RESHAPE_YDESC, output)];
            Descriptor::new(OPERATION_RESHAPE, settings)
        }
        Operation::Bernoulli { probability, seed, offset, output } => {
            let probability = f64::from_bits(probability);
            let settings =
                [RNG_DISTRIBUTION.is(&RNG_DISTRIBUTION_BERNOULLI), RNG_BERNOULLI_DIST_PROBABILITY.is(&probability)];
            let detail = details.push_mut(Descriptor::new(RNG, settings)?);
            let settings = [
                OPERATION_RNG_DESC.is(detail),
                port(OPERATION_RNG_SEED, seed),
                port(OPERATION_RNG_OFFSET_DESC, offset),
                port(OPERATION_RNG_YDESC, output),
            ];
            Descriptor::new(OPERATION_RNG, settings)
        }
        Operation::Convolve { pass, tensors, stride, padding, dilation } => {
            let [stride, padding, dilation] = [stride, padding, dilation].map(signed);
            let settings = [
                CONVOLUTION_COMP_TYPE.is(&DATA_FLOAT),
                CONVOLUTION_CONV_MODE.is(&CROSS_CORRELATION),
                CONVOLUTION_SPATIAL_DIMS.is(&2),
                CONVOLUTION_FILTER_STRIDES.are(&stride),
                CONVOLUTION_PRE_PADDINGS.are(&padding),
                CONVOLUTION_POST_PADDINGS.are(&padding),
                CONVOLUTION_DILATIONS.are(&dilation),
            ];
            let detail = details.push_mut(Descriptor::new(CONVOLUTION, settings)?);
            let (kind, [parameters, ports @ ..], [alpha, beta]) = convolution_attributes(pass);
            let ports = ports.into_iter().zip(tensors).map(|(attribute, id)| port(attribute, id));
            Descriptor::new(kind, [parameters.is(detail), alpha.is(&1.0), beta.is(&0.0)].into_iter().chain(ports))
        }
    }
}

/// The kind of a pass's operation; its attributes for the parameters, the image, the weight and the output; and those
/// for the factors of the result and of the memory's old contents.
fn convolution_attributes(pass: Pass) -> (c_int, [Attribute<Descriptor>; 4], [Attribute<f32>; 2]) {
    match pass {
        Pass::Forward => (
            OPERATION_CONVOLUTION_FORWARD,
            [
                OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                OPERATION_CONVOLUTION_FORWARD_X,
                OPERATION_CONVOLUTION_FORWARD_W,
                OPERATION_CONVOLUTION_FORWARD_Y,
            ],
            [OPERATION_CONVOLUTION_FORWARD_ALPHA, OPERATION_CONVOLUTION_FORWARD_BETA],
        ),
        Pass::BackwardInput => (
            OPERATION_CONVOLUTION_BACKWARD_DATA,
            [
                OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                OPERATION_CONVOLUTION_BWD_DATA_DX,
                OPERATION_CONVOLUTION_BWD_DATA_W,
                OPERATION_CONVOLUTION_BWD_DATA_DY,
            ],
            [OPERATION_CONVOLUTION_BWD_DATA_ALPHA, OPERATION_CONVOLUTION_BWD_DATA_BETA],
        ),
        Pass::BackwardWeight => (
            OPERATION_CONVOLUTION_BACKWARD_FILTER,
            [
                OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                OPERATION_CONVOLUTION_BWD_FILTER_X,
                OPERATION_CONVOLUTION_BWD_FILTER_DW,
                OPERATION_CONVOLUTION_BWD_FILTER_DY,
            ],
            [OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, OPERATION_CONVOLUTION_BWD_FILTER_BETA],
        ),
    }
}

/// A descriptor of a kind that depends on the GPU.
fn make<'a, const N: usize>(
    kind: c_int,
    settings: [Setting<'a>; N],
    target: &'a impl Target,
) -> Result<Descriptor, Failure> {
    Descriptor::new(kind, target.setting(kind).into_iter().chain(settings))
}

fn unique_id(id: Id) -> i64 {
    id as i64 + 1
}

fn signed<const N: usize>(numbers: [usize; N]) -> [i64; N] {
    numbers.map(|number| number as i64)
}

fn unsupported(message: String) -> Failure {
    Failure { status: NOT_SUPPORTED, message }
}
