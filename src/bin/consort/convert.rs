//! `consort convert`.

use std::collections::BTreeMap;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;

use consort::library::{Conversion, FileLibrary, TensorInfo};
use consort::train::Interrupt;
use consort::{DType, Device, Error, ErrorKind, Scheme, Tensor};
use indicatif::ProgressBar;

use crate::Outcome;
use crate::printing::printable;
use crate::tensors::size;
use crate::train::Interrupted;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A safetensors, GGUF, PyTorch or NumPy file, an index of shards, a folder, or a name on the Hugging Face hub.
    source: PathBuf,
    /// The file to write.
    #[arg(value_name = "OUT.safetensors")]
    out: PathBuf,
    /// Store floats, quantized ones too, as f32, f16 or bf16.
    #[arg(long, value_name = "TYPE", value_parser = float, conflicts_with = "quant")]
    dtype: Option<DType>,
    /// Quantize floats of two or more dimensions: q8_0, q4_0, nvfp4, int8-row, int4-b32-f16 and so on.
    #[arg(long, value_name = "SCHEME", value_parser = writable)]
    quant: Option<Scheme>,
}

fn float(text: &str) -> Result<DType, &'static str> {
    text.parse().ok().filter(|dtype: &DType| dtype.is_float()).ok_or("it must be f32, f16 or bf16")
}

fn writable(text: &str) -> consort::Result<Scheme> {
    text.parse().and_then(|scheme: Scheme| scheme.check_writable().map(|()| scheme))
}

/// Says what became of the tensors whose types Consort lacks, since they could not stay as they were.
fn report_foreign(source: &FileLibrary, written: &FileLibrary) -> Outcome {
    let mut counts = BTreeMap::<_, usize>::new();
    for (old, new) in source.tensors().zip(written.tensors()) {
        if let Some(foreign) = old.foreign {
            *counts.entry((foreign, new.scheme.map_or(new.dtype.to_string(), String::from))).or_default() += 1;
        }
    }
    for ((old, new), count) in counts {
        writeln!(stderr(), "wrote {old} as {new}, in {count} {}", if count == 1 { "tensor" } else { "tensors" })?;
    }
    Ok(())
}

pub(crate) fn run(options: &Options) -> Outcome {
    let out = printable(&options.out.to_string_lossy());
    if options.out.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf") || end.eq_ignore_ascii_case("json")) {
        return Err(format!("{out}: only safetensors can be written; name the file accordingly").into());
    }
    let (source, mut misfits) = (FileLibrary::find(&options.source, Device::default())?, Vec::new());
    let choose = |info: &TensorInfo| match (options.dtype, options.quant, &info.shape[..]) {
        _ if !info.dtype.is_float() => Conversion::Keep,
        (Some(dtype), ..) => Conversion::Cast(dtype),
        (_, Some(scheme), &[.., _, width]) if info.scheme != Some(scheme) => match scheme.row_bytes(width) {
            Ok(_) => Conversion::Quantize(scheme),
            Err(misfit) => {
                misfits.push(format!("kept {} as it is: {misfit}", printable(&info.name)));
                Conversion::Keep
            }
        },
        _ => Conversion::Keep,
    };
    let (bar, interrupt) = (ProgressBar::new(source.tensors().count() as u64), Interrupt::catch()?);
    let converted = source.convert(&options.out, choose, |_| {
        bar.inc(1);
        interrupt.exit_code().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Cancelled, "interrupted")))
    });
    bar.finish_and_clear();
    converted.map_err(|error| {
        interrupt.exit_code().map_or(error.into(), |code| Box::<dyn std::error::Error>::from(Interrupted(code)))
    })?;
    misfits.iter().try_for_each(|misfit| writeln!(stderr(), "{misfit}"))?;
    let written = FileLibrary::open(&options.out, Device::default())?;
    report_foreign(&source, &written)?;
    let [before, after] = [&source, &written].map(|library| size(library.tensors().map(|info| info.bytes).sum()));
    let mut worst = (0.0, String::new());
    for TensorInfo { name, .. } in
        written.tensors().filter(|info| options.quant.is_some() && info.scheme == options.quant)
    {
        if interrupt.exit_code().is_none() {
            let (old, norm) = (source.tensor(&name)?.cast(DType::F32), |x: Tensor| x.pow(2).sum_all().sqrt());
            let error = (norm(written.tensor(&name)? - &old) / norm(old)).item::<f32>()?;
            worst = if error > worst.0 { (error, name) } else { worst };
        }
    }
    if worst.0 > 0.0 {
        writeln!(stderr(), "the largest error is {:.2}%, in {}", 100.0 * worst.0, printable(&worst.1))?;
    }
    let quantized = written.tensors().filter(|info| info.scheme.is_some()).count();
    Ok(writeln!(
        stdout(),
        "{out}: {} tensors, {quantized} quantized; {after}, from {before}",
        written.tensors().count()
    )?)
}
