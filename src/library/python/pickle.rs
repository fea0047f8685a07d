//! Python's pickle format, of protocols 2 to 5, read as data. A call is written down and never made.
//!
//! Objects live in one list and refer to each other by position. So sharing copies nothing, and neither reading nor
//! dropping recurses, however they nest. Instructions and objects are limited in number.

use std::collections::HashMap;

use crate::Result;
use crate::error::{ensure, error};

/// A tensor takes about 35 instructions and 7 objects.
const MAX_INSTRUCTIONS: usize = 1 << 22;
const MAX_OBJECTS: usize = 1 << 20;

/// `G` is the caller's meaning for the classes and functions that it allows.
#[derive(Clone, Copy)]
pub(super) enum Value<'a, G> {
    None,
    Bool(bool),
    Int(i64),
    /// An integer that does not fit in 64 bits, in little-endian two's complement.
    Long(&'a [u8]),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Global(G),
    /// A position among the pickle's objects.
    Object(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind<G> {
    /// A tuple, a list or a set.
    Sequence,
    /// Its items are keys and values in turn.
    Dict,
    /// Its one item is the id of something that is kept outside the pickle.
    Persistent,
    /// Its first item is the arguments. Any others are keys and values that were set on the result.
    Call(G),
}

pub(super) struct Object<'a, G> {
    pub kind: Kind<G>,
    pub items: Vec<Value<'a, G>>,
    /// What `__setstate__` would be given.
    pub state: Value<'a, G>,
}

pub(super) struct Pickle<'a, G> {
    pub root: Value<'a, G>,
    objects: Vec<Object<'a, G>>,
}

impl<'a, G: Copy + PartialEq> Pickle<'a, G> {
    /// Reads the pickle at the start of `input`, and leaves `input` at what follows. `resolve` is given the module and
    /// the name of each class or function, and the pickle is refused if it knows no meaning for one. If the pickle is
    /// cut off, `input` is left empty.
    pub(super) fn read(input: &mut &'a [u8], resolve: fn(&str, &str) -> Option<G>) -> Result<Self> {
        let mut machine =
            Machine { input, resolve, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new(), objects: Vec::new() };
        let root = machine.run();
        *input = machine.input;
        Ok(Self { root: root?, objects: machine.objects })
    }

    pub(super) fn object(&self, value: Value<'a, G>) -> Option<&Object<'a, G>> {
        if let Value::Object(position) = value { self.objects.get(position) } else { None }
    }

    /// The items of an object, if it is of this kind.
    pub(super) fn items(&self, value: Value<'a, G>, kind: Kind<G>) -> Option<&[Value<'a, G>]> {
        self.object(value).filter(|object| object.kind == kind).map(|object| &object.items[..])
    }

    /// The ids of all that is kept outside the pickle, whether or not the root leads to it.
    pub(super) fn persistent_ids(&self) -> impl Iterator<Item = Value<'a, G>> {
        self.objects.iter().filter(|object| object.kind == Kind::Persistent).map(|object| object.items[0])
    }

    /// The function and the arguments, if the value is the result of a call.
    pub(super) fn call(&self, value: Value<'a, G>) -> Option<(G, &[Value<'a, G>])> {
        let Object { kind: Kind::Call(function), items, .. } = self.object(value)? else { return None };
        Some((*function, self.items(items[0], Kind::Sequence)?))
    }
}

/// The instructions, by their names in Python's `pickletools`.
mod opcode {
    pub(super) const MARK: u8 = b'(';
    pub(super) const EMPTY_TUPLE: u8 = b')';
    pub(super) const STOP: u8 = b'.';
    pub(super) const POP: u8 = b'0';
    pub(super) const POP_MARK: u8 = b'1';
    pub(super) const BINBYTES: u8 = b'B';
    pub(super) const SHORT_BINBYTES: u8 = b'C';
    pub(super) const BINFLOAT: u8 = b'G';
    pub(super) const INT: u8 = b'I';
    pub(super) const BININT: u8 = b'J';
    pub(super) const BININT1: u8 = b'K';
    pub(super) const BININT2: u8 = b'M';
    pub(super) const NONE: u8 = b'N';
    pub(super) const BINPERSID: u8 = b'Q';
    pub(super) const REDUCE: u8 = b'R';
    pub(super) const BINSTRING: u8 = b'T';
    pub(super) const SHORT_BINSTRING: u8 = b'U';
    pub(super) const BINUNICODE: u8 = b'X';
    pub(super) const EMPTY_LIST: u8 = b']';
    pub(super) const APPEND: u8 = b'a';
    pub(super) const BUILD: u8 = b'b';
    pub(super) const GLOBAL: u8 = b'c';
    pub(super) const APPENDS: u8 = b'e';
    pub(super) const BINGET: u8 = b'h';
    pub(super) const INST: u8 = b'i';
    pub(super) const LONG_BINGET: u8 = b'j';
    pub(super) const BINPUT: u8 = b'q';
    pub(super) const LONG_BINPUT: u8 = b'r';
    pub(super) const SETITEM: u8 = b's';
    pub(super) const TUPLE: u8 = b't';
    pub(super) const SETITEMS: u8 = b'u';
    pub(super) const EMPTY_DICT: u8 = b'}';
    pub(super) const PROTO: u8 = 0x80;
    pub(super) const NEWOBJ: u8 = 0x81;
    pub(super) const TUPLE1: u8 = 0x85;
    pub(super) const TUPLE3: u8 = 0x87;
    pub(super) const NEWTRUE: u8 = 0x88;
    pub(super) const NEWFALSE: u8 = 0x89;
    pub(super) const LONG1: u8 = 0x8a;
    pub(super) const SHORT_BINUNICODE: u8 = 0x8c;
    pub(super) const EMPTY_SET: u8 = 0x8f;
    pub(super) const ADDITEMS: u8 = 0x90;
    pub(super) const FROZENSET: u8 = 0x91;
    pub(super) const STACK_GLOBAL: u8 = 0x93;
    pub(super) const MEMOIZE: u8 = 0x94;
    pub(super) const FRAME: u8 = 0x95;
    pub(super) const BYTEARRAY8: u8 = 0x96;
}

/// The longest name of a module, a class or a function.
const MAX_NAME: usize = 1024;

struct Machine<'a, G> {
    input: &'a [u8],
    resolve: fn(&str, &str) -> Option<G>,
    stack: Vec<Value<'a, G>>,
    /// The heights of the stack at which runs of items begin.
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a, G>>,
    objects: Vec<Object<'a, G>>,
}

fn invalid(cause: &str) -> crate::Error {
    error!(File, "its pickle is invalid: {cause}")
}

impl<'a, G: Copy + PartialEq> Machine<'a, G> {
    /// Runs the instructions up to the last, and gives the root.
    fn run(&mut self) -> Result<Value<'a, G>> {
        for _ in 0..MAX_INSTRUCTIONS {
            let [opcode] = self.array()?;
            if opcode == opcode::STOP {
                return self.pop();
            }
            self.step(opcode)?;
            let objects = self.objects.len();
            ensure!(objects <= MAX_OBJECTS, File, "its pickle has more objects than the limit of {MAX_OBJECTS}");
        }
        Err(error!(File, "its pickle has more instructions than the limit of {MAX_INSTRUCTIONS}"))
    }

    fn step(&mut self, code: u8) -> Result<()> {
        use opcode::*;

        match code {
            PROTO => self.take(1).map(drop)?,
            FRAME => self.take(8).map(drop)?,
            MARK => self.marks.push(self.stack.len()),
            POP => self.pop().map(drop)?,
            POP_MARK => self.pop_to_mark().map(drop)?,
            BINPUT | LONG_BINPUT | MEMOIZE => {
                let key =
                    if code == MEMOIZE { self.memo.len() } else { self.number(if code == BINPUT { 1 } else { 4 })? };
                self.memo.insert(key, self.top()?);
            }
            APPEND | APPENDS | ADDITEMS => {
                let items = if code == APPEND { self.pop_several(1)? } else { self.pop_to_mark()? };
                let list = self.target()?;
                ensure!(list.kind == Kind::Sequence, File, "{}", invalid("it appends to what is no list"));
                list.items.extend(items);
            }
            SETITEM | SETITEMS => {
                let items = if code == SETITEM { self.pop_several(2)? } else { self.pop_to_mark()? };
                let dict = self.target()?;
                let fits = matches!(dict.kind, Kind::Dict | Kind::Call(_)) && items.len().is_multiple_of(2);
                ensure!(fits, File, "{}", invalid("it sets an item of what is no dict, or a key with no value"));
                dict.items.extend(items);
            }
            BUILD => {
                let state = self.pop()?;
                self.target()?.state = state;
            }
            _ => {
                let value = self.make(code)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// Runs an instruction that gives a value.
    fn make(&mut self, code: u8) -> Result<Value<'a, G>> {
        use opcode::*;

        let utf8 = |bytes| str::from_utf8(bytes).map(Value::Text).map_err(|_| invalid("a string is not UTF-8"));
        // Python 2 has one type for text and bytes.
        let either = |bytes| str::from_utf8(bytes).map_or(Value::Bytes(bytes), Value::Text);
        Ok(match code {
            NONE => Value::None,
            NEWTRUE | NEWFALSE => Value::Bool(code == NEWTRUE),
            BININT1 => Value::Int(self.number(1)? as i64),
            BININT2 => Value::Int(self.number(2)? as i64),
            BININT => Value::Int(i32::from_le_bytes(self.array()?).into()),
            INT => Value::Int(self.line()?.parse().map_err(|_| invalid("an integer is malformed"))?),
            LONG1 => long(self.counted(1)?),
            BINFLOAT => Value::Float(f64::from_be_bytes(self.array()?)),
            SHORT_BINUNICODE => utf8(self.counted(1)?)?,
            BINUNICODE => utf8(self.counted(4)?)?,
            SHORT_BINSTRING => either(self.counted(1)?),
            BINSTRING => either(self.counted(4)?),
            SHORT_BINBYTES => Value::Bytes(self.counted(1)?),
            BINBYTES => Value::Bytes(self.counted(4)?),
            BYTEARRAY8 => Value::Bytes(self.counted(8)?),
            BINGET | LONG_BINGET => {
                let key = self.number(if code == BINGET { 1 } else { 4 })?;
                *self.memo.get(&key).ok_or_else(|| invalid("it refers to a value that it never made"))?
            }
            EMPTY_TUPLE | EMPTY_LIST | EMPTY_SET => self.add(Kind::Sequence, Vec::new()),
            EMPTY_DICT => self.add(Kind::Dict, Vec::new()),
            TUPLE | FROZENSET => self.pop_to_mark().map(|items| self.add(Kind::Sequence, items))?,
            TUPLE1..=TUPLE3 => {
                self.pop_several(usize::from(code - TUPLE1) + 1).map(|items| self.add(Kind::Sequence, items))?
            }
            BINPERSID => self.pop_several(1).map(|id| self.add(Kind::Persistent, id))?,
            GLOBAL | INST => {
                let module = self.line()?;
                let global = self.line().and_then(|name| self.global(module, name))?;
                ensure!(code == GLOBAL, File, "{}", invalid("it makes an instance of a Python 2 class"));
                global
            }
            STACK_GLOBAL => match self.pop_several(2)?[..] {
                [Value::Text(module), Value::Text(name)] if module.len().max(name.len()) <= MAX_NAME => {
                    self.global(module, name)?
                }
                _ => return Err(invalid("a function's name is not a short string")),
            },
            REDUCE | NEWOBJ => match self.pop_several(2)?[..] {
                [Value::Global(function), arguments] => self.add(Kind::Call(function), vec![arguments]),
                _ => return Err(invalid("it calls what is no function")),
            },
            _ => {
                return Err(error!(
                    File,
                    "its pickle has the instruction {code:#04x}, which tensors and plain data do not need"
                ));
            }
        })
    }

    fn global(&self, module: &str, name: &str) -> Result<Value<'a, G>> {
        (self.resolve)(module, name).map(Value::Global).ok_or_else(|| {
            let path = format!("{module}.{name}");
            error!(
                File,
                "its pickle needs {path:?}, which is neither a dense tensor nor plain data. A pickle's code is never \
                 run; save only the model's `state_dict()`"
            )
        })
    }

    fn add(&mut self, kind: Kind<G>, items: Vec<Value<'a, G>>) -> Value<'a, G> {
        self.objects.push(Object { kind, items, state: Value::None });
        Value::Object(self.objects.len() - 1)
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.input.split_off(..len).ok_or_else(|| {
            self.input = &[];
            error!(File, "the file is cut off: it ends within its pickle")
        })
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(bytemuck::pod_read_unaligned)
    }

    /// An unsigned little-endian number of so many bytes.
    fn number(&mut self, width: usize) -> Result<usize> {
        let number = self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(number.try_into().unwrap_or(usize::MAX))
    }

    /// Bytes that follow their count, which has `width` bytes itself.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        self.number(width).and_then(|len| self.take(len))
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.input.iter().take(MAX_NAME).take_while(|&&byte| byte != b'\n').count();
        let line = self.take(len)?;
        ensure!(self.take(1)? == b"\n", File, "{}", invalid("a name is too long"));
        str::from_utf8(line).map_err(|_| invalid("a name is not UTF-8"))
    }

    fn top(&self) -> Result<Value<'a, G>> {
        self.stack.last().copied().ok_or_else(|| invalid("it takes more values than it has made"))
    }

    /// The object on top of the stack, which an instruction changes.
    fn target(&mut self) -> Result<&mut Object<'a, G>> {
        match self.top()? {
            Value::Object(position) => Ok(&mut self.objects[position]),
            _ => Err(invalid("it changes what is no object")),
        }
    }

    fn pop(&mut self) -> Result<Value<'a, G>> {
        self.pop_several(1).map(|values| values[0])
    }

    fn pop_several(&mut self, count: usize) -> Result<Vec<Value<'a, G>>> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let height = self.stack.len().checked_sub(count).filter(|&height| height >= floor);
        let height = height.ok_or_else(|| invalid("it takes more values than it has made"))?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value<'a, G>>> {
        let height = self.marks.pop().ok_or_else(|| invalid("it ends a run of items that it never began"))?;
        self.pop_several(self.stack.len() - height)
    }
}

/// An integer from little-endian two's complement.
fn long<G>(bytes: &[u8]) -> Value<'_, G> {
    if bytes.len() > 8 {
        return Value::Long(bytes);
    }
    let is_negative = bytes.last().is_some_and(|byte| byte & 0x80 != 0);
    let mut word = [if is_negative { 0xff } else { 0 }; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(word))
}
