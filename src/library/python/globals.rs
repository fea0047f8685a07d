//! The classes and functions that a pickle of `torch.save` may name, and what each stands for.

#[derive(PartialEq)]
pub(super) struct TorchType {
    /// The attribute of `torch` that is the dtype.
    pub attribute: &'static str,
    /// The class of its storages. The newer dtypes have none, and use storages of bytes.
    storage: Option<&'static str>,
    /// Its name in a listing.
    pub name: &'static str,
    /// The bytes in an element.
    pub width: usize,
}

const fn torch_type(attribute: &'static str, storage: &'static str, name: &'static str, width: usize) -> TorchType {
    TorchType { attribute, storage: if storage.is_empty() { None } else { Some(storage) }, name, width }
}

static TYPES: [TorchType; 27] = [
    torch_type("uint8", "ByteStorage", "u8", 1),
    torch_type("float32", "FloatStorage", "f32", 4),
    torch_type("float64", "DoubleStorage", "f64", 8),
    torch_type("float16", "HalfStorage", "f16", 2),
    torch_type("bfloat16", "BFloat16Storage", "bf16", 2),
    torch_type("int64", "LongStorage", "i64", 8),
    torch_type("int32", "IntStorage", "i32", 4),
    torch_type("int16", "ShortStorage", "i16", 2),
    torch_type("int8", "CharStorage", "i8", 1),
    torch_type("bool", "BoolStorage", "bool", 1),
    torch_type("complex64", "ComplexFloatStorage", "c64", 8),
    torch_type("complex128", "ComplexDoubleStorage", "c128", 16),
    torch_type("complex32", "", "c32", 4),
    torch_type("uint16", "", "u16", 2),
    torch_type("uint32", "", "u32", 4),
    torch_type("uint64", "", "u64", 8),
    torch_type("float8_e4m3fn", "", "f8_e4m3", 1),
    torch_type("float8_e4m3fnuz", "", "f8_e4m3fnuz", 1),
    torch_type("float8_e5m2", "", "f8_e5m2", 1),
    torch_type("float8_e5m2fnuz", "", "f8_e5m2fnuz", 1),
    torch_type("float8_e8m0fnu", "", "f8_e8m0", 1),
    torch_type("float4_e2m1fn_x2", "", "f4_x2", 1),
    torch_type("bits8", "", "bits8", 1),
    torch_type("bits16", "", "bits16", 2),
    torch_type("bits1x8", "", "bits1x8", 1),
    torch_type("bits2x4", "", "bits2x4", 1),
    torch_type("bits4x2", "", "bits4x2", 1),
];

/// The classes and functions that tensors and plain data are pickled with. A pickle that names any other is refused.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Global {
    DType(&'static TorchType),
    Storage(&'static TorchType),
    /// Makes a view of a storage, of the storage's dtype.
    RebuildTensor,
    /// Makes a view of a storage, of a dtype that it is given.
    RebuildTypedTensor,
    /// Wraps the tensor that is its first argument.
    RebuildWrapped,
    /// Calls its first argument with its third, and sets attributes on the tensor that results.
    RebuildWithAttributes,
    TensorClass,
    Dict,
    /// Makes a `defaultdict`, from the class of its default values.
    DefaultDict,
    /// A class such as `list`, which is named as that default and is not called.
    Builtin,
    /// Makes a set, a `torch.Size`, a `bytearray` or torch's version string from its one argument.
    Collection,
    Complex,
    Device,
    /// Makes bytes from text with one character for each.
    Encode,
    NumpyScalar,
    NumpyDType,
    NumpyArrayClass,
    /// Makes an empty array, whose state then has its shape, dtype, order and bytes.
    NumpyReconstruct,
    /// Makes an array from its bytes, dtype, shape and order.
    NumpyFromBuffer,
}

impl Global {
    pub(super) fn resolve(module: &str, name: &str) -> Option<Self> {
        Some(match (module, name) {
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Self::RebuildTensor,
            ("torch._utils", "_rebuild_tensor_v3") => Self::RebuildTypedTensor,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Self::RebuildWrapped,
            ("torch._tensor", "_rebuild_from_type_v2") => Self::RebuildWithAttributes,
            ("torch", "Tensor") | ("torch.nn.parameter", "Parameter") => Self::TensorClass,
            ("collections", "OrderedDict" | "Counter") => Self::Dict,
            ("builtins" | "__builtin__", "set" | "frozenset" | "bytes" | "bytearray") => Self::Collection,
            ("collections", "defaultdict") => Self::DefaultDict,
            ("builtins" | "__builtin__", "dict" | "list" | "int" | "long" | "float") => Self::Builtin,
            ("builtins" | "__builtin__", "complex") => Self::Complex,
            ("torch", "Size") | ("torch.torch_version", "TorchVersion") => Self::Collection,
            ("torch", "device") => Self::Device,
            ("_codecs", "encode") => Self::Encode,
            ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar") => Self::NumpyScalar,
            ("numpy", "dtype") => Self::NumpyDType,
            ("numpy", "ndarray") => Self::NumpyArrayClass,
            ("numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct") => Self::NumpyReconstruct,
            ("numpy.core.numeric" | "numpy._core.numeric", "_frombuffer") => Self::NumpyFromBuffer,
            ("torch.storage", "UntypedStorage") => Self::Storage(&TYPES[0]),
            ("torch" | "torch.cuda", _) => {
                let dtype = TYPES.iter().find(|dtype| dtype.attribute == name).map(Self::DType);
                dtype.or_else(|| TYPES.iter().find(|dtype| dtype.storage == Some(name)).map(Self::Storage))?
            }
            _ => return None,
        })
    }
}
