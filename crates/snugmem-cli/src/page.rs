//! Where `explain --html` writes. Nothing of the user's may be lost there.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use snugmem_trace::Explanation;
use tempfile::NamedTempFile;

use crate::Error;

/// Enough of a page to tell whose it is.
const HEAD_BYTES: u64 = 4096;
const OUR_TITLE: &str = "<title>snugmem explain</title>";
/// PyTorch's viewer has a snapshot under this name.
const IN_VIEWER: &str = "local_files";

/// A place that has been checked, before the work begins.
pub(crate) enum Place {
    /// A device or a pipe.
    Stream(PathBuf),
    /// A file, which the page replaces only once it is whole.
    File(PathBuf),
}

impl Place {
    pub(crate) fn check(name: &Path, input: &Path) -> Result<Self, Error> {
        let failed = |error| Error::Page(name.into(), error);
        let path = match fs::metadata(name) {
            Ok(found) if found.is_dir() => return Err(failed(io::ErrorKind::IsADirectory.into())),
            Ok(found) if !found.is_file() => return Ok(Self::Stream(name.into())),
            Ok(_) => name.canonicalize().map_err(failed)?,
            Err(_) => std::path::absolute(name).map_err(failed)?,
        };
        if input.canonicalize().is_ok_and(|input| input == path) {
            return Err(Error::PageOver(name.into(), "the input"));
        }
        if path.exists() && !may_replace(&path).map_err(failed)? {
            return Err(Error::PageOver(name.into(), "no earlier page"));
        }
        beside(&path).map(|_| Self::File(path)).map_err(failed)
    }

    pub(crate) fn write(&self, explanation: &Explanation) -> Result<(), Error> {
        let (Self::Stream(path) | Self::File(path)) = self;
        let written = match self {
            Self::Stream(_) => File::create(path).and_then(|file| explanation.write_html(file)),
            Self::File(_) => beside(path).and_then(|file| {
                explanation.write_html(file.as_file())?;
                Ok(file.persist(path).map(drop)?)
            }),
        };
        written.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Error::Output(error),
            _ => Error::Page(path.clone(), error),
        })
    }
}

/// Whether a file is empty, a page of ours, or named as a page and with no snapshot in it.
fn may_replace(path: &Path) -> io::Result<bool> {
    let mut head = Vec::new();
    // A file that the user has made read-only must not be replaced by way of its folder.
    let file = File::options().read(true).write(true).open(path)?;
    file.take(HEAD_BYTES).read_to_end(&mut head)?;
    let is_named_so = (path.extension())
        .is_some_and(|it| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm"));
    let head = String::from_utf8_lossy(&head);
    Ok(head.is_empty() || head.contains(OUR_TITLE) || is_named_so && !head.contains(IN_VIEWER))
}

/// A temporary file in the folder of `path`, with the permissions that a file there has or would get.
fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    let file = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    if let Ok(earlier) = fs::metadata(path) {
        file.as_file().set_permissions(earlier.permissions())?;
    }
    Ok(file)
}
