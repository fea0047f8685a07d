//! Listing what a module holds, under dotted names such as `blocks.0.weight`.

use std::collections::BTreeSet;

use super::{Buffer, Mode, Module, Param};

/// The parameters and buffers of a module, as [`Module::parts`] lists them.
#[derive(Debug)]
pub struct Parts<'a> {
    path: String,
    pub(super) params: Vec<(String, &'a Param)>,
    pub(super) buffers: Vec<(String, &'a Buffer)>,
}

/// The same for changing them, as [`Module::parts_mut`] lists them.
#[derive(Debug)]
pub struct PartsMut<'a> {
    path: String,
    pub(crate) params: Vec<(String, &'a mut Param)>,
    pub(super) buffers: Vec<(String, &'a Buffer)>,
    pub(super) modes: Vec<&'a mut Mode>,
}

/// Appends a name, and returns the length to cut the path back to.
fn descend(path: &mut String, name: &str) -> usize {
    let len = path.len();
    if len > 0 && !name.is_empty() {
        path.push('.');
    }
    path.push_str(name.trim_start_matches("r#"));
    len
}

impl<'a> Parts<'a> {
    pub(super) fn of(module: &'a (impl Module + ?Sized)) -> Self {
        let mut parts = Self { path: String::new(), params: Vec::new(), buffers: Vec::new() };
        module.parts(&mut parts);
        parts.params.iter().for_each(|(name, param)| param.learn(name));
        parts
    }

    /// Lists a field under a name.
    pub fn add(&mut self, name: &str, field: &'a (impl Module + ?Sized)) {
        let len = descend(&mut self.path, name);
        field.parts(self);
        self.path.truncate(len);
    }
}

impl<'a> PartsMut<'a> {
    /// Those of the parameters and of the buffers.
    pub(super) fn names(&self) -> BTreeSet<&String> {
        self.params.iter().map(|(name, _)| name).chain(self.buffers.iter().map(|(name, _)| name)).collect()
    }

    pub(crate) fn of(module: &'a mut (impl Module + ?Sized)) -> Self {
        let mut parts = Self { path: String::new(), params: Vec::new(), buffers: Vec::new(), modes: Vec::new() };
        module.parts_mut(&mut parts);
        parts.params.iter().for_each(|(name, param)| param.learn(name));
        parts
    }

    /// Lists a field under a name.
    pub fn add(&mut self, name: &str, field: &'a mut (impl Module + ?Sized)) {
        let len = descend(&mut self.path, name);
        field.parts_mut(self);
        self.path.truncate(len);
    }
}

/// Implements [`Module`](crate::nn::Module) for a struct, given the fields that hold layers, parameters, buffers or
/// a [`Mode`](crate::nn::Mode). Options, boxes, arrays, vectors and tuples of those will do too. A field that is left out is
/// not trained, moved or saved, and training warns of it. A tuple struct lists its fields by number: `module!(Pair { 0,
/// 1 })`.
///
/// ```
/// use consort::nn::{Linear, Module};
///
/// #[derive(Clone)]
/// struct Stack<L> {
///     layers: Vec<L>,
///     head: Linear,
///     temperature: f32,
/// }
/// consort::module!(Stack<L> { layers, head });
///
/// let layer = || Linear::new(2, 2, consort::Device::default()).without_bias();
/// let model = Stack { layers: vec![layer()], head: layer(), temperature: 1.0 };
/// assert!(model.parameters().iter().map(|(name, _)| name).eq(["layers.0.weight", "head.weight"]));
/// ```
#[macro_export]
macro_rules! module {
    ($type:ident $(<$($generic:ident),+>)? { $($field:tt),* $(,)? }) => {
        impl$(<$($generic: $crate::nn::Module),+>)? $crate::nn::Module for $type$(<$($generic),+>)? {
            fn parts<'a>(&'a self, _parts: &mut $crate::nn::Parts<'a>) {
                $(_parts.add(stringify!($field), &self.$field);)*
            }

            fn parts_mut<'a>(&'a mut self, _parts: &mut $crate::nn::PartsMut<'a>) {
                $(_parts.add(stringify!($field), &mut self.$field);)*
            }
        }
    };
}

macro_rules! modules {
    ($([$($generics:tt)*] $type:ty: |$this:ident, $parts:ident| $shared:expr, $exclusive:expr;)*) => {$(
        impl<$($generics)*> Module for $type {
            fn parts<'a>(&'a self, $parts: &mut Parts<'a>) {
                let $this = self;
                $shared
            }

            fn parts_mut<'a>(&'a mut self, $parts: &mut PartsMut<'a>) {
                let $this = self;
                $exclusive
            }
        }
    )*};
}

modules! {
    [] Param: |param, parts|
        parts.params.push((parts.path.clone(), param)),
        parts.params.push((parts.path.clone(), param));
    [] Buffer: |buffer, parts|
        parts.buffers.push((parts.path.clone(), buffer)),
        parts.buffers.push((parts.path.clone(), buffer));
    [] Mode: |_mode, _parts| (), _parts.modes.push(_mode);
    [M: Module] Option<M>: |option, parts|
        option.iter().for_each(|m| m.parts(parts)),
        option.iter_mut().for_each(|m| m.parts_mut(parts));
    [M: Module + ?Sized] Box<M>: |boxed, parts| M::parts(boxed, parts), M::parts_mut(boxed, parts);
    [M: Module] Vec<M>: |list, parts| list[..].parts(parts), list[..].parts_mut(parts);
    [M: Module, const N: usize] [M; N]: |list, parts| list[..].parts(parts), list[..].parts_mut(parts);
    [M: Module] [M]: |list, parts|
        list.iter().enumerate().for_each(|(number, m)| parts.add(&number.to_string(), m)),
        list.iter_mut().enumerate().for_each(|(number, m)| parts.add(&number.to_string(), m));
}

macro_rules! tuples {
    ($(($($member:ident $number:tt),*))*) => {
        modules! {$(
            [$($member: Module),*] ($($member,)*): |tuple, parts|
                { $(parts.add(stringify!($number), &tuple.$number);)* },
                { $(parts.add(stringify!($number), &mut tuple.$number);)* };
        )*}
    };
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
