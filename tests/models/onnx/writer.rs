//! Writes small ONNX files, field by field, with no help from the code that reads them.

use consort::onnx::OnnxModel;

use crate::fixtures::CPU;

pub(super) const FLOAT: i64 = 1;
pub(super) const UINT8: i64 = 2;
pub(super) const INT32: i64 = 6;
pub(super) const INT64: i64 = 7;
pub(super) const BOOL: i64 = 9;
pub(super) const DOUBLE: i64 = 11;
pub(super) const INT4: i64 = 22;

#[derive(Clone, Default)]
pub(super) struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub(super) fn number(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub(super) fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    pub(super) fn each(self, field: u64, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    /// Adds an attribute to a node.
    fn attribute(self, name: &str, kind: i64, value: Message) -> Self {
        self.bytes(5, value.bytes(1, name).number(20, kind))
    }

    pub(super) fn int(self, name: &str, value: i64) -> Self {
        self.attribute(name, 2, Self::default().number(3, value))
    }

    pub(super) fn ints(self, name: &str, values: &[i64]) -> Self {
        self.attribute(name, 7, values.iter().fold(Self::default(), |list, &value| list.number(8, value)))
    }

    pub(super) fn text(self, name: &str, value: &str) -> Self {
        self.attribute(name, 3, Self::default().bytes(4, value))
    }

    pub(super) fn value(self, tensor: Message) -> Self {
        self.attribute("value", 4, Self::default().bytes(5, tensor))
    }

    pub(super) fn subgraph(self, name: &str, graph: Message) -> Self {
        self.attribute(name, 5, Self::default().bytes(6, graph))
    }
}

/// From text such as `sum = Add a b`. The node is named `make_sum`, and `_` is an input that is left out.
pub(super) fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let operator = words.next().unwrap();
    let (domain, op_type) = operator.rsplit_once('.').unwrap_or(("", operator));
    let node = Message::default().each(1, words.map(|word| word.trim_matches('_'))).each(2, outputs.split(' '));
    node.bytes(3, format!("make_{outputs}")).bytes(4, op_type).bytes(7, domain)
}

/// A tensor that has no values yet.
pub(super) fn header(name: &str, element: i64, shape: &[i64]) -> Message {
    shape.iter().fold(Message::default(), |tensor, &size| tensor.number(1, size)).number(2, element).bytes(8, name)
}

pub(super) fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    header(name, FLOAT, shape).bytes(9, values.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>())
}

/// Its values are a packed list, and not raw bytes.
pub(super) fn integers(name: &str, shape: &[i64], values: &[i64]) -> Message {
    header(name, INT64, shape).bytes(7, values.iter().fold(Message::default(), |list, &x| list.varint(x as u64)))
}

pub(super) fn graph(
    inputs: &[(&str, i64)],
    nodes: &[Message],
    tensors: &[Message],
    outputs: &[(&str, i64)],
) -> Message {
    let info = |&(name, element): &(&str, i64)| {
        Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, Message::default().number(1, element)))
    };
    Message::default()
        .each(1, nodes)
        .each(5, tensors)
        .each(11, inputs.iter().map(info))
        .each(12, outputs.iter().map(info))
}

pub(super) fn model(graph: Message, opset: i64) -> Message {
    Message::default().number(1, 9).bytes(7, graph).bytes(8, Message::default().number(2, opset))
}

pub(super) fn load(model: impl AsRef<[u8]>) -> consort::Result<OnnxModel> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("model.onnx"), model).unwrap();
    OnnxModel::from_pretrained(folder.path(), CPU)
}

/// A model from `x` to `y`, both floats.
pub(super) fn function(nodes: &[Message], tensors: &[Message]) -> consort::Result<OnnxModel> {
    load(model(graph(&[("x", FLOAT)], nodes, tensors, &[("y", FLOAT)]), 18))
}
