//! `consort devices`: opens each device, tries it, and says what is wrong with the rest.

mod answers;
mod check;

use std::io::{Write, stdout};

use bytesize::ByteSize;
use consort::{CudaLibraries, DType, Device, DeviceInfo, GpuSettings, Tensor, get_client};

use self::check::Check;
use crate::Outcome;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print a JSON array instead of a table.
    #[arg(long)]
    json: bool,
    /// Test each family of kernels on known answers, time a few, and print a report to paste. It covers every device
    /// that is present, or those listed.
    #[arg(long, value_name = "DEVICES", num_args = 0..=1, value_delimiter = ',')]
    check: Option<Vec<Device>>,
}

#[derive(serde::Serialize)]
struct Diagnosis {
    #[serde(flatten)]
    info: DeviceInfo,
    /// It opened, and gave the right answer.
    ready: bool,
    dtypes: Vec<DType>,
    libraries: CudaLibraries,
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<Check>,
}

impl Diagnosis {
    fn new(mut info: DeviceInfo, checks: bool) -> Self {
        let mut dtypes = Vec::new();
        if info.is_usable() {
            match examine(&info) {
                Ok(supported) => dtypes = supported,
                Err(error) => info.problem = Some(error.to_string()),
            }
        }
        let ready = info.problem.is_none();
        let check = (checks && ready).then(|| Check::of(info.device, &dtypes));
        Self { libraries: info.cuda_libraries().unwrap_or_default(), ready, info, dtypes, check }
    }

    fn status(&self) -> String {
        let hardware = self.info.description.clone().map(|name| {
            let memory = self.info.memory_bytes.map(|bytes| ByteSize(bytes).to_string());
            let notes = [Some(name), memory, self.info.software.then(|| "in software".into())];
            notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
        });
        let dtypes = self.dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" ");
        match (hardware, &self.info.problem) {
            (Some(hardware), Some(problem)) => format!("broken: {hardware}: {problem}"),
            (None, problem) => format!("unavailable: {}", problem.as_deref().unwrap_or_default()),
            (Some(hardware), None) => format!("ready: {hardware}; {dtypes}"),
        }
    }

    /// A line for each library that was found or has a problem, and one for the paths.
    fn library_lines(&self) -> Vec<String> {
        let CudaLibraries { found, problems, paths, .. } = &self.libraries;
        let found = found.iter().map(|(name, file)| format!("{name} {file}"));
        let problems = problems.iter().map(|(name, problem)| format!("{name}: {problem}"));
        let paths: Vec<String> = paths.iter().map(|(family, path)| format!("{family} by {path}")).collect();
        found.chain(problems).chain((!paths.is_empty()).then(|| paths.join(", "))).collect()
    }
}

/// The device's dtypes, once an upload, a product, arithmetic, a reduction and a read have given the known answer.
fn examine(info: &DeviceInfo) -> Outcome<Vec<DType>> {
    const ANSWER: [f32; 2] = [11.0, 25.0];
    let client = get_client(info.device)?;
    let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2], info.device);
    let got = (x.matmul(&x.transpose(0, 1)) * 0.5 + &x).sum(1).to_vec::<f32>()?;
    if got != ANSWER {
        return Err(format!("it computed {got:?} instead of {ANSWER:?}; update its driver").into());
    }
    // A library is checked at its first use. The product has seen to cuBLASLt.
    let paths = info.cuda_libraries()?.paths;
    for case in answers::CASES.iter().filter(|case| paths.get(case.name) == Some(&"cuDNN")) {
        case.run(info.device, DType::BF16)?;
    }
    Ok(DType::ALL.iter().copied().filter(|&dtype| client.supports_dtype(dtype)).collect())
}

pub(crate) fn run(options: &Options) -> Outcome {
    let mut infos = consort::devices();
    if let Some(listed) = &options.check {
        listed.iter().try_for_each(|&device| get_client(device).map(drop))?;
        // Every `cpu:N` is the same hardware.
        let is_same =
            |listed: &Device, device| *listed == device || matches!((listed, device), (Device::Cpu(_), Device::Cpu(_)));
        infos.retain(|info| {
            info.is_usable() && (listed.is_empty() || listed.iter().any(|one| is_same(one, info.device)))
        });
    }
    let mut out = stdout();
    if options.check.is_some() && !options.json {
        let (version, settings) = (env!("CARGO_PKG_VERSION"), GpuSettings::from_environment()?);
        writeln!(out, "Consort {version} on {} {}, with {settings:?}", std::env::consts::OS, std::env::consts::ARCH)?;
    } else if !options.json {
        writeln!(out, "{:<12}{:<13}STATUS", "DEVICE", "ENGINE")?;
    }
    let mut all = Vec::new();
    for diagnosis in infos.into_iter().map(|info| Diagnosis::new(info, options.check.is_some())) {
        let DeviceInfo { device, engine, .. } = diagnosis.info;
        if options.check.is_some() && !options.json {
            writeln!(out, "\n### {device} ({engine})\n\n- {}", diagnosis.status())?;
            diagnosis.library_lines().iter().try_for_each(|line| writeln!(out, "- {line}"))?;
            diagnosis.check.iter().try_for_each(|check| write!(out, "\n{check}"))?;
        } else if !options.json {
            writeln!(
                out,
                "{device:<12}{engine:<13}{}",
                [vec![diagnosis.status()], diagnosis.library_lines()].concat().join("; ")
            )?;
        }
        all.push(diagnosis);
    }
    if options.json {
        writeln!(out, "{}", serde_json::to_string(&all)?)?;
    }
    if options.check.is_none() {
        return Ok(());
    }
    let wrong = all.iter().filter(|diagnosis| !diagnosis.check.as_ref().is_some_and(Check::is_right));
    match &wrong.map(|diagnosis| diagnosis.info.device.to_string()).collect::<Vec<_>>()[..] {
        [] if options.json => Ok(()),
        [] => Ok(writeln!(out, "\nAll answers are right.")?),
        devices => Err(format!("the check failed on {}", devices.join(", ")).into()),
    }
}
