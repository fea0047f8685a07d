//! Layers whose names depend on the architecture.

use std::ops::{Deref, DerefMut};

use crate::nn::{Module, Parts, PartsMut};

/// A layer that lists its parameters under a name of its own, which may have dots.
#[derive(Clone, Debug)]
pub(in crate::models) struct Named<L> {
    pub name: &'static str,
    layer: L,
}

impl<L> Named<L> {
    pub(in crate::models) fn new(name: &'static str, layer: L) -> Self {
        Self { name, layer }
    }
}

impl<L> Deref for Named<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.layer
    }
}

impl<L> DerefMut for Named<L> {
    fn deref_mut(&mut self) -> &mut L {
        &mut self.layer
    }
}

impl<L: Module> Module for Named<L> {
    fn parts<'a>(&'a self, parts: &mut Parts<'a>) {
        parts.add(self.name, &self.layer);
    }

    fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>) {
        parts.add(self.name, &mut self.layer);
    }
}

/// As [`module!`](crate::module), but the names of the fields or variants are left out of the parameters' names.
macro_rules! flat_module {
    ($type:ident { $($field:ident),+ }) => {
        impl $crate::nn::Module for $type {
            fn parts<'a>(&'a self, parts: &mut $crate::nn::Parts<'a>) {
                $(parts.add("", &self.$field);)+
            }

            fn parts_mut<'a>(&'a mut self, parts: &mut $crate::nn::PartsMut<'a>) {
                $(parts.add("", &mut self.$field);)+
            }
        }
    };
    ($type:ident: $($variant:ident)|+) => {
        impl $crate::nn::Module for $type {
            fn parts<'a>(&'a self, parts: &mut $crate::nn::Parts<'a>) {
                match self {
                    $(Self::$variant(layer) => parts.add("", layer),)+
                }
            }

            fn parts_mut<'a>(&'a mut self, parts: &mut $crate::nn::PartsMut<'a>) {
                match self {
                    $(Self::$variant(layer) => parts.add("", layer),)+
                }
            }
        }
    };
}

pub(in crate::models) use flat_module;
