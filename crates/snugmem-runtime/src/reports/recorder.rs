//! One process's traces, a file for each GPU, and their names.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use super::trace_file::{TraceFile, cannot_write};
use super::{STAND_IN, labels, rank};

pub(super) struct Recorder {
    /// As the user gave it.
    path: PathBuf,
    has_launches: bool,
    root: u32,
    /// The process whose files these are. A child that is forked early starts its own.
    owner: u32,
    /// The root's file, until the first GPU takes it.
    unclaimed: Option<TraceFile>,
    files: Vec<(usize, TraceFile)>,
}

/// Leaves an empty file at `path`, for the first rank to [`take`].
pub(super) fn offer(path: &Path) -> io::Result<()> {
    match rank() {
        None | Some(0) => File::create(path)
            .map(drop)
            .map_err(|it| cannot_write(path, &it)),
        Some(_) => Ok(()),
    }
}

/// The file at `path`, if no process has written to it.
fn take(path: &Path, has_launches: bool) -> Option<TraceFile> {
    let file = File::options().append(true).open(path).ok()?;
    // The lock ends with this handle. Where there are no locks, two processes could both take it.
    _ = file.lock();
    let mut trace = TraceFile::new(path.into(), has_launches);
    (file.metadata().ok()?.len() == 0 && trace.flush().is_ok()).then_some(trace)
}

impl Recorder {
    /// A root makes its file now. A child that never uses a GPU leaves none.
    pub fn start(path: PathBuf, has_launches: bool, root: u32) -> io::Result<Self> {
        let mut recorder = Self {
            path,
            has_launches,
            root,
            owner: process::id(),
            unclaimed: None,
            files: Vec::new(),
        };
        if recorder.owner == root && !recorder.is_on_offer() {
            let file = recorder.named(None);
            recorder.unclaimed.insert(file).flush()?;
        }
        Ok(recorder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_launches(&self) -> bool {
        self.has_launches
    }

    pub fn file(&mut self, device: usize) -> &mut TraceFile {
        if self.owner != process::id() {
            (self.owner, self.unclaimed, self.files) = (process::id(), None, Vec::new());
        }
        let known = self.files.iter().position(|(gpu, _)| *gpu == device);
        let index = known.unwrap_or_else(|| {
            let file = match self.files.is_empty() {
                true => self.first_file(),
                false => self.named(Some(device)),
            };
            self.files.push((device, file));
            self.files.len() - 1
        });
        &mut self.files[index].1
    }

    /// A failure is reported at the end.
    pub fn flush(&mut self) {
        for (_, file) in self
            .files
            .iter_mut()
            .filter(|_| self.owner == process::id())
        {
            _ = file.flush();
        }
    }

    /// Completes every file, whatever happens to the others.
    pub fn finish(self) -> io::Result<()> {
        let own = self
            .files
            .into_iter()
            .filter(|_| self.owner == process::id());
        Vec::from_iter(own.map(|(_, file)| file.finish()))
            .into_iter()
            .collect()
    }

    /// Whether the job's root has left the user's file for any process to take.
    fn is_on_offer(&self) -> bool {
        let inherited = env::var_os(crate::options::variable("trace"));
        env::var_os(STAND_IN).is_some()
            && inherited.as_deref() == Some(self.path.as_os_str())
            && matches!(rank(), None | Some(0))
    }

    fn first_file(&mut self) -> TraceFile {
        if self.is_on_offer() {
            let taken = take(&self.path, self.has_launches);
            // Whoever has the plain name stands in the root's place.
            self.root = taken.as_ref().map_or(0, |_| self.owner);
            self.unclaimed = taken;
        }
        self.unclaimed.take().unwrap_or_else(|| self.named(None))
    }

    /// The labels go before the extension, as in `job.rank1.gpu2.csv.gz`.
    fn named(&self, further_gpu: Option<usize>) -> TraceFile {
        let mut labels = Vec::from_iter(labels(self.owner == self.root));
        if labels == ["rank0"] {
            labels.clear();
        }
        labels.extend(further_gpu.map(|device| format!("gpu{device}")));
        let gzip = self.path.extension().filter(|&it| it == "gz");
        let plain = gzip.map_or_else(|| self.path.clone(), |_| self.path.with_extension(""));
        let mut name = OsString::from(plain.with_extension(""));
        for part in labels
            .iter()
            .map(OsStr::new)
            .chain(plain.extension())
            .chain(gzip)
        {
            name.extend([".".as_ref(), part]);
        }
        TraceFile::new(name.into(), self.has_launches)
    }
}
