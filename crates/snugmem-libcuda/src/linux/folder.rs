//! The folder that a job has first in its library path.
//!
//! ```text
//! snugmem-run-HASH/libcuda.so.1            the stand-in
//!                  libcuda.so              a link to it
//!                  libsnugmem-driver.so    a link to the real driver
//!                  libsnugmem-witness.so   what is preloaded
//! ```

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io, process};

use rustix::fs::{StatVfsMountFlags, statvfs};
use snugmem::cuda::internal::DRIVER_ALIAS;

const STAND_IN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand-in.so"));
const WITNESS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/witness.so"));
pub const WITNESS_NAME: &str = "libsnugmem-witness.so";

/// The folder for this build and this driver: in the user's cache if that will do, or else among
/// the temporary files. It outlasts the job, whose children may start at any time.
pub fn make(driver: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (STAND_IN, WITNESS, driver).hash(&mut hasher);
    let name = format!("snugmem-run-{:016x}", hasher.finish());

    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|it| it.is_absolute());
    let cache = cache
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .filter(|it| it.is_absolute());
    let temporary = env::temp_dir().join(format!("snugmem-{}", user()));
    let mut refusals = Vec::new();
    for parent in cache
        .map(|it| it.join("snugmem"))
        .into_iter()
        .chain([temporary])
    {
        match private(&parent.join(&name)).and_then(|folder| fill(&folder, driver).map(|()| folder))
        {
            Ok(folder) => return Ok(folder),
            Err(error) => refusals.push(format!("{}: {error}", parent.display())),
        }
    }
    let refusals = refusals.join("; ");
    Err(io::Error::other(format!(
        "its libraries cannot be stored ({refusals}): set XDG_CACHE_HOME to a folder of your own"
    )))
}

/// Makes a folder from which code can be loaded, and in which nobody else can have put any.
fn private(folder: &Path) -> io::Result<PathBuf> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let folder = folder.canonicalize()?;
    for (height, path) in folder.ancestors().enumerate() {
        let status = path.symlink_metadata()?;
        let is_safe = match height {
            0 => status.uid() == user() && status.mode() & 0o077 == 0,
            // In a sticky folder, such as /tmp, others cannot replace what is ours.
            _ => {
                is_trusted(status.uid())
                    && (status.mode() & 0o022 == 0 || status.mode() & 0o1000 != 0)
            }
        };
        if !is_safe {
            return Err(io::Error::other(format!(
                "others can change {}",
                path.display()
            )));
        }
    }
    if folder
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|byte| b" :;$".contains(byte))
    {
        return Err(io::Error::other(
            "the loader cannot take a path with a space, `:`, `;` or `$`",
        ));
    }
    if statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("its file system does not allow programs"));
    }
    Ok(folder)
}

/// In a container with users of its own, what the host's root owns seems to be nobody's.
fn is_trusted(owner: u32) -> bool {
    const NOBODY: u32 = 65534;
    [0, NOBODY, user()].contains(&owner)
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Adds what is missing. Each file is renamed into place, so that other ranks never load half of one.
fn fill(folder: &Path, driver: &Path) -> io::Result<()> {
    let add = |name: &str, make: &dyn Fn(&Path) -> io::Result<()>| {
        let (path, partial) = (
            folder.join(name),
            folder.join(format!(".{name}.{}", process::id())),
        );
        if path.exists() {
            return Ok(());
        }
        let outcome = make(&partial).and_then(|()| fs::rename(&partial, &path));
        outcome.inspect_err(|_| _ = fs::remove_file(&partial))
    };
    add(DRIVER_ALIAS, &|path| symlink(driver, path))?;
    add("libcuda.so.1", &|path| fs::write(path, STAND_IN))?;
    add("libcuda.so", &|path| symlink("libcuda.so.1", path))?;
    add(WITNESS_NAME, &|path| fs::write(path, WITNESS))
}
