//! A small language for kernels, in which ordinary Rust code runs once to write cubecl's intermediate form.
//!
//! Arithmetic on a [`Value`] appends an instruction. Rust's own `if` and `for` are resolved while the kernel is
//! written; [`when`], [`fold`] and [`iterate`] run on the device. Integers wrap.

use std::cell::RefCell;

use cubecl::ir::{
    Arithmetic, BinaryOperator, Bitwise, Branch, Comparison, ConstantValue, ElemType, FloatKind, FmaOperator, If,
    IfElse, IndexAssignOperator, IndexOperator, Instruction, IntKind, Loop, Operation, Operator, RangeLoop, Scope,
    Select, StorageType, Synchronization, Type, UIntKind, UnaryOperator, Variable, VectorInitOperator,
};

pub(super) const fn scalar(element: ElemType) -> Type {
    Type::Scalar(StorageType::Scalar(element))
}

pub(super) const BOOL: Type = scalar(ElemType::Bool);
pub(super) const F32: Type = scalar(ElemType::Float(FloatKind::F32));
pub(super) const I32: Type = scalar(ElemType::Int(IntKind::I32));
pub(super) const I64: Type = scalar(ElemType::Int(IntKind::I64));
pub(super) const U32: Type = scalar(ElemType::UInt(UIntKind::U32));
pub(super) const U64: Type = scalar(ElemType::UInt(UIntKind::U64));

thread_local! {
    /// The blocks that are being written, innermost last.
    static BLOCKS: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

fn current<T>(edit: impl FnOnce(&mut Scope) -> T) -> T {
    BLOCKS.with_borrow_mut(|blocks| edit(blocks.last_mut().expect("a kernel is being written")))
}

fn block(scope: Scope, body: impl FnOnce()) -> Scope {
    BLOCKS.with_borrow_mut(|blocks| blocks.push(scope));
    body();
    BLOCKS.with_borrow_mut(Vec::pop).expect("it was pushed above")
}

/// The instructions that `body` appends.
pub(super) fn write(body: impl FnOnce()) -> Scope {
    block(Scope::root(false), body)
}

pub(super) fn emit(ty: Type, operation: impl Into<Operation>) -> Value {
    current(|scope| {
        let result = *scope.create_local(ty);
        scope.register(Instruction::new(operation, result));
        Value(result)
    })
}

/// A number, a condition, a short vector or an array.
#[derive(Clone, Copy)]
pub(super) struct Value(pub Variable);

/// A value, or a literal that takes the type of the value beside it.
pub(super) trait Operand: Copy {
    fn typed(self, ty: Type) -> Value;
}

impl Operand for Value {
    fn typed(self, ty: Type) -> Value {
        assert_eq!(self.ty(), ty, "operands have one type");
        self
    }
}

macro_rules! literals {
    ($($type:ty),*) => {$(
        impl Operand for $type {
            fn typed(self, ty: Type) -> Value {
                Value(Variable::constant(ConstantValue::Int(self as i64), ty))
            }
        }
    )*};
}

literals!(i32, u32, i64, usize);

impl Operand for f32 {
    fn typed(self, ty: Type) -> Value {
        if self.is_finite() {
            Value(Variable::constant(ConstantValue::Float(self.into()), ty))
        } else {
            // WGSL has no literal for these.
            self.to_bits().typed(U32).bits_as(F32)
        }
    }
}

macro_rules! methods {
    (unary: $($name:ident $operation:ident),*) => {$(
        pub(super) fn $name(self) -> Self {
            emit(self.ty(), Arithmetic::$operation(UnaryOperator { input: self.0 }))
        }
    )*};
    (comparisons: $($name:ident $operation:ident),*) => {$(
        pub(super) fn $name(self, other: impl Operand) -> Self {
            emit(BOOL, Comparison::$operation(self.with(other)))
        }
    )*};
}

impl Value {
    // Devices differ in what these make of NaN and the infinities; `math` has the forms that do not.
    methods!(unary: abs Abs, floor Floor, ceil Ceil, round Round, sqrt Sqrt, raw_exp Exp);
    methods!(comparisons: eq Equal, lt Lower, le LowerEqual, gt Greater, ge GreaterEqual);

    pub(super) fn ty(self) -> Type {
        self.0.ty
    }

    fn with(self, other: impl Operand) -> BinaryOperator {
        BinaryOperator { lhs: self.0, rhs: other.typed(self.ty()).0 }
    }

    pub(super) fn min(self, other: impl Operand) -> Self {
        emit(self.ty(), Arithmetic::Min(self.with(other)))
    }

    pub(super) fn max(self, other: impl Operand) -> Self {
        emit(self.ty(), Arithmetic::Max(self.with(other)))
    }

    pub(super) fn mul_add(self, factor: Self, addend: Self) -> Self {
        emit(self.ty(), Arithmetic::Fma(FmaOperator { a: self.0, b: factor.0, c: addend.0 }))
    }

    pub(super) fn cast(self, ty: Type) -> Self {
        if ty == self.ty() { self } else { emit(ty, Operator::Cast(UnaryOperator { input: self.0 })) }
    }

    pub(super) fn bits_as(self, ty: Type) -> Self {
        // CUDA C++ reinterprets only variables.
        let input = if self.0.as_const().is_some() { emit(self.ty(), Operation::Copy(self.0)) } else { self };
        emit(ty, Operator::Reinterpret(UnaryOperator { input: input.0 }))
    }

    /// The same bits, as an unsigned integer.
    pub(super) fn unsigned(self) -> Self {
        self.cast(if self.ty().size() == 8 { U64 } else { U32 })
    }

    /// This value, or `other` where `condition` holds.
    pub(super) fn unless(self, condition: Self, other: impl Operand) -> Self {
        emit(self.ty(), Operator::Select(Select { cond: condition.0, then: other.typed(self.ty()).0, or_else: self.0 }))
    }

    /// Signed overflow is undefined in CUDA C++, so signed integers are added and multiplied as unsigned ones.
    fn wrapping(self, operation: fn(BinaryOperator) -> Arithmetic, other: impl Operand) -> Self {
        let (a, b) = (self, other.typed(self.ty()));
        let (a, b) = if self.ty().is_signed_int() { (a.unsigned(), b.unsigned()) } else { (a, b) };
        emit(a.ty(), operation(a.with(b))).cast(self.ty())
    }

    fn bitwise(
        self,
        logical: fn(BinaryOperator) -> Operator,
        bits: fn(BinaryOperator) -> Bitwise,
        other: Self,
    ) -> Self {
        if self.ty() == BOOL { emit(BOOL, logical(self.with(other))) } else { emit(self.ty(), bits(self.with(other))) }
    }

    pub(super) fn vector(lanes: &[Self]) -> Self {
        let inputs = lanes.iter().map(|lane| lane.0).collect();
        emit(lanes[0].ty().with_vector_size(lanes.len()), Operator::InitVector(VectorInitOperator { inputs }))
    }

    /// An element of this array, or a lane of this vector.
    pub(super) fn at(self, index: impl Operand) -> Self {
        let ty = if self.0.is_array() { self.ty() } else { Type::new(self.ty().storage_type()) };
        let index = IndexOperator { list: self.0, index: index.typed(U32).0, vector_size: 0, unroll_factor: 1 };
        emit(ty, Operator::Index(index))
    }

    pub(super) fn put(self, index: Self, value: Self) {
        let assignment = IndexAssignOperator { index: index.0, value: value.0, vector_size: 0, unroll_factor: 1 };
        current(|scope| scope.register(Instruction::new(Operator::IndexAssign(assignment), self.0)));
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident |$a:ident, $b:ident| $body:expr;)*) => {$(
        impl<T: Operand> std::ops::$trait<T> for Value {
            type Output = Self;
            fn $method(self, $b: T) -> Self {
                let $a = self;
                $body
            }
        }

        impl std::ops::$trait<Value> for f32 {
            type Output = Value;
            fn $method(self, other: Value) -> Value {
                std::ops::$trait::$method(self.typed(F32), other)
            }
        }
    )*};
}

operators! {
    Add add |a, b| a.wrapping(Arithmetic::Add, b);
    Sub sub |a, b| a.wrapping(Arithmetic::Sub, b);
    Mul mul |a, b| a.wrapping(Arithmetic::Mul, b);
    Div div |a, b| emit(a.ty(), Arithmetic::Div(a.with(b)));
    Rem rem |a, b| emit(a.ty(), Arithmetic::Modulo(a.with(b)));
    BitAnd bitand |a, b| a.bitwise(Operator::And, Bitwise::BitwiseAnd, b.typed(a.ty()));
    BitOr bitor |a, b| a.bitwise(Operator::Or, Bitwise::BitwiseOr, b.typed(a.ty()));
    BitXor bitxor |a, b| emit(a.ty(), Bitwise::BitwiseXor(a.with(b)));
    Shl shl |a, b| emit(a.ty(), Bitwise::ShiftLeft(BinaryOperator { lhs: a.0, rhs: b.typed(U32).0 }));
    Shr shr |a, b| emit(a.ty(), Bitwise::ShiftRight(BinaryOperator { lhs: a.0, rhs: b.typed(U32).0 }));
}

impl std::ops::Neg for Value {
    type Output = Self;
    fn neg(self) -> Self {
        if self.ty() == F32 {
            emit(F32, Arithmetic::Neg(UnaryOperator { input: self.0 }))
        } else {
            0.typed(self.ty()) - self
        }
    }
}

impl std::ops::Not for Value {
    type Output = Self;
    fn not(self) -> Self {
        let input = UnaryOperator { input: self.0 };
        if self.ty() == BOOL { emit(BOOL, Operator::Not(input)) } else { emit(self.ty(), Bitwise::BitwiseNot(input)) }
    }
}

/// The coordinates of a row-major index. The first size is not needed, and not read.
pub(super) fn split<const N: usize>(mut index: Value, sizes: [Value; N]) -> [Value; N] {
    let mut coordinates = sizes;
    for dim in (1..N).rev() {
        let outer = index / sizes[dim];
        (coordinates[dim], index) = (index - outer * sizes[dim], outer);
    }
    coordinates[0] = index;
    coordinates
}

/// An array that the threads of a group share. It is aligned, so that a compiler can read neighbours at once.
pub(super) fn shared(ty: Type, len: usize) -> Value {
    current(|scope| Value(*scope.create_shared_array(ty, len, Some(16))))
}

/// Waits for the whole group, all of which must get here.
pub(super) fn synchronize() {
    current(|scope| scope.register(Instruction::no_out(Synchronization::SyncCube)));
}

pub(super) fn when(condition: Value, body: impl FnOnce()) {
    let scope = block(current(Scope::child), body);
    current(|outer| outer.register(Branch::If(Box::new(If { cond: condition.0, scope }))));
}

/// What a loop carries from one turn to the next.
pub(super) trait State: AsRef<[Value]> + AsMut<[Value]> + Clone {}

impl<S: AsRef<[Value]> + AsMut<[Value]> + Clone> State for S {}

struct Variables<S>(S);

impl<S: State> Variables<S> {
    fn new(initial: S) -> Self {
        let mut variables = initial.clone();
        for variable in variables.as_mut() {
            variable.0 = current(|scope| *scope.create_local_restricted(variable.ty()));
            current(|scope| scope.add_local_mut(variable.0));
        }
        let variables = Self(variables);
        variables.set(initial);
        variables
    }

    fn get(&self) -> S {
        let mut values = self.0.clone();
        values.as_mut().iter_mut().for_each(|value| *value = emit(value.ty(), Operation::Copy(value.0)));
        values
    }

    fn set(&self, values: S) {
        for (variable, value) in self.0.as_ref().iter().zip(values.as_ref()) {
            let copy = Operation::Copy(value.typed(variable.ty()).0);
            current(|scope| scope.register(Instruction::new(copy, variable.0)));
        }
    }
}

/// What `value` gives if `condition` holds, and otherwise `fallback`. Only in the first case does it run.
pub(super) fn given(condition: Value, fallback: Value, value: impl FnOnce() -> Value) -> Value {
    let result = Variables::new([fallback]);
    when(condition, || result.set([value()]));
    result.get()[0]
}

/// What `yes` gives if `condition` holds, and otherwise what `no` gives. Their values have the types of `like`.
pub(super) fn either<S: State>(condition: Value, like: S, yes: impl FnOnce() -> S, no: impl FnOnce() -> S) -> S {
    let result = Variables::new(like);
    let scope_if = block(current(Scope::child), || result.set(yes()));
    let scope_else = block(current(Scope::child), || result.set(no()));
    current(|outer| outer.register(Branch::IfElse(Box::new(IfElse { cond: condition.0, scope_if, scope_else }))));
    result.get()
}

/// A loop over `start..end`, `step` apart.
pub(super) fn fold<S: State>(
    (start, end, step): (impl Operand, impl Operand, usize),
    initial: S,
    body: impl FnOnce(Value, S) -> S,
) -> S {
    let (state, i) = (Variables::new(initial), current(|scope| *scope.create_local_restricted(U32)));
    let scope = block(current(Scope::child), || state.set(body(Value(i), state.get())));
    let (start, end, step) = (start.typed(U32).0, end.typed(U32).0, Some(step.typed(U32).0));
    let range = RangeLoop { i, start, end, step, inclusive: false, scope };
    current(|outer| outer.register(Branch::RangeLoop(Box::new(range))));
    state.get()
}

/// A loop that goes on as long as `proceed` holds.
pub(super) fn iterate<S: State>(initial: S, proceed: impl FnOnce(S) -> Value, body: impl FnOnce(S) -> S) -> S {
    let state = Variables::new(initial);
    let scope = block(current(Scope::child), || {
        when(!proceed(state.get()), || current(|scope| scope.register(Branch::Break)));
        state.set(body(state.get()));
    });
    current(|outer| outer.register(Branch::Loop(Box::new(Loop { scope }))));
    state.get()
}
