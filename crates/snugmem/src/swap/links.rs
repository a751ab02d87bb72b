//! Pointers that lie in device memory, as the tables of batched kernels do. A launch that names
//! their holder reaches their targets too.
//!
//! | How a pointer got there | How it is known |
//! |---|---|
//! | A copy from the host | The words of the copy are read |
//! | A copy from another holder | Its links are copied |
//! | A kernel | It is guessed: a small block may have the addresses of the large ones beside which it was first named |

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::iter;
use core::ops::Range;

use super::blocks::{Block, Blocks, Key, Named};
use super::{Map, Set};

/// Most such small blocks are plain results. So a guess holds for this many launches, and after
/// that only for one that names no large block, and must find its work elsewhere.
const GUESSED_FOR: u64 = 16;

/// A block's first address and its key, which tells it from a later one there.
type Target = (u64, Key);

/// The large blocks of the launch that first named a small one.
#[derive(Debug)]
struct Guess {
    /// An address in the small block. A graph may name only a part of it.
    holder: u64,
    launch: u64,
    targets: Vec<Target>,
}

#[derive(Debug, Default)]
pub(super) struct Links {
    /// By the address of the pointer. One is here only while its holder lives.
    copied: BTreeMap<u64, Target>,
    /// For each small block that has been named.
    guessed: Map<Key, Guess>,
    launches: u64,
}

impl Links {
    /// Notes that the bytes of `to` now have these `words`, each with its address.
    pub fn write(&mut self, to: Range<u64>, words: &[(u64, u64)], blocks: &Blocks) {
        let target = |&(at, word)| {
            let (extent, block) = blocks.around(word)?;
            Some((at, (extent.start, block.key)))
        };
        self.replace(to, words.iter().filter_map(target), blocks);
    }

    /// Notes that the bytes of `from` have been copied to the address `to`.
    pub fn copy(&mut self, from: Range<u64>, to: u64, blocks: &Blocks) {
        let moved =
            (self.copied.range(from.clone())).map(|(at, &target)| (to + (at - from.start), target));
        let moved = Vec::from_iter(moved);
        self.replace(to..to + (from.end - from.start), moved.into_iter(), blocks);
    }

    pub fn remove_block(&mut self, key: Key, addresses: Range<u64>) {
        self.guessed.remove(&key);
        self.clear(addresses);
    }

    /// Adds to `named` the further blocks that a launch which names those may reach.
    pub fn follow(&mut self, named: &mut Vec<Named>, blocks: &Blocks) {
        let (own, mut seen) = (named.len(), BTreeSet::new());
        let has_large = named.iter().any(|it| it.key.is_some() && !it.is_small);
        self.launches += 1;
        let mut at = 0;
        while let Some(holder) = named.get(at).cloned() {
            at += 1;
            let guess =
                (holder.key.filter(|_| holder.is_small)).and_then(|it| self.guessed.get(&it));
            let guess = guess.filter(|it| !has_large || self.launches - it.launch <= GUESSED_FOR);
            let guessed = guess.into_iter().flat_map(|it| &it.targets);
            let copied = (!self.copied.is_empty()).then(|| self.copied.range(holder.extent));
            for &(address, key) in copied.into_iter().flatten().map(|it| it.1).chain(guessed) {
                let live = blocks.name_block(address).filter(|it| it.key == Some(key));
                named.extend(live.filter(|_| seen.insert(key)));
            }
        }
        let keyed = |is_small: bool| {
            let alike = named[..own]
                .iter()
                .filter(move |it| it.is_small == is_small);
            alike.filter_map(|it| Some((&it.extent, it.key?)))
        };
        for (extent, key) in keyed(true) {
            self.guessed.entry(key).or_insert_with(|| Guess {
                holder: extent.start,
                launch: self.launches,
                targets: keyed(false).map(|(it, key)| (it.start, key)).collect(),
            });
        }
    }

    /// The blocks into which pointers have been copied.
    pub fn holders<'a>(&self, blocks: &'a Blocks) -> impl Iterator<Item = (Range<u64>, &'a Block)> {
        let first_from = |at| blocks.around(*self.copied.range(at..).next()?.0);
        iter::successors(first_from(0), move |(extent, _)| first_from(extent.end))
    }

    /// An address in each small block that may point to one of `keys`.
    pub fn guessed_to_reach(&self, keys: &Set<Key>) -> impl Iterator<Item = u64> {
        let reaches = |it: &&Guess| it.targets.iter().any(|(_, key)| keys.contains(key));
        (self.guessed.values().filter(reaches)).map(|it| it.holder)
    }

    /// A link that lies in no block is left out, or the next block there would inherit it.
    fn replace(
        &mut self,
        addresses: Range<u64>,
        links: impl Iterator<Item = (u64, Target)>,
        blocks: &Blocks,
    ) {
        self.clear(addresses);
        (self.copied).extend(links.filter(|&(at, _)| blocks.around(at).is_some()));
    }

    fn clear(&mut self, addresses: Range<u64>) {
        self.copied
            .extract_if(addresses, |_, _| true)
            .for_each(drop);
    }
}
