//! What the pickle of `torch.save` means: tensors by their dotted paths, and the plain data beside them.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::globals::{Global, TorchType};
use super::numpy::{self, Array};
use super::pickle::{self, Kind};
use crate::Result;
use crate::error::{ensure, error};
use crate::library::header::about;
use crate::library::stored::Stored;
use crate::ops::MAX_RANK;

const MAX_NESTING: usize = 64;
/// The most values and bytes of text. What is shared counts each time, so that a small pickle cannot unfold for ever.
const MAX_VALUES: usize = 1 << 20;
const MAX_TEXT: usize = 64 << 20;
/// PyTorch's keys are numbers of up to 20 digits.
const MAX_STORAGE_KEY: usize = 256;

pub(super) type Pickle<'a> = pickle::Pickle<'a, Global>;
pub(super) type Value<'a> = pickle::Value<'a, Global>;

pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub dtype: &'static TorchType,
    pub elements: usize,
    /// Before PyTorch 0.4, a storage could itself be a view of another, from this element on.
    pub offset: usize,
}

/// A tensor, in elements of its own dtype.
pub(super) struct View<'a> {
    pub storage: Storage<'a>,
    pub dtype: &'static TorchType,
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

pub(super) enum Tensor<'a> {
    View(View<'a>),
    /// A NumPy array, which has its elements with it.
    Array(Box<Stored>),
}

#[derive(Default)]
pub(super) struct State<'a> {
    pub tensors: Vec<(String, Tensor<'a>)>,
    /// The largest parts that have no tensor in them.
    pub plain: BTreeMap<String, Json>,
}

/// A pickle that is one bare tensor, or one plain value, calls it `stem`.
pub(super) fn read<'a>(pickle: &Pickle<'a>, stem: &str) -> Result<State<'a>> {
    let mut walk = Walk { pickle, state: State::default(), path: Vec::new(), stem, values: 0, text: 0 };
    match walk.visit(pickle.root, 0)? {
        Some(Json::Object(entries)) => walk.state.plain.extend(entries),
        other => walk.state.plain.extend(other.map(|value| (stem.into(), value))),
    }
    Ok(walk.state)
}

fn size(value: Value) -> Option<usize> {
    if let Value::Int(number) = value { number.try_into().ok() } else { None }
}

/// A shape, or strides.
pub(super) fn sizes<'a>(pickle: &Pickle<'a>, list: Value<'a>) -> Option<Vec<usize>> {
    let items = pickle.items(list, Kind::Sequence).filter(|items| items.len() <= MAX_RANK)?;
    items.iter().map(|item| size(*item)).collect()
}

pub(super) fn storage_key(value: Value<'_>) -> Option<&str> {
    if let Value::Text(key) = value { Some(key).filter(|key| key.len() <= MAX_STORAGE_KEY) } else { None }
}

/// The storage that a persistent id stands for.
pub(super) fn storage<'a>(pickle: &Pickle<'a>, id: Value<'a>) -> Option<Storage<'a>> {
    let [Value::Text("storage"), Value::Global(Global::Storage(dtype)), key, _device, elements, view @ ..] =
        pickle.items(id, Kind::Sequence)?
    else {
        return None;
    };
    let offset = match view {
        [] | [Value::None] => 0,
        [view] => size(*pickle.items(*view, Kind::Sequence)?.get(1)?)?,
        _ => return None,
    };
    Some(Storage { key: storage_key(*key)?, dtype, elements: size(*elements)?, offset })
}

struct Walk<'a, 'b> {
    pickle: &'b Pickle<'a>,
    state: State<'a>,
    path: Vec<String>,
    stem: &'b str,
    values: usize,
    text: usize,
}

impl<'a, 'b> Walk<'a, 'b> {
    /// Notes the tensors in a value. Gives the value as JSON if it has none.
    fn visit(&mut self, value: Value<'a>, depth: usize) -> Result<Option<Json>> {
        ensure!(depth <= MAX_NESTING, File, "its pickle is nested deeper than the limit of {MAX_NESTING}");
        self.values += 1;
        ensure!(self.values <= MAX_VALUES, File, "its pickle unfolds to more values than the limit of {MAX_VALUES}");
        Ok(Some(match value {
            Value::None => Json::Null,
            Value::Bool(truth) => truth.into(),
            Value::Int(number) => number.into(),
            Value::Long(bytes) => self.spend(2 * bytes.len()).map(|()| long(bytes))?,
            Value::Float(number) => float(number),
            Value::Text(text) => self.spend(text.len()).map(|()| text.into())?,
            Value::Bytes(bytes) => self.spend(bytes.len()).map(|()| latin1(bytes).into())?,
            Value::Global(Global::DType(dtype)) => format!("torch.{}", dtype.attribute).into(),
            Value::Global(_) => return Err(self.refusal("a class or a function")),
            Value::Object(_) => {
                let object = self.pickle.object(value).expect("the pickle made it");
                return match object.kind {
                    Kind::Sequence => self.sequence(&object.items, depth),
                    Kind::Dict => self.dict(object.items.chunks(2), depth),
                    Kind::Persistent => Err(self.refusal("a bare storage")),
                    Kind::Call(Global::NumpyReconstruct | Global::NumpyFromBuffer) => self.array(value),
                    Kind::Call(_) => {
                        let (function, arguments) = self.pickle.call(value).ok_or_else(|| self.refusal("malformed"))?;
                        self.call(function, arguments, &object.items[1..], depth)
                    }
                };
            }
        }))
    }

    /// `entries` are the keys and values that were set on the call's result.
    fn call(
        &mut self,
        function: Global,
        arguments: &[Value<'a>],
        entries: &'b [Value<'a>],
        depth: usize,
    ) -> Result<Option<Json>> {
        let pickle = self.pickle;
        match (function, arguments) {
            (Global::RebuildTensor | Global::RebuildTypedTensor, _) => self.tensor(function, arguments),
            (Global::RebuildWithAttributes, [Value::Global(inner), Value::Global(Global::TensorClass), given, _]) => {
                self.tensor(*inner, pickle.items(*given, Kind::Sequence).unwrap_or_default())
            }
            (Global::Dict | Global::DefaultDict, []) | (Global::DefaultDict, [Value::Global(_)]) => {
                self.dict(entries.chunks(2), depth)
            }
            (Global::Dict, [initial]) => {
                // A `Counter` is given a dict, and Python 2's `OrderedDict` a list of pairs.
                let pairs = pickle.items(*initial, Kind::Sequence).unwrap_or_default();
                let pairs = pairs.iter().map(|pair| pickle.items(*pair, Kind::Sequence).unwrap_or_default());
                let given = pickle.items(*initial, Kind::Dict).unwrap_or_default();
                self.dict(given.chunks(2).chain(pairs).chain(entries.chunks(2)), depth)
            }
            (Global::Collection, []) => Ok(Some(Json::Array(Vec::new()))),
            (Global::RebuildWrapped | Global::Collection | Global::Encode, [inner, ..]) => {
                self.visit(*inner, depth + 1)
            }
            (Global::Complex, [Value::Float(_), Value::Float(_)]) => self.sequence(arguments, depth),
            (Global::Device, [kind @ Value::Text(_)]) => self.visit(*kind, depth + 1),
            (Global::Device, [Value::Text(kind), Value::Int(index)]) => {
                self.spend(kind.len()).map(|()| Some(format!("{kind}:{index}").into()))
            }
            (Global::NumpyScalar, [dtype, bytes]) => numpy::scalar(pickle, *dtype, *bytes)
                .map(Some)
                .ok_or_else(|| self.refusal("a NumPy scalar of no plain type")),
            _ => Err(self.refusal("a call of a kind that `torch.save` does not write")),
        }
    }

    fn sequence(&mut self, items: &[Value<'a>], depth: usize) -> Result<Option<Json>> {
        let before = self.state.tensors.len();
        let mut children = Vec::new();
        for (number, item) in items.iter().enumerate() {
            children.push(self.child(number.to_string(), *item, depth)?.1);
        }
        if self.state.tensors.len() == before {
            return Ok(Some(children.into_iter().flatten().collect()));
        }
        self.keep_plain(children.into_iter().enumerate().map(|(number, child)| (number.to_string(), child)))
    }

    fn dict(&mut self, pairs: impl Iterator<Item = &'b [Value<'a>]>, depth: usize) -> Result<Option<Json>> {
        let before = self.state.tensors.len();
        let mut children = Vec::new();
        for pair in pairs {
            let [key, value] = pair else { return Err(self.refusal("a malformed dict")) };
            let key = match self.visit(*key, depth + 1)?.ok_or_else(|| self.refusal("a dict with tensors for keys"))? {
                Json::String(text) => text,
                // Text in a key's key is quoted again at each level, so what is written out counts too.
                other => {
                    let text = other.to_string();
                    self.spend(text.len())?;
                    text
                }
            };
            children.push(self.child(key, *value, depth)?);
        }
        if self.state.tensors.len() == before {
            return Ok(Some(children.into_iter().filter_map(|(key, child)| Some((key, child?))).collect()));
        }
        self.keep_plain(children.into_iter())
    }

    /// Visits an item under its key, and gives the key back.
    fn child(&mut self, key: String, value: Value<'a>, depth: usize) -> Result<(String, Option<Json>)> {
        self.path.push(key);
        let child = self.visit(value, depth + 1)?;
        Ok((self.path.pop().unwrap_or_default(), child))
    }

    /// Notes the plain items of a container that has tensors too.
    fn keep_plain(&mut self, children: impl Iterator<Item = (String, Option<Json>)>) -> Result<Option<Json>> {
        for (key, child) in children.filter_map(|(key, child)| Some((key, child?))) {
            self.path.push(key);
            let name = self.name();
            self.path.pop();
            self.spend(name.len())?;
            self.state.plain.insert(name, child);
        }
        Ok(None)
    }

    fn tensor(&mut self, function: Global, arguments: &[Value<'a>]) -> Result<Option<Json>> {
        let (dtype, flags) = match (function, arguments.get(6..).unwrap_or_default()) {
            (Global::RebuildTensor, flags) => (None, flags),
            (Global::RebuildTypedTensor, [Value::Global(Global::DType(dtype)), flags @ ..]) => (Some(*dtype), flags),
            _ => return Err(self.refusal("a malformed tensor")),
        };
        let flags = flags.first().and_then(|flags| self.pickle.items(*flags, Kind::Dict)).unwrap_or_default();
        if flags.chunks(2).take(4).any(|flag| matches!(flag, [Value::Text("neg"), Value::Bool(true)])) {
            return Err(self.refusal("a view that is negated lazily; save its `resolve_neg()`"));
        }
        let malformed = || self.refusal(&format!("a malformed tensor, or one of more than {MAX_RANK} dimensions"));
        let view = view(self.pickle, arguments, dtype).ok_or_else(malformed)?;
        self.keep_tensor(Tensor::View(view))
    }

    fn array(&mut self, call: Value<'a>) -> Result<Option<Json>> {
        let array = Array::of(self.pickle, call);
        let array = array.ok_or_else(|| self.refusal("a NumPy array of Python objects, or a malformed one"))?;
        self.spend(array.data.len())?;
        let stored = array.hold().map_err(|cause| about(&self.name(), &cause))?;
        self.keep_tensor(Tensor::Array(stored.into()))
    }

    fn keep_tensor(&mut self, tensor: Tensor<'a>) -> Result<Option<Json>> {
        let name = self.name();
        self.spend(name.len())?;
        self.state.tensors.push((name, tensor));
        Ok(None)
    }

    fn name(&self) -> String {
        if self.path.is_empty() { self.stem.into() } else { self.path.join(".") }
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.text += bytes;
        ensure!(
            self.text <= MAX_TEXT,
            File,
            "its pickle unfolds to more text than the limit of {} MiB, in which NumPy arrays count",
            MAX_TEXT >> 20
        );
        Ok(())
    }

    fn refusal(&self, what: &str) -> crate::Error {
        error!(File, "{:?} cannot be read: it is {what}", self.name())
    }
}

fn view<'a>(pickle: &Pickle<'a>, arguments: &[Value<'a>], dtype: Option<&'static TorchType>) -> Option<View<'a>> {
    let [id, offset, shape, strides] = *arguments.first_chunk()?;
    let storage = storage(pickle, pickle.items(id, Kind::Persistent)?[0])?;
    let strides = sizes(pickle, strides)?;
    let sizes = sizes(pickle, shape).filter(|sizes| sizes.len() == strides.len())?;
    Some(View { dtype: dtype.unwrap_or(storage.dtype), storage, sizes, strides, offset: size(offset)? })
}

/// JSON has no number for what is not finite, so that becomes text.
pub(super) fn float(number: f64) -> Json {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

/// An integer beyond `i64`: a seed, which fits in `u64`, or else its two's complement as hexadecimal text.
fn long(bytes: &[u8]) -> Json {
    match bytes.split_first_chunk() {
        Some((low, [0])) => u64::from_le_bytes(*low).into(),
        _ => bytes.iter().rev().fold("0x".to_owned(), |text, byte| text + &format!("{byte:02x}")).into(),
    }
}

fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}
