//! A loaded graph with its weights.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::errors::{in_file, invalid, require};
use super::file::{self, OnnxFile};
use super::graph::{Graph, Id, Values};
use super::import::{Imported, import};
use super::run::{Preludes, Run};
use super::save::Skeleton;
use super::value::Value;
use super::weights::{self, Role};
use super::{ValueInfo, fuse, schedule, simplify};
use crate::nn::{Buffer, Mode, Module, Param, Parts, PartsMut};
use crate::{Device, Result, Tensor};

/// A model from an ONNX file, with named inputs and outputs.
///
/// Its weights are parameters under the file's names. They are trainable when it is loaded, so use
/// [`detached`](Module::detached) for inference. It runs as it was exported: if that was for training, with dropout and
/// batch statistics, [`eval`](Module::eval) turns those off.
#[derive(Clone)]
pub struct OnnxModel {
    program: Arc<Program>,
    /// In the order of the program's `params` and `buffers`.
    params: Vec<Param>,
    buffers: Vec<Buffer>,
    mode: Mode,
    /// Clones share it until the weights of one are changed.
    preludes: Arc<Preludes>,
}

/// All that the copies of a model have in common.
struct Program {
    graph: Graph,
    values: Values,
    inputs: Vec<ValueInfo>,
    outputs: Vec<ValueInfo>,
    params: Vec<(String, Id)>,
    buffers: Vec<(String, Id)>,
    /// The parameters that no gradient may reach.
    statistics: HashSet<Id>,
    /// The number of each buffer that is updated. The graph gives the new values after its own outputs.
    updates: Vec<usize>,
    /// Where it runs if it has neither weights nor inputs.
    device: Device,
    skeleton: Skeleton,
}

impl OnnxModel {
    /// Loads a file, a folder or a model on the hub; see [`OnnxFile::find`].
    ///
    /// # Errors
    ///
    /// Lists every operator, attribute and dtype in the file that Consort lacks. Or names what is wrong with the file,
    /// such as a cycle, or external data that is cut off or lies outside its folder.
    pub fn from_pretrained(source: impl AsRef<Path>, device: Device) -> Result<Self> {
        OnnxFile::find(source)?.load(device)
    }

    pub(super) fn from_file(file: &OnnxFile, device: Device) -> Result<Self> {
        let in_this_file = |cause| in_file(file.path(), cause);
        let Imported { mut graph, mut values, inputs, outputs, mut refusals } = import(file).map_err(in_this_file)?;
        let roles = weights::roles(file, &graph, &mut refusals);
        refusals.check().map_err(in_this_file)?;

        let mut params = Vec::new();
        let mut buffers = Vec::new();
        for (id, (tensor, role)) in file::initializers(&file.model).into_iter().zip(&roles).enumerate() {
            let Some(role) = *role else { continue };
            let data = file.reader.read(tensor).map_err(in_this_file)?;
            let place = (file.tensors[id].name.clone(), id);
            match role {
                Role::Constant => values.set_constant(id, data.to_array()?.into()),
                Role::Buffer => buffers.push((place, Buffer::new(data.to_tensor(device)?))),
                Role::Trainable | Role::Frozen | Role::Statistic => {
                    let mut param = Param::new(data.to_tensor(device)?);
                    if role != Role::Trainable {
                        param.freeze();
                    }
                    values.0[id].is_invariant = true;
                    params.push((place, param));
                }
            }
        }
        let (param_places, params): (Vec<_>, Vec<_>) = params.into_iter().unzip();
        let (buffer_places, buffers): (Vec<_>, Vec<_>) = buffers.into_iter().unzip();
        let stored = param_places.iter().chain(&buffer_places).map(|&(_, id)| id);
        let skeleton = Skeleton::new(file, stored).map_err(in_this_file)?;

        // A model that does not fit on the device fails here, and not in its first run.
        params.iter().try_for_each(|param| param.wait())?;

        let updates = add_updates(&mut graph, &buffer_places);
        simplify::simplify(&mut graph, &mut values);
        fuse::fuse(&mut graph, &mut values);
        schedule::schedule(&mut graph, &values);
        let program = Program {
            graph,
            values,
            inputs,
            outputs,
            params: param_places,
            buffers: buffer_places,
            statistics: (0..roles.len()).filter(|&id| roles[id] == Some(Role::Statistic)).collect(),
            updates,
            device,
            skeleton,
        };
        Ok(Self { program: Arc::new(program), params, buffers, mode: Mode::default(), preludes: Arc::default() })
    }

    /// What [`run`](Self::run) needs, in the file's order.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.program.inputs
    }

    /// What [`run`](Self::run) gives, in the file's order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.program.outputs
    }

    /// Queues the graph's operations, and gives its outputs by name. It waits for the device only where a size or a
    /// branch depends on the values in a tensor. The inputs must be on the model's device.
    ///
    /// # Errors
    ///
    /// If an input is missing or unknown, or has another dtype or fixed size than the graph declares; or if a node's
    /// operands do not fit. A failure that only the device can find, such as a bad index, may instead come with the
    /// outputs. Either way the error names the node.
    pub fn run<'a, S: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (S, &'a Tensor)>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let program = &*self.program;
        let inputs = self.ordered(inputs.into_iter().collect())?;
        let device = match self.params.first() {
            Some(param) => param.device(),
            None => inputs.first().map_or(program.device, |input| input.device()),
        };
        for (info, input) in program.inputs.iter().zip(&inputs) {
            let (name, own) = (&info.name, input.device());
            require!(own == device, Device, "the input {name:?} is on {own}, but the model is on {device}");
        }

        let mut slots = vec![None; program.values.0.len()];
        for (id, weight) in self.weights() {
            let weight = if weight.is_tracked() && program.statistics.contains(&id) { weight.detach() } else { weight };
            slots[id] = Some(weight.into());
        }
        let is_training = self.mode.is_training();
        let mut run = Run { values: &program.values, preludes: &self.preludes, device, is_training, slots };
        let results = run.graph(&program.graph, inputs.into_iter().map(|input| input.clone().into()).collect())?;

        let results: Vec<Tensor> = results.iter().map(|x: &Value| x.to_tensor(device)).collect::<Result<_>>()?;
        for (&buffer, update) in program.updates.iter().zip(&results[program.outputs.len()..]).filter(|_| is_training) {
            self.buffers[buffer].set(&update.cast(self.buffers[buffer].get().dtype()));
        }
        // After `to_dtype`, floats are computed in another dtype than the graph declares.
        let declared = |info: &ValueInfo, x: Tensor| if x.dtype().is_float() { x.cast(info.dtype) } else { x };
        Ok(program.outputs.iter().zip(results).map(|(info, x)| (info.name.clone(), declared(info, x))).collect())
    }

    /// The inputs in the graph's order, once they are known to fit.
    fn ordered<'a>(&self, given: Vec<(impl AsRef<str>, &'a Tensor)>) -> Result<Vec<&'a Tensor>> {
        let mut by_name: HashMap<&str, &Tensor> = HashMap::new();
        for (name, tensor) in &given {
            let name = name.as_ref();
            require!(by_name.insert(name, tensor).is_none(), Invalid, "the input {name:?} is given twice");
        }
        let found: Vec<_> = self.inputs().iter().map(|info| by_name.remove(info.name.as_str())).collect();
        let missing = self.inputs().iter().zip(&found).filter(|(_, tensor)| tensor.is_none());
        let mut problems: Vec<String> = missing.map(|(info, _)| format!("the input {info} is missing")).collect();
        let unknown = given.iter().map(|(name, _)| name.as_ref()).filter(|name| by_name.contains_key(name));
        problems.extend(unknown.map(|name| format!("the model has no input {name:?}")));
        if !problems.is_empty() {
            return Err(invalid(problems.join("; ")));
        }
        let found: Vec<&Tensor> = found.into_iter().flatten().collect();
        self.inputs().iter().zip(&found).try_for_each(|(info, tensor)| info.check(tensor))?;
        Ok(found)
    }

    fn weights(&self) -> impl Iterator<Item = (Id, Tensor)> {
        let params = self.program.params.iter().zip(self.params.iter().map(|param| Tensor::clone(param)));
        let buffers = self.program.buffers.iter().zip(self.buffers.iter().map(Buffer::get));
        params.chain(buffers).map(|(&(_, id), tensor)| (id, tensor))
    }

    /// Writes the graph as it was loaded, with today's weights in the file's own dtypes. Weights that
    /// [`quantize`](Module::quantize) has packed are written as the floats that they stand for. If the weights pass 1 GiB
    /// they go in a second file, whose name has `.data` added. Each file appears whole or not at all.
    pub fn save_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        self.program.skeleton.save(self.weights().collect(), path.as_ref())
    }
}

/// Makes the new running statistics of each batch norm outputs of the graph, and gives the numbers of their buffers.
fn add_updates(graph: &mut Graph, buffers: &[(String, Id)]) -> Vec<usize> {
    let numbers: HashMap<Id, usize> = buffers.iter().enumerate().map(|(number, &(_, id))| (id, number)).collect();
    let mut updates = Vec::new();
    for node in graph.nodes.iter().filter(|node| &*node.op_type == "BatchNormalization") {
        for (input, &output) in node.inputs.iter().skip(3).zip(node.outputs.iter().skip(1)) {
            if let Some(&number) = input.and_then(|id| numbers.get(&id)) {
                updates.push(number);
                graph.outputs.push(output);
            }
        }
    }
    updates
}

impl Module for OnnxModel {
    fn parts<'a>(&'a self, parts: &mut Parts<'a>) {
        self.program.params.iter().zip(&self.params).for_each(|((name, _), param)| parts.add(name, param));
        self.program.buffers.iter().zip(&self.buffers).for_each(|((name, _), buffer)| parts.add(name, buffer));
        parts.add("", &self.mode);
    }

    /// Every change to the weights goes through here, so this is where what was computed from them is forgotten.
    fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>) {
        self.preludes = Arc::default();
        self.program.params.iter().zip(&mut self.params).for_each(|((name, _), param)| parts.add(name, param));
        self.program.buffers.iter().zip(&mut self.buffers).for_each(|((name, _), buffer)| parts.add(name, buffer));
        parts.add("", &mut self.mode);
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = |infos: &[ValueInfo]| infos.iter().map(ValueInfo::to_string).collect::<Vec<_>>();
        f.debug_struct("OnnxModel")
            .field("inputs", &listed(self.inputs()))
            .field("outputs", &listed(self.outputs()))
            .field("parameters", &self.params.len())
            .finish_non_exhaustive()
    }
}
