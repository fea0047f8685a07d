//! From an operator's name in PyTorch to a call of the public API. `scripts/cases/operators.py` has PyTorch's side.

use consort::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Device, Interpolation, Operand, PadMode, PoolOptions,
    RopeLayout, Tensor,
};

use crate::Outcome;
use crate::arguments::Arguments;

/// One use of an operator.
pub(crate) struct Call<'a> {
    pub op: &'a str,
    pub args: &'a Arguments,
    pub inputs: &'a [Tensor],
    pub device: Device,
}

impl Call<'_> {
    pub(crate) fn outputs(&self) -> Outcome<Vec<Tensor>> {
        let Self { args, device, .. } = *self;
        let (x, dim) = (|| self.input(0), || args.integer("dim"));
        Ok(match self.op {
            "arange" => vec![Tensor::arange(args.scalar("start")?, args.scalar("end")?, args.scalar("step")?, device)],
            "full" => vec![Tensor::full(args.sizes("shape")?, args.scalar("value")?, args.dtype()?, device)],
            "linspace" => vec![Tensor::linspace(args.float("start")?, args.float("end")?, args.get("steps")?, device)],
            "einsum" => vec![Tensor::einsum(args.text("equation")?, &self.inputs.iter().collect::<Vec<_>>())],
            "grad_penalty" => vec![self.gradient_penalty()?],
            "cat" => vec![Tensor::cat(self.inputs, dim()?)],
            "stack" => vec![Tensor::stack(self.inputs, dim()?)],
            "sort" => <[_; 2]>::from(x()?.sort(dim()?, args.get("descending")?)).into(),
            "topk" => <[_; 2]>::from(x()?.topk(args.get("k")?, dim()?)).into(),
            "split" => x()?.split(args.get("size")?, dim()?),
            "chunk" => x()?.chunk(args.get("chunks")?, dim()?),
            "batch_norm" => {
                <[_; 3]>::from(x()?.batch_norm(self.inputs.get(1), self.inputs.get(2), args.float("eps")?)).into()
            }
            _ => {
                for family in [Self::unary, Self::binary, Self::reduction, Self::movement, Self::layer] {
                    if let Some(output) = family(self)? {
                        return Ok(vec![output]);
                    }
                }
                return Err(format!("unknown operator `{}`", self.op).into());
            }
        })
    }

    /// The sum of the squares of the gradients of `sum(of(inputs)²)`, for all float inputs.
    fn gradient_penalty(&self) -> Outcome<Tensor> {
        let tracked = |x: &Tensor| if x.dtype().is_float() && !x.is_tracked() { x.requires_grad() } else { x.clone() };
        let inputs: Vec<Tensor> = self.inputs.iter().map(tracked).collect();
        let args = Arguments(self.args.0["args"].clone());
        let outputs =
            Call { op: self.args.text("of")?, args: &args, inputs: &inputs, device: self.device }.outputs()?;
        let squares = |x: &Tensor| x.cast(DType::F32).pow(2).sum_all();
        let grads = squares(&outputs[0]).backward_tracked()?;
        let total = inputs.iter().filter_map(|input| grads.get(input)).map(squares).reduce(|total, term| total + term);
        Ok(total.ok_or("no input has a gradient")?.cast(outputs[0].dtype()))
    }

    fn input(&self, number: usize) -> Outcome<&Tensor> {
        self.inputs.get(number).ok_or_else(|| format!("`{}` needs an input {number}", self.op).into())
    }

    fn unary(&self) -> Outcome<Option<Tensor>> {
        let (x, args) = (self.input(0)?, self.args);
        Ok(Some(match self.op {
            "neg" => -x,
            "abs" => x.abs(),
            "sign" => x.sign(),
            "floor" => x.floor(),
            "ceil" => x.ceil(),
            "round" => x.round(),
            "exp" => x.exp(),
            "log" => x.log(),
            "log1p" => x.log1p(),
            "sqrt" => x.sqrt(),
            "rsqrt" => x.rsqrt(),
            "reciprocal" => x.reciprocal(),
            "sin" => x.sin(),
            "cos" => x.cos(),
            "tanh" => x.tanh(),
            "erf" => x.erf(),
            "sigmoid" => x.sigmoid(),
            "relu" => x.relu(),
            "silu" => x.silu(),
            "gelu" => match args.text("approximate")? {
                "none" => x.gelu(),
                "tanh" => x.gelu_tanh(),
                other => return Err(format!("unknown approximation `{other}`").into()),
            },
            "expm1" => x.expm1(),
            "tan" => x.tan(),
            "atan" => x.atan(),
            "softplus" => x.softplus(),
            "mish" => x.mish(),
            "hardsigmoid" => x.hardsigmoid(),
            "hardswish" => x.hardswish(),
            "leaky_relu" => x.leaky_relu(args.float("negative_slope")?),
            "elu" => x.elu(args.float("alpha")?),
            "isnan" => x.isnan(),
            "isinf" => x.isinf(),
            "logical_not" => x.logical_not(),
            "clamp" => x.clamp(args.scalar("min")?, args.scalar("max")?),
            "cast" => x.cast(args.dtype()?),
            _ => return Ok(None),
        }))
    }

    fn binary(&self) -> Outcome<Option<Tensor>> {
        let x = self.input(0)?;
        let y = || match self.inputs.get(1) {
            Some(y) => Ok(Operand::from(y)),
            None => self.args.scalar("scalar").map(Operand::from),
        };
        Ok(Some(match self.op {
            "add" => x + y()?,
            "sub" => x - y()?,
            "mul" => x * y()?,
            "div" => x / y()?,
            "pow" => x.pow(y()?),
            "remainder" => x.remainder(y()?),
            "maximum" => x.maximum(y()?),
            "minimum" => x.minimum(y()?),
            "eq" => x.eq(y()?),
            "ne" => x.ne(y()?),
            "lt" => x.lt(y()?),
            "le" => x.le(y()?),
            "gt" => x.gt(y()?),
            "ge" => x.ge(y()?),
            "bitwise_and" => x.bitwise_and(y()?),
            "bitwise_or" => x.bitwise_or(y()?),
            "bitwise_xor" => x.bitwise_xor(y()?),
            "logical_and" => x.logical_and(self.input(1)?),
            "logical_or" => x.logical_or(self.input(1)?),
            "where" => x.where_cond(self.input(1)?, self.input(2)?),
            "masked_fill" => x.masked_fill(self.input(1)?, self.args.scalar("value")?),
            _ => return Ok(None),
        }))
    }

    fn reduction(&self) -> Outcome<Option<Tensor>> {
        let (x, args) = (self.input(0)?, self.args);
        let (dim, dims) = (|| args.integer("dim"), || args.integers("dims"));
        Ok(Some(match (self.op, args.get::<Option<bool>>("keepdim")?.unwrap_or(false)) {
            ("sum", false) => x.sum(dims()?),
            ("sum", true) => x.sum_keepdim(dims()?),
            ("mean", false) => x.mean(dims()?),
            ("mean", true) => x.mean_keepdim(dims()?),
            ("amax", false) => x.amax(dims()?),
            ("amax", true) => x.amax_keepdim(dims()?),
            ("amin", false) => x.amin(dims()?),
            ("amin", true) => x.amin_keepdim(dims()?),
            ("any", false) => x.any(dims()?),
            ("any", true) => x.any_keepdim(dims()?),
            ("all", false) => x.all(dims()?),
            ("all", true) => x.all_keepdim(dims()?),
            ("var", false) => x.var(dims()?, args.float("correction")?),
            ("var", true) => x.var_keepdim(dims()?, args.float("correction")?),
            ("argmax", false) => x.argmax(dim()?),
            ("argmax", true) => x.argmax_keepdim(dim()?),
            ("argmin", false) => x.argmin(dim()?),
            ("argmin", true) => x.argmin_keepdim(dim()?),
            ("logsumexp", false) => x.logsumexp(dims()?),
            ("logsumexp", true) => x.logsumexp_keepdim(dims()?),
            ("vector_norm", false) => x.vector_norm(args.float("ord")?, dims()?),
            ("vector_norm", true) => x.vector_norm_keepdim(args.float("ord")?, dims()?),
            ("normalize", _) => x.normalize(args.float("p")?, dim()?),
            ("cumprod", _) => x.cumprod(dim()?),
            ("cumsum", _) => x.cumsum(dim()?),
            ("softmax", _) => x.softmax(dim()?),
            ("log_softmax", _) => x.log_softmax(dim()?),
            _ => return Ok(None),
        }))
    }

    fn movement(&self) -> Outcome<Option<Tensor>> {
        let (x, args) = (self.input(0)?, self.args);
        let (dim, dims) = (|| args.integer("dim"), || args.integers("dims"));
        Ok(Some(match self.op {
            "reshape" => x.reshape(args.integers("shape")?),
            "expand" => x.expand(args.integers("shape")?),
            "permute" => x.permute(dims()?),
            "flip" => x.flip(dims()?),
            "squeeze" => x.squeeze(dims()?),
            "unsqueeze" => x.unsqueeze(dim()?),
            "flatten" => x.flatten(args.integer("start_dim")?, args.integer("end_dim")?),
            "repeat" => x.repeat(args.sizes("repeats")?),
            "narrow" => x.narrow(dim()?, args.integer("start")?, args.get("length")?),
            "slice" => x.slice(&*args.slices()?),
            "slice_assign" => x.clone().slice_assign(&*args.slices()?, self.input(1)?),
            "pad" => {
                let widths = args.get::<Vec<[i64; 2]>>("widths")?;
                match args.get::<Option<String>>("mode")?.as_deref() {
                    None | Some("constant") => x.pad(&widths, args.scalar("value")?),
                    Some("reflect") => x.pad_with(&widths, PadMode::Reflect),
                    Some("replicate") => x.pad_with(&widths, PadMode::Replicate),
                    Some("circular") => x.pad_with(&widths, PadMode::Circular),
                    Some(other) => return Err(format!("unknown padding `{other}`").into()),
                }
            }
            "interpolate" => {
                let align_corners = args.or("align_corners", false)?;
                let mode = match args.text("mode")? {
                    "nearest" => Interpolation::Nearest,
                    "linear" | "bilinear" | "trilinear" => Interpolation::Linear { align_corners },
                    "bicubic" => Interpolation::Cubic { align_corners },
                    other => return Err(format!("unknown interpolation `{other}`").into()),
                };
                x.interpolate(args.sizes("size")?, mode)
            }
            "tril" => x.tril(args.integer("diagonal")?),
            "triu" => x.triu(args.integer("diagonal")?),
            "gather" => x.gather(dim()?, self.input(1)?),
            "index_select" => x.index_select(dim()?, self.input(1)?),
            "scatter_add" => x.scatter_add(dim()?, self.input(1)?, self.input(2)?),
            "index_add" => x.index_add(dim()?, self.input(1)?, self.input(2)?),
            "embedding" => x.embedding(self.input(1)?),
            "one_hot" => x.one_hot(args.get("classes")?),
            _ => return Ok(None),
        }))
    }

    fn layer(&self) -> Outcome<Option<Tensor>> {
        let (x, args) = (self.input(0)?, self.args);
        let (y, optional, eps) = (|| self.input(1), |number: usize| self.inputs.get(number), || args.float("eps"));
        Ok(Some(match self.op {
            "matmul" => x.matmul(y()?),
            "linear" => x.linear(y()?, optional(2)),
            "conv1d" => x.conv1d(y()?, optional(2), convolution(args)?),
            "conv2d" => x.conv2d(y()?, optional(2), convolution(args)?),
            "conv_transpose1d" => x.conv_transpose1d(y()?, optional(2), transposed_convolution(args)?),
            "conv_transpose2d" => x.conv_transpose2d(y()?, optional(2), transposed_convolution(args)?),
            "group_norm" => x.group_norm(args.get("groups")?, optional(1), optional(2), eps()?),
            "max_pool2d" => x.max_pool2d(window(args)?),
            "avg_pool2d" => x.avg_pool2d(window(args)?),
            "adaptive_avg_pool2d" => x.adaptive_avg_pool2d(args.pair("output_size")?),
            "layer_norm" => x.layer_norm(optional(1), optional(2), eps()?),
            "rms_norm" => x.rms_norm(optional(1), eps()?),
            "batch_norm_with" => x.batch_norm_with(y()?, self.input(2)?, optional(3), optional(4), eps()?),
            "cross_entropy" => {
                let options = CrossEntropyOptions::default().reduction(args.reduction()?);
                let options = options.ignore_index(args.or("ignore_index", -100)?);
                let options = options.label_smoothing(args.or("label_smoothing", 0.0)?);
                match optional(2) {
                    Some(weights) => x.cross_entropy_weighted(y()?, weights, options),
                    None => x.cross_entropy_with(y()?, options),
                }
            }
            "l1_loss" => x.l1_loss(y()?, args.reduction()?),
            "huber_loss" => x.huber_loss(y()?, args.or("delta", 1.0)?, args.reduction()?),
            "kl_div" => x.kl_div(y()?, args.reduction()?),
            "mse_loss" => x.mse_loss(y()?, args.reduction()?),
            "binary_cross_entropy" => x.binary_cross_entropy(y()?, args.reduction()?),
            "binary_cross_entropy_with_logits" => x.binary_cross_entropy_with_logits(y()?, args.reduction()?),
            "attention" => {
                let options = AttentionOptions::default().causal(args.get("causal")?);
                let options = optional(3).into_iter().fold(options, AttentionOptions::mask);
                let options = args.get::<Option<f64>>("scale")?.into_iter().fold(options, AttentionOptions::scale);
                x.attention(y()?, self.input(2)?, options)
            }
            "rope" => {
                let layout = if args.get("interleaved")? { RopeLayout::Interleaved } else { RopeLayout::Halves };
                x.rope(y()?, self.input(2)?, layout)
            }
            _ => return Ok(None),
        }))
    }
}

fn convolution(args: &Arguments) -> Outcome<ConvOptions> {
    let options = ConvOptions::default().stride(args.pair("stride")?).padding(args.pair("padding")?);
    Ok(options.dilation(args.pair("dilation")?).groups(args.get("groups")?))
}

fn transposed_convolution(args: &Arguments) -> Outcome<ConvOptions> {
    Ok(convolution(args)?.output_padding(args.pair("output_padding")?))
}

fn window(args: &Arguments) -> Outcome<PoolOptions> {
    let options =
        PoolOptions::new(args.pair("kernel_size")?).stride(args.pair("stride")?).padding(args.pair("padding")?);
    let dilation = if args.0["dilation"].is_null() { [1; 2] } else { args.pair("dilation")? };
    Ok(options.dilation(dilation).ceil_mode(args.or("ceil_mode", false)?))
}

#[test]
fn an_unknown_operator_is_an_error() {
    let (device, args) = (Device::default(), &Arguments(serde_json::json!({})));
    let outputs = Call { op: "svd", args, inputs: &[Tensor::arange(0, 2, 1, device)], device }.outputs();
    assert!(outputs.is_err_and(|error| error.to_string().contains("unknown operator")));
}
