//! `snugmem._native`: the process's runtime and the `snugmem` command, for Python.
//!
//! The library also exports the runtime's C functions, which is how the PyTorch shim reaches it.
//! Every call into the runtime lets go of the GIL, since it may wait for the GPU.

mod block;
mod recorder;
mod sleep;
mod trace_file;

use std::ffi::OsString;
use std::time::Duration;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use snugmem_runtime::{Error, Gpu, Settings, runtime};

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::block::{Block, Capture, abandon_blocks, empty_cache, used_bytes};
    #[pymodule_export]
    use super::recorder::{finish_trace, start_trace};
    #[pymodule_export]
    use super::sleep::{OuterTag, enter_tag, sleep, trim_host, unspill, wake};
    #[pymodule_export]
    use super::{Summary, command, configure, note_fork, parse_size, show_size, summaries};

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}

/// The exception for an error of the runtime.
fn exception(error: Error) -> PyErr {
    match error {
        _ if error.is_out_of_memory() => PyMemoryError::new_err(error.to_string()),
        Error::Pool(snugmem::Error::UnknownTag(_)) => PyValueError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// One GPU's figures.
#[pyclass(frozen, get_all)]
struct Summary {
    device: usize,
    live_bytes: u64,
    pending_bytes: u64,
    held_bytes: u64,
    peak_live_bytes: u64,
    peak_held_bytes: u64,
    whole_peak_live_bytes: u64,
    whole_peak_held_bytes: u64,
    peak_waste_bytes: u64,
    spilled_bytes: u64,
    peak_spilled_bytes: u64,
    sleeping_bytes: u64,
    host_bytes: u64,
    driver_ms: f64,
}

/// The figures of each GPU that has been used.
#[pyfunction]
fn summaries(py: Python<'_>) -> Vec<Summary> {
    py.detach(|| Vec::from_iter(runtime().opened().map(Gpu::summary)))
        .into_iter()
        .map(|gpu| Summary {
            device: gpu.device,
            live_bytes: gpu.pool.live_bytes,
            pending_bytes: gpu.pool.pending_bytes,
            held_bytes: gpu.pool.held_bytes,
            peak_live_bytes: gpu.peak_live_bytes,
            peak_held_bytes: gpu.peak_held_bytes,
            whole_peak_live_bytes: gpu.pool.peak_live_bytes,
            whole_peak_held_bytes: gpu.pool.peak_held_bytes,
            peak_waste_bytes: gpu.pool.peak_waste_bytes,
            spilled_bytes: gpu.pool.spilled_bytes,
            peak_spilled_bytes: gpu.pool.peak_spilled_bytes,
            sleeping_bytes: gpu.pool.sleeping_bytes,
            host_bytes: gpu.pool.host_bytes,
            driver_ms: gpu.driver_time.as_secs_f64() * 1e3,
        })
        .collect()
}

/// Sets up the GPUs that have not been used yet.
#[pyfunction]
fn configure(
    py: Python<'_>,
    limit: Option<u64>,
    page_size: Option<u64>,
    spill: Option<u64>,
    headroom: Option<u64>,
    release_after: Option<f64>,
) {
    let settings = Settings {
        limit,
        page_size,
        spill,
        headroom,
        release_after: release_after.map(Duration::from_secs_f64),
    };
    py.detach(|| runtime().configure(settings));
}

/// Tells the runtime that this process is a forked child.
#[pyfunction]
fn note_fork() {
    runtime().note_fork();
}

/// Runs any subcommand but `run`, and returns the exit status.
#[pyfunction]
fn command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    let about = "Run a Python program with snugmem as the GPU allocator of PyTorch and CuPy";
    py.detach(|| snugmem_cli::run(args, &[("run", about)]))
}

/// Reads a size such as `16GiB`.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    snugmem_cli::parse_size(text).map_err(|error| PyValueError::new_err(error.to_string()))
}

/// Writes a size in the largest binary unit that it fills.
#[pyfunction]
fn show_size(bytes: u64) -> String {
    snugmem_cli::show_size(bytes)
}
