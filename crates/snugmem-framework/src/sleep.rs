//! Tags, and the calls that move the memory behind live blocks, on every device at once.

use std::cell::Cell;
use std::sync::Arc;

use snugmem::Arena;

use crate::allocator::Device;
use crate::books::{Block, Books};
use crate::routed::Routed;
use crate::{Allocator, Error, Gpu};

/// A tag, by its place among the names in the books.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(usize);

thread_local! {
    static CURRENT: Cell<Tag> = const { Cell::new(Tag::DEFAULT) };
}

impl Tag {
    pub(crate) const DEFAULT: Self = Self(0);
    pub(crate) const DEFAULT_NAME: &str = "default";

    #[inline]
    pub(crate) fn current() -> Self {
        CURRENT.get()
    }

    /// Gives this tag to the blocks and private pools that this thread makes from now on.
    /// Returns the tag that they had.
    pub fn make_current(self) -> Self {
        CURRENT.replace(self)
    }
}

impl<G: Gpu> Books<G> {
    pub(crate) fn name(&self, tag: Tag) -> &str {
        &self.tags[tag.0]
    }

    fn find(&self, name: &str) -> Result<Tag, snugmem::Error> {
        let at = self.tags.iter().position(|other| other == name);
        at.map(Tag)
            .ok_or_else(|| snugmem::Error::UnknownTag(name.into()))
    }
}

impl<G: Gpu> Allocator<G> {
    /// The tag with this name, which is made if need be.
    pub fn tag(&self, name: &str) -> Tag {
        let mut books = self.books();
        books.find(name).unwrap_or_else(|_| {
            books.tags.push(name.into());
            Tag(books.tags.len() - 1)
        })
    }

    /// Puts `tags` to sleep, or all, and those in `discard` too, whose contents are not saved.
    ///
    /// # Errors
    ///
    /// As for a pool's `sleep`. Also during a capture, and while a block is shared.
    ///
    /// # Safety
    ///
    /// Nothing may use the blocks of those tags until they wake.
    pub unsafe fn sleep(&self, tags: Option<&[&str]>, discard: &[&str]) -> Result<(), Error> {
        let named = self.open_tags(tags, discard)?;
        if self
            .books()
            .blocks
            .values()
            .any(|block: &Block| block.is_shared && named.contains(&block.tag))
        {
            return Err(Error::Shared);
        }
        let names: Vec<String> = named
            .iter()
            .map(|&tag| self.books().name(tag).into())
            .collect();
        let save = names
            .iter()
            .map(String::as_str)
            .filter(|name| !discard.contains(name));
        let save: Vec<&str> = save.collect();

        // Saving can be undone, so every device does that before any discards.
        let mut slept = Vec::new();
        let saved = self.on_each_device(|device| {
            self.reclaim_or_refuse(device, "sleep")?;
            let asleep = device.pool.sleeping_tags();
            let were_awake = save
                .iter()
                .filter(|&name| !asleep.iter().any(|it| it == name));
            slept.push(were_awake.copied().collect::<Vec<_>>());
            // SAFETY: the caller's promise, and no page is exported.
            Ok(unsafe { device.pool.sleep_tags(&save, &[]) }?)
        });
        let mut slept = slept.iter();
        let finished = self.on_each_device(|device| {
            Ok(match (&saved, slept.next()) {
                // SAFETY: as above.
                (Ok(()), _) => unsafe { device.pool.sleep_tags(&[], discard) },
                (Err(_), tags) => device.pool.wake_tags(tags.map_or(&[], Vec::as_slice)),
            }?)
        });
        saved.and(finished)
    }

    /// Wakes `tags`, or all.
    ///
    /// # Errors
    ///
    /// As for a pool's `wake`, and during a capture. The devices before the one that failed are awake.
    pub fn wake(&self, tags: Option<&[&str]>) -> Result<(), Error> {
        self.open_tags(tags, &[])?;
        self.on_each_device(|device| {
            self.reclaim_or_refuse(device, "wake")?;
            Ok(tags.map_or_else(|| device.pool.wake(), |tags| device.pool.wake_tags(tags))?)
        })
    }

    /// Moves spilled blocks back to their devices as far as there is room, and returns their size.
    ///
    /// # Errors
    ///
    /// When the driver fails, and during a capture.
    ///
    /// # Safety
    ///
    /// Nothing may queue work on any block during the call.
    pub unsafe fn unspill(&self) -> Result<u64, Error> {
        let mut bytes = 0;
        self.on_each_device(|device| {
            if device.pool.stats().spilled_bytes > 0 {
                self.reclaim_or_refuse(device, "unspill")?;
                // SAFETY: the caller's promise.
                bytes += unsafe { device.pool.unspill() }?;
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Gives back the host memory that was kept for the next spill or sleep, and returns its size.
    ///
    /// # Errors
    ///
    /// When the driver fails.
    pub fn trim_host(&self) -> Result<u64, Error> {
        let mut bytes = 0;
        self.on_each_device(|device| {
            if device.pool.stats().host_bytes > 0 {
                self.reclaim(device)?;
                bytes += device.pool.trim_host()?;
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Gives back the pages that have stood idle since the last sweep.
    ///
    /// # Errors
    ///
    /// When the driver fails.
    pub fn sweep(&self) -> Result<(), Error> {
        self.on_each_device(|device| {
            // No capture can begin while the books are locked, so no fence lands in one.
            let books = self.books();
            if books.accounts[device.number].diversions > 0 {
                return Ok(());
            }
            device.pool.poll();
            drop(books);
            Ok(device.pool.sweep()?)
        })
    }

    /// A device's arena for the blocks that have `tag` and no private pool.
    pub(crate) fn tagged(&self, device: &Device<G>, tag: Tag) -> Arc<Arena<Routed<G>>> {
        let Books { accounts, tags, .. } = &mut *self.books();
        let entry = accounts[device.number].tagged.entry(tag);
        Arc::clone(entry.or_insert_with(|| Arc::new(device.pool.tagged(&tags[tag.0]))))
    }

    /// The tags in `names`, or all, and those in `more`. Every pool knows them afterwards.
    fn open_tags(&self, names: Option<&[&str]>, more: &[&str]) -> Result<Vec<Tag>, Error> {
        let books = self.books();
        let named = names.unwrap_or_default().iter().chain(more);
        let mut tags = named
            .map(|name| books.find(name))
            .collect::<Result<Vec<_>, _>>()?;
        if names.is_none() {
            tags = (0..books.tags.len()).map(Tag).collect();
        }
        drop(books);
        for device in self.opened() {
            tags.iter().for_each(|&tag| drop(self.tagged(device, tag)));
        }
        Ok(tags)
    }

    fn reclaim_or_refuse(&self, device: &Device<G>, call: &'static str) -> Result<(), Error> {
        self.reclaim(device)?
            .then_some(())
            .ok_or(Error::Diverted(call))
    }
}
