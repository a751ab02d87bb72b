//! Blocks that Python objects own, and the streams that they keep alive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use snugmem_framework::{RawStream, cuda};

use crate::exception;

/// Only what was made in the present era is given back when it is dropped.
static ERA: AtomicU64 = AtomicU64::new(0);

/// How many [`KeptStream`]s there are for each device and handle.
static KEEPERS: Mutex<BTreeMap<(usize, u64), usize>> = Mutex::new(BTreeMap::new());

fn era() -> u64 {
    ERA.load(Ordering::Relaxed)
}

/// Makes the drop of every existing block and stream do nothing: for a fork, and for the exit.
#[pyfunction]
pub(crate) fn abandon_blocks() {
    ERA.fetch_add(1, Ordering::Relaxed);
}

/// GPU memory that is freed with this object.
#[pyclass(frozen)]
pub(crate) struct Block {
    #[pyo3(get)]
    address: u64,
    era: u64,
    /// Dropped after the block is freed.
    stream: Option<Py<KeptStream>>,
}

/// Allocates on a stream that is never destroyed, or on a borrowed one, which may be at any time.
#[pyfunction]
pub(crate) fn allocate(
    py: Python<'_>,
    device: usize,
    bytes: u64,
    stream: u64,
    is_borrowed: bool,
) -> PyResult<Block> {
    let stream = if is_borrowed {
        // SAFETY: the only caller, `_cupy.py`, passes the device's current stream, which its user
        // must keep alive while it is current.
        unsafe { RawStream::borrowed(stream) }
    } else {
        // SAFETY: this is the default stream, or a `KeptStream`'s, which outlives its release.
        unsafe { RawStream::kept(stream) }
    };
    let allocated = py.detach(|| cuda().allocate(device, bytes, stream, None));
    Ok(Block {
        address: allocated.map_err(exception)?.address,
        era: era(),
        stream: None,
    })
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.era != era() {
            return;
        }
        Python::try_attach(|py| {
            if let Err(error) = py.detach(|| cuda().free(self.address)) {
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

/// Keeps a stream's owner alive, and with it the stream, for as long as the allocator may use it.
#[pyclass(frozen)]
pub(crate) struct KeptStream {
    device: usize,
    handle: u64,
    era: u64,
    /// Dropped after the stream is released.
    _owner: Py<PyAny>,
}

#[pymethods]
impl KeptStream {
    #[new]
    fn new(py: Python<'_>, device: usize, handle: u64, owner: Py<PyAny>) -> Self {
        py.detach(|| {
            let mut keepers = KEEPERS.lock().unwrap_or_else(PoisonError::into_inner);
            *keepers.entry((device, handle)).or_default() += 1;
        });
        Self {
            device,
            handle,
            era: era(),
            _owner: owner,
        }
    }

    /// Allocates a block that keeps this stream.
    fn allocate(this: Bound<'_, Self>, bytes: u64) -> PyResult<Block> {
        let Self { device, handle, .. } = *this.get();
        let mut block = allocate(this.py(), device, bytes, handle, false)?;
        block.stream = Some(this.unbind());
        Ok(block)
    }
}

impl Drop for KeptStream {
    fn drop(&mut self) {
        if self.era != era() {
            return;
        }
        let key = (self.device, self.handle);
        // The lock keeps another thread from taking the stream up while it is being released.
        let release = || {
            let mut keepers = KEEPERS.lock().unwrap_or_else(PoisonError::into_inner);
            match keepers.remove(&key) {
                Some(count @ 2..) => drop(keepers.insert(key, count - 1)),
                _ => cuda().release_stream(key.0, key.1),
            }
        };
        Python::try_attach(|py| py.detach(release));
    }
}
