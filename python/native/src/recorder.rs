//! Records the runtime's events, in one trace for each GPU.

use std::ffi::OsString;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, process};

use pyo3::prelude::*;
use snugmem_runtime::{Audience, Event, runtime};

use crate::trace_file::TraceFile;

static RECORDER: Mutex<Option<Recorder>> = Mutex::new(None);

/// The process that [`RECORDER`] belongs to. A forked child must not even lock its parent's.
static OWNER: AtomicU32 = AtomicU32::new(0);

struct Recorder {
    stem: OsString,
    extension: OsString,
    /// The file with no GPU in its name, until the first GPU takes it.
    unclaimed: Option<TraceFile>,
    files: Vec<(usize, TraceFile)>,
}

impl Recorder {
    fn file(&mut self, device: usize) -> &mut TraceFile {
        let known = self.files.iter().position(|(gpu, _)| *gpu == device);
        let index = known.unwrap_or_else(|| {
            let file = self.unclaimed.take().unwrap_or_else(|| {
                let mut path = self.stem.clone();
                path.push(format!(".gpu{device}"));
                path.push(&self.extension);
                TraceFile::new(path.into())
            });
            self.files.push((device, file));
            self.files.len() - 1
        });
        &mut self.files[index].1
    }
}

fn recorder() -> MutexGuard<'static, Option<Recorder>> {
    RECORDER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn record(event: &Event) {
    if OWNER.load(Ordering::Relaxed) != process::id() {
        return;
    }
    let Some(recorder) = &mut *recorder() else {
        return;
    };
    recorder.file(event.block.device).record(event);
}

/// Starts a trace, in place of any other. Further GPUs go between `stem` and `extension`.
#[pyfunction]
pub(crate) fn start_trace(
    py: Python<'_>,
    stem: OsString,
    extension: OsString,
    create_now: bool,
) -> io::Result<()> {
    py.detach(|| {
        let mut path = stem.clone();
        path.push(&extension);
        let mut file = TraceFile::new(path.into());
        if create_now {
            file.flush()?;
        }
        *recorder() = Some(Recorder {
            stem,
            extension,
            unclaimed: Some(file),
            files: Vec::new(),
        });
        OWNER.store(process::id(), Ordering::Relaxed);
        runtime().listen(Audience::Trace, Some(Arc::new(record)));
        Ok(())
    })
}

/// Ends the trace. It fails if any part could not be written.
#[pyfunction]
pub(crate) fn finish_trace(py: Python<'_>) -> io::Result<()> {
    py.detach(|| {
        let files = recorder().take().map(|recorder| recorder.files);
        let flushed = files
            .into_iter()
            .flatten()
            .map(|(_, mut file)| file.flush());
        // Every file is flushed, whatever happens to the others.
        flushed.collect::<Vec<_>>().into_iter().collect()
    })
}
