//! Which block an address lies in.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use super::Set;
use super::slot::slots_of;

/// Most words of a kernel's arguments lie in no region of this size that has had a block.
const REGION: u64 = 256 << 20;

/// Names a block for good. Later blocks have higher ones.
pub(super) type Key = u64;

#[derive(Debug)]
pub(super) struct Block {
    pub end: u64,
    pub key: Key,
    /// A small block has no slot. It is known for its pointers, and to tell launches apart.
    pub is_small: bool,
    /// Whether it holds its slots until its free.
    pub is_kept: bool,
}

/// What a launch names. It has no key if it is no live block, as in a frozen arena.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Named {
    pub extent: Range<u64>,
    pub key: Option<Key>,
    pub is_small: bool,
}

#[derive(Debug, Default)]
pub(super) struct Blocks {
    /// By address.
    live: BTreeMap<u64, Block>,
    /// The addresses that blocks have ever had, over [`REGION`].
    regions: Set<u64>,
    /// The start and the end of the blocks that were freed in frozen arenas, joined where they
    /// overlap. PyTorch hands such addresses to kernels again, with no new block.
    former: BTreeMap<u64, u64>,
    next_key: Key,
}

impl Blocks {
    pub fn add(&mut self, addresses: &Range<u64>, is_small: bool) -> Key {
        self.next_key += 1;
        self.regions.extend(slots_of(addresses, REGION));
        let block = Block {
            end: addresses.end,
            key: self.next_key,
            is_small,
            is_kept: false,
        };
        self.live.insert(addresses.start, block);
        self.next_key
    }

    pub fn remove(&mut self, address: u64, is_frozen: bool) -> Option<Block> {
        let block = self.live.remove(&address)?;
        if is_frozen && !block.is_small {
            let start = self.former_around(address).map_or(address, |it| it.start);
            let covered = self.former.extract_if(start..block.end, |_, _| true);
            let end = covered.fold(block.end, |end, (_, its_end)| end.max(its_end));
            self.former.insert(start, end);
        }
        Some(block)
    }

    /// Forgets the freed blocks within `addresses`.
    pub fn thaw(&mut self, addresses: &Range<u64>) {
        self.former.retain(|start, _| !addresses.contains(start));
    }

    pub fn len(&self) -> usize {
        self.live.len()
    }

    /// The addresses of the blocks that were freed in frozen arenas.
    pub fn former(&self) -> impl Iterator<Item = Range<u64>> {
        self.former.iter().map(|(&start, &end)| start..end)
    }

    pub fn get_mut(&mut self, address: u64) -> Option<&mut Block> {
        self.live.get_mut(&address)
    }

    /// The live blocks that touch `addresses`, the last first.
    pub fn touching(&self, addresses: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Block)> {
        let below = self.live.range(..addresses.end).rev();
        let touching = below.take_while(move |(_, block)| block.end > addresses.start);
        touching.map(|(&start, block)| (start..block.end, block))
    }

    /// The addresses and the record of the live block that `address` lies in.
    pub fn around(&self, address: u64) -> Option<(Range<u64>, &Block)> {
        self.regions.get(&(address / REGION))?;
        // Most pointers are to a block's start, which is far quicker to look up than a range.
        let (&start, block) = (self.live.get_key_value(&address))
            .or_else(|| self.live.range(..address).next_back())?;
        (address < block.end).then_some((start..block.end, block))
    }

    /// The live block that `address` lies in.
    pub fn name_block(&self, address: u64) -> Option<Named> {
        self.around(address).map(|(extent, block)| Named {
            extent,
            key: Some(block.key),
            is_small: block.is_small,
        })
    }

    /// Addresses that were a block's, with the key of the one that has the first of them now.
    pub fn name_extent(&self, extent: Range<u64>) -> Named {
        let live = self.name_block(extent.start);
        let (key, is_small) = live.map_or((None, false), |it| (it.key, it.is_small));
        Named {
            extent,
            key,
            is_small,
        }
    }

    /// The blocks that `addresses` lie in, with the freed ones of frozen arenas, in order.
    pub fn name_around(&self, addresses: &[u64]) -> Vec<Named> {
        let mut named = Vec::with_capacity(addresses.len().min(8));
        named.extend(addresses.iter().filter_map(|&it| self.name_block(it)));
        if !self.former.is_empty() {
            let former = addresses.iter().filter_map(|&it| self.former_around(it));
            named.extend(former.map(|it| self.name_extent(it)));
        }
        named.sort_unstable_by_key(|it| (it.extent.start, it.extent.end));
        named.dedup();
        named
    }

    /// The addresses of the freed blocks of a frozen arena that `address` lies in.
    fn former_around(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.former.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }
}
