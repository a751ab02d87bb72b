//! Tags, and the calls that move the memory behind live blocks, on every GPU at once.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use snugmem::cuda::internal::EVERY_STREAM;
use snugmem::internal::{ArenaId, DEFAULT_TAG};

use crate::gpu::{Pool, State, Table};
use crate::{Error, Gpu, Runtime, lock};

/// A tag, by a name that is kept for good. The default tag has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag(Option<&'static str>);

thread_local! {
    static CURRENT: Cell<Tag> = const { Cell::new(Tag::DEFAULT) };
}

/// Until some thread has had a tag, a request is spared the search for its thread's variables.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

impl Tag {
    /// cbindgen:ignore
    pub(crate) const DEFAULT: Self = Self(None);

    /// That of the blocks which a program asks of the driver. Nobody can name it, so it never sleeps.
    /// cbindgen:ignore
    pub(crate) const DRIVER: Self = Self(Some("CUDA driver calls"));

    #[inline]
    pub(crate) fn current() -> Self {
        match IS_IN_USE.load(Relaxed) {
            true => CURRENT.get(),
            false => Self::DEFAULT,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.unwrap_or(DEFAULT_TAG)
    }

    /// Gives this tag to the blocks and private pools that this thread makes from now on.
    /// Returns the tag that they had.
    pub fn make_current(self) -> Self {
        IS_IN_USE.store(true, Relaxed);
        CURRENT.replace(self)
    }
}

impl Table {
    /// The arena for the blocks that have `tag` and no private pool.
    pub(crate) fn arena_of(&mut self, tag: Tag, pool: &mut Pool) -> ArenaId {
        *(self.tags.entry(tag)).or_insert_with(|| pool.open_arena(tag.name()))
    }
}

impl Runtime {
    /// The tag with this name, which is made if need be.
    pub fn tag(&self, name: &str) -> Tag {
        let tags = &mut lock(&self.setup).tags;
        if name != DEFAULT_TAG && !tags.contains(name) {
            tags.insert(String::from(name).leak());
        }
        Tag(tags.get(name).copied())
    }

    /// Puts `tags` to sleep, or all, and those in `discard` too, whose contents are not saved.
    ///
    /// # Safety
    ///
    /// Nothing may use the blocks of those tags until they wake.
    pub unsafe fn sleep(&self, tags: Option<&[&str]>, discard: &[&str]) -> Result<(), Error> {
        let (mut save, discard) = (self.open_tags(tags)?, self.open_tags(Some(discard))?);
        save.retain(|name| !discard.contains(name));
        for gpu in self.opened() {
            gpu.wait_or_refuse("sleep")?;
            let State { pool, table } = &*gpu.lock();
            let shared = table.blocks.values().filter(|live| live.share.is_some());
            let mut tags = shared.map(|live| pool.describe(live.id).0);
            if tags.any(|tag| save.contains(&tag) || discard.contains(&tag)) {
                return Err(Error::Shared);
            }
        }
        // Saving can be undone, so every GPU does that before any discards.
        let mut were_awake = Vec::new();
        let saved = self.opened().try_for_each(|gpu| {
            let asleep = gpu.lock().pool.sleeping_tags();
            let awake = save
                .iter()
                .filter(|&name| !asleep.iter().any(|it| it == name));
            were_awake.push((gpu, Vec::from_iter(awake.copied())));
            gpu.change(|pool| pool.sleep(Some(&save), &[]))
        });
        let finished = were_awake.iter().try_for_each(|(gpu, tags)| match saved {
            Ok(()) => gpu.change(|pool| pool.sleep(Some(&[]), &discard)),
            Err(_) => gpu.change(|pool| pool.wake(Some(tags))),
        });
        saved.and(finished)
    }

    /// Wakes `tags`, or all. After a failure, the GPUs before the one that failed are awake.
    pub fn wake(&self, tags: Option<&[&str]>) -> Result<(), Error> {
        let tags = self.open_tags(tags)?;
        self.opened().try_for_each(|gpu| {
            gpu.wait_or_refuse("wake")?;
            gpu.change(|pool| pool.wake(Some(&tags)))
        })
    }

    /// Moves spilled blocks back to their GPUs as far as there is room, and returns their size.
    ///
    /// # Safety
    ///
    /// Nothing may queue work on any block during the call.
    pub unsafe fn unspill(&self) -> Result<u64, Error> {
        let spilled = (self.opened()).filter(|gpu| gpu.lock().pool.stats().spilled_bytes > 0);
        let moved = spilled.map(|gpu| {
            gpu.wait_or_refuse("unspill")
                .and_then(|()| gpu.change(Pool::unspill))
        });
        moved.sum()
    }

    /// Gives back the host memory that was kept for the next spill or sleep, and returns its size.
    pub fn trim_host(&self) -> Result<u64, Error> {
        let holders = (self.opened()).filter(|gpu| gpu.lock().pool.stats().host_bytes > 0);
        (holders.map(|gpu| gpu.settle().and_then(|()| gpu.change(Pool::trim_host)))).sum()
    }

    /// The tags with these names, or all. Every pool knows them afterwards.
    fn open_tags(&self, names: Option<&[&str]>) -> Result<Vec<&'static str>, Error> {
        let mut known = lock(&self.setup).tags.clone();
        known.insert(DEFAULT_TAG);
        let find = |&name: &&str| {
            let found = known.get(name).copied();
            found.ok_or_else(|| snugmem::Error::UnknownTag(name.into()))
        };
        let tags: Vec<_> = match names {
            Some(names) => names.iter().map(find).collect::<Result<_, _>>()?,
            None => known.iter().copied().collect(),
        };
        for gpu in self.opened() {
            let State { pool, table } = &mut *gpu.lock();
            for &name in tags.iter().filter(|&&name| name != DEFAULT_TAG) {
                table.arena_of(Tag(Some(name)), pool);
            }
        }
        Ok(tags)
    }
}

impl Gpu {
    /// Waits for the GPU with no lock held, so that the wait under the lock is short.
    fn wait_or_refuse(&self, call: &'static str) -> Result<(), Error> {
        let has_waited = self.device.wait_for(EVERY_STREAM)?;
        has_waited.then_some(()).ok_or(Error::Capturing(call))
    }
}
