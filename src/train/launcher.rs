//! What the environment says of the launcher that started this process.

use crate::Result;
use crate::error::{ensure, error};

/// What an MPI launcher sets to the number of processes: Open MPI's `mpirun`, and MPICH's and Slurm's PMI.
const SIZES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
const RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"];
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";
/// torchrun sets it, together with `RANK`.
const TORCH_SIZE: &str = "WORLD_SIZE";

const REMEDY: &str = "start the processes with `mpirun`, or with `srun --mpi=pmix` or `--mpi=pmi2`";

fn is_set(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| !value.is_empty())
}

fn number(name: &str) -> Result<Option<usize>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    let number = text.to_str().and_then(|text| text.trim().parse().ok());
    number.map(Some).ok_or_else(|| error!(Invalid, "{name} is {text:?}, not a number of processes; {REMEDY}"))
}

/// How many processes MPI can join. It is an error if there may be others that it cannot.
pub(super) fn size() -> Result<usize> {
    if let Some(name) = SIZES.into_iter().find(|name| is_set(name)) {
        return Ok(number(name)?.unwrap_or(1));
    }
    // Under PMIx, Slurm gives the size only in its own variable.
    let tasks = number(SLURM_SIZE)?;
    if let Some(tasks) = tasks.filter(|&tasks| tasks > 1 && is_set("PMIX_RANK")) {
        return Ok(tasks);
    }
    let refusal = |name: &str, cause: &str| format!("{name} {cause}; {REMEDY}, or unset {name} to train alone");
    for name in [SLURM_SIZE].into_iter().chain(is_set("RANK").then_some(TORCH_SIZE)) {
        let size = number(name)?.unwrap_or(1);
        ensure!(
            size <= 1,
            Invalid,
            "{}",
            refusal(name, &format!("is {size}, but MPI cannot reach the other processes"))
        );
    }
    match RANKS.into_iter().find(|name| tasks.is_none() && is_set(name)) {
        Some(name) => {
            Err(error!(Invalid, "{}", refusal(name, "is set, but nothing says how many processes there are")))
        }
        None => Ok(1),
    }
}

/// Open MPI binds each of one or two ranks to a single core unless it is told not to, which leaves the others idle.
#[cfg(target_os = "linux")]
pub(super) fn warn_if_bound() {
    let Ok(Some(ranks)) = number("OMPI_COMM_WORLD_LOCAL_SIZE") else { return };
    let Some((own, launchers)) = cores_of(0).zip(cores_of(std::os::unix::process::parent_id())) else { return };
    if own.saturating_mul(ranks) < launchers {
        crate::warning::warn_once("binding".into(), || {
            format!("mpirun has bound this rank to {own} of {launchers} cores; add `--bind-to none` to use them all")
        });
    }
}

/// How many cores a process may run on. Process 0 is this one.
#[cfg(target_os = "linux")]
fn cores_of(process: u32) -> Option<usize> {
    // SAFETY: a set of cores is an array of integers, and the call writes no more than its size.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        let status = libc::sched_getaffinity(process as libc::pid_t, size_of_val(&cores), &raw mut cores);
        (status == 0).then(|| libc::CPU_COUNT(&cores) as usize)
    }
}
