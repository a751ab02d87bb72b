//! What the adapter for CuPy needs: blocks that Python objects own, and captures.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use snugmem_runtime::{Gpu, Order, RawStream, runtime};

use crate::exception;

/// Only what was made in the present era is given back when it is dropped.
static ERA: AtomicU64 = AtomicU64::new(0);

/// By GPU, the rounded bytes of the [`Block`]s.
static USED_BYTES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Makes the drop of every existing block and capture do nothing: for a fork, and for the exit.
#[pyfunction]
pub(crate) fn abandon_blocks() {
    ERA.fetch_add(1, Relaxed);
}

#[pyfunction]
pub(crate) fn used_bytes(device: usize) -> u64 {
    USED_BYTES.get(device).map_or(0, |it| it.load(Relaxed))
}

/// Gives back a GPU's idle memory.
#[pyfunction]
pub(crate) fn empty_cache(py: Python<'_>, device: usize) -> PyResult<()> {
    let empty = || runtime().if_open(device)?.map_or(Ok(()), Gpu::empty_cache);
    py.detach(empty).map_err(exception)
}

/// GPU memory that is freed with this object.
#[pyclass(frozen)]
pub(crate) struct Block {
    device: usize,
    #[pyo3(get)]
    address: u64,
    era: u64,
}

#[pymethods]
impl Block {
    #[new]
    fn new(py: Python<'_>, device: usize, bytes: u64, stream: u64) -> PyResult<Self> {
        /// CuPy enables peer access where we cannot see it.
        static PEERS: Once = Once::new();

        let (handle, is_lasting) = (stream, false);
        let order = Order {
            device,
            bytes,
            stream: RawStream { handle, is_lasting },
            ..Order::default()
        };
        let receipt = py.detach(|| {
            PEERS.call_once(|| runtime().grant_access_to_all());
            // SAFETY: the only caller, `_cupy.py`, passes the device's current stream, which its
            // user must keep alive while it is current.
            unsafe { runtime().allocate(&order, || ()) }
        });
        let receipt = receipt.map_err(exception)?;
        USED_BYTES[receipt.device].fetch_add(receipt.bytes, Relaxed);
        Ok(Self {
            device,
            address: receipt.address,
            era: ERA.load(Relaxed),
        })
    }

    /// Says that a graph uses it, whose launches may be on any stream and outlast it.
    fn record_use_anywhere(&self, py: Python<'_>) -> PyResult<()> {
        let record = || {
            runtime()
                .gpu(self.device)?
                .record_use_anywhere(self.address)
        };
        py.detach(record).map_err(exception)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.era != ERA.load(Relaxed) {
            return;
        }
        Python::try_attach(|py| match py.detach(|| runtime().free(self.address)) {
            Ok(receipt) => _ = USED_BYTES[receipt.device].fetch_sub(receipt.bytes, Relaxed),
            Err(error) => {
                // An exception may be on its way up, which `write_unraisable` would swallow.
                let raised = PyErr::take(py);
                PyRuntimeError::new_err(error.to_string()).write_unraisable(py, None);
                if let Some(raised) = raised {
                    raised.restore(py);
                }
            }
        });
    }
}

/// Announces a graph capture on a GPU, for as long as it lives.
#[pyclass(frozen)]
pub(crate) struct Capture {
    gpu: &'static Gpu,
    era: u64,
}

#[pymethods]
impl Capture {
    #[new]
    fn new(py: Python<'_>, device: usize) -> PyResult<Self> {
        let gpu = py.detach(|| runtime().gpu(device).inspect(|gpu| gpu.begin_capture()));
        Ok(Self {
            gpu: gpu.map_err(exception)?,
            era: ERA.load(Relaxed),
        })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.era == ERA.load(Relaxed) {
            Python::try_attach(|py| py.detach(|| self.gpu.end_capture()));
        }
    }
}
