//! Which initializers are constants, which are weights, and which of those are trained.
//!
//! ONNX does not say. The rules here follow how a tensor is used, and what PyTorch's exporter notes about it.

use std::collections::{HashMap, HashSet};

use super::array::small_count;
use super::data::ElementType;
use super::file::{self, OnnxFile};
use super::graph::{Graph, Id, Node};
use super::proto;
use super::refusals::Refusals;
use crate::library::TensorInfo;

const KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

/// The later a role is here, the stronger its claim on a tensor that is used in several ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Trainable,
    Frozen,
    /// The running statistics of a batch norm that was exported for inference. They get no gradient, even if unfrozen.
    Statistic,
    /// The running statistics of a batch norm that was exported for training.
    Buffer,
    /// A small value that stays on the host, and is no part of the module.
    Constant,
}

/// The role of each initializer that the graph uses.
pub(super) fn roles(file: &OnnxFile, graph: &Graph, refusals: &mut Refusals) -> Vec<Option<Role>> {
    let count = file.tensors.len();
    let mut uses: Vec<Vec<(&Node, usize)>> = vec![Vec::new(); count];
    // An exporter keeps one of several equal initializers, and makes the others from it.
    let mut origins: HashMap<Id, Id> = (0..count).map(|id| (id, id)).collect();
    graph.visit(&mut |node| {
        for (number, input) in node.inputs.iter().enumerate() {
            let Some(&origin) = input.and_then(|id| origins.get(&id)) else { continue };
            match (&*node.op_type, &node.outputs[..]) {
                ("Identity", &[copy]) => _ = origins.insert(copy, origin),
                _ => uses[origin].push((node, number)),
            }
        }
    });
    let used = graph.captures();
    let infos = file.graph().value_info.iter().chain(&file.graph().input);
    let notes: HashMap<&str, &[proto::Entry]> = infos.map(|x| (x.name.as_str(), &x.metadata_props[..])).collect();
    let quantized: HashSet<&str> = file.tensors.iter().filter_map(|x| x.name.strip_suffix("_quantized")).collect();
    let mut roles = vec![None; count];
    for (id, tensor) in file::initializers(&file.model).into_iter().enumerate().filter(|(id, _)| used.contains(id)) {
        let info = &file.tensors[id];
        let element = ElementType::numbered(tensor.data_type);
        let is_only_dequantized = uses[id].iter().all(|(node, _)| node.op_type.ends_with("DequantizeLinear"));
        if element.dtype().is_none() && !(info.readable && is_only_dequantized && !uses[id].is_empty()) {
            refusals.add(element.refusal(), &info.name);
        }
        let note = |key| proto::entry(notes.get(tensor.name.as_str())?, key);
        let by_uses = uses[id].iter().filter_map(|&(node, number)| role_as_input(node, number)).max();
        // onnxruntime's quantizer stores `w` as `w_quantized` and `w_scale`.
        let is_scale = info.name.strip_suffix("_scale").is_some_and(|stem| quantized.contains(stem));
        roles[id] = Some(role(info, is_scale, by_uses, note(KIND), note(FOLDED_FROM)));
    }
    roles
}

fn role_as_input(node: &Node, number: usize) -> Option<Role> {
    let op_type = node.op_type.trim_start_matches("com.microsoft.");
    match (op_type, number) {
        ("Resize", 1 | 2) => Some(Role::Constant),
        ("BatchNormalization", 3 | 4) if node.integer("training_mode") == Some(1) => Some(Role::Buffer),
        ("BatchNormalization", 3 | 4) => Some(Role::Statistic),
        ("RotaryEmbedding" | "GroupQueryAttention", _) => Some(Role::Frozen),
        ("QuantizeLinear" | "DequantizeLinear", 1) | ("MatMulNBits weights", _) => Some(Role::Frozen),
        _ if op_type.starts_with("QLinear") || op_type.starts_with("QGemm") => Some(Role::Frozen),
        ("Conv" | "ConvTranspose" | "Gemm" | "PRelu" | "BatchNormalization", 1 | 2) => Some(Role::Trainable),
        _ => None,
    }
}

fn role(
    info: &TensorInfo,
    is_scale: bool,
    by_uses: Option<Role>,
    kind: Option<&str>,
    folded_from: Option<&str>,
) -> Role {
    let is_small = small_count(&info.shape).is_some();
    let is_single = info.shape.iter().all(|&size| size == 1);
    let sounds_learned = |name: &str| ["weight", "bias", "token"].iter().any(|word| name.contains(word));
    let is_learned = match (by_uses, kind, folded_from) {
        _ if !info.dtype.is_float() || is_scale => false,
        (Some(Role::Buffer), ..) => return Role::Buffer,
        (Some(Role::Statistic), ..) if !is_single => return Role::Statistic,
        (Some(Role::Constant), ..) if is_small => return Role::Constant,
        (Some(Role::Frozen | Role::Statistic | Role::Constant), ..) => false,
        (_, Some(kind), _) => kind == "PARAMETER",
        (_, _, Some(sources)) => sounds_learned(sources),
        (Some(Role::Trainable), ..) => true,
        _ if is_single => info.name.ends_with("weight") || info.name.ends_with("bias"),
        _ => info.shape.len() > 1 || !info.name.starts_with("val_"),
    };
    match is_learned {
        true => Role::Trainable,
        false if is_single || (is_small && !info.dtype.is_float()) => Role::Constant,
        false => Role::Frozen,
    }
}
