//! One slot: where its contents are, and which work uses it.
//!
//! ```text
//!            fetch               map               unmap
//! Away ──▶ Arriving ──▶ Standby ──────▶ Mapped ──────────▶ Unsaved
//!  ▲ ▲                   │   ▲                               │
//!  │ └── its frame goes ─┘   └────────── Leaving ◀───────────┘
//!  ▼                                              digest, save
//! InPlace
//! ```

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use super::Work;
use super::queues::Uses;
use crate::storage::{Digests, PIECES};

/// A slot's first address, over the size of a page.
pub(super) type SlotId = u64;
/// The number that `memory` has given a page.
pub(super) type PageId = usize;
/// A set of a slot's pieces, with a bit for each.
pub(super) type Pieces = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "`InPlace` is the term")]
pub(super) enum Place {
    /// It has no frame. Its contents, if it has any, are in its copy.
    #[default]
    Away,
    /// Its contents are being copied into its frame.
    Arriving,
    /// Its frame and its copy both have its contents. It can be mapped, or lose its frame, at once.
    Standby,
    /// Its frame is mapped.
    Mapped,
    /// Its frame is unmapped, and has contents that its copy may lack.
    Unsaved,
    /// Those are being hashed and copied out.
    Leaving,
    /// Its copy is mapped, and kernels reach that over the bus.
    InPlace,
    /// The driver is mapping or unmapping it.
    Changing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Rest {
    #[default]
    Awake,
    Saved,
    /// It is asleep, and needs no page.
    Discarded,
}

/// A host page, and what it is known to have.
#[derive(Debug)]
pub(super) struct HostCopy {
    pub page: PageId,
    /// The pieces that it has, as they were when they were last copied out.
    pub saved: Pieces,
    /// Their digests, unless a kernel may have written to the page itself.
    pub digests: Option<Box<Digests>>,
}

#[derive(Debug, Default)]
pub(crate) struct Slot {
    pub(super) place: Place,
    pub(super) rest: Rest,
    /// The pieces that live blocks touch, and the frozen ones.
    pub(super) live: Pieces,
    /// Those that freed blocks of a frozen arena touched.
    pub(super) frozen: Pieces,
    /// While it is not mapped, the pieces that may have been written, and may still be read.
    pub(super) contents: Pieces,
    /// Its device page.
    pub(super) frame: Option<PageId>,
    pub(super) copy: Option<HostCopy>,
    /// The passes and the kept blocks that need it mapped.
    pub(super) holds: u32,
    pub(super) uses: Uses,
    pub(super) last_use: Work,
    /// Whether its last eviction found nothing to copy, as with weights.
    pub(super) was_clean: bool,
}

impl Slot {
    pub(super) fn is_mapped(&self) -> bool {
        matches!(self.place, Place::Mapped | Place::InPlace)
    }

    /// Whether its contents are on the host, and no frame has them.
    pub(super) fn is_swapped(&self) -> bool {
        let is_away = self.place == Place::Away && self.contents != 0;
        self.rest == Rest::Awake && (is_away || self.place == Place::InPlace)
    }

    /// Whether it needs a page.
    pub(super) fn is_occupied(&self) -> bool {
        self.live != 0 && self.rest != Rest::Discarded
    }

    /// Its frame and its copy, while contents pass between them.
    pub(super) fn pages(&self) -> [PageId; 2] {
        let copy = self.copy.as_ref().map(|copy| copy.page);
        [self.frame, copy].map(|page| page.expect("a transfer has both its pages"))
    }

    /// The pieces of its contents that must be copied out, if they have these digests. With none
    /// given, those that must be whatever their digests.
    pub(super) fn unsaved(&self, new: Option<&Digests>) -> Pieces {
        let Some(HostCopy {
            saved,
            digests: Some(old),
            ..
        }) = &self.copy
        else {
            return self.contents;
        };
        let changed = (0..PIECES).filter(|&at| new.is_some_and(|new| new[at] != old[at]));
        self.contents & changed.fold(!saved, |all, at| all | 1 << at)
    }

    pub(super) fn check_invariants(&self) {
        use Place::*;
        assert_eq!(self.frozen & !self.live, 0);
        let has_frame = !matches!(self.place, Away | InPlace);
        assert!(self.place == Changing || self.frame.is_some() == has_frame);
        assert!(self.copy.is_some() || !matches!(self.place, Arriving | Leaving | InPlace));
        if matches!(self.place, Away | Arriving | Standby) {
            let saved = self.copy.as_ref().map_or(0, |copy| copy.saved);
            assert_eq!(self.contents & !saved, 0, "its contents are in its copy");
        }
    }
}

/// The pieces that `bytes` of a page touch. They must not be empty.
pub(super) fn pieces_in(bytes: Range<u64>, page: u64) -> Pieces {
    let piece = page / PIECES as u64;
    Pieces::MAX << (bytes.start / piece)
        & Pieces::MAX >> (PIECES as u64 - bytes.end.div_ceil(piece))
}

pub(super) fn bytes_of(pieces: Pieces, page: u64) -> u64 {
    u64::from(pieces.count_ones()) * (page / PIECES as u64)
}

/// The bytes of a page that `pieces` are, with neighbours joined.
pub(super) fn runs_of(mut pieces: Pieces, page: u64) -> Vec<Range<u64>> {
    let (piece, mut runs) = (page / PIECES as u64, Vec::new());
    while pieces != 0 {
        let first = pieces.trailing_zeros();
        let end = first + (pieces >> first).trailing_ones();
        runs.push(u64::from(first) * piece..u64::from(end) * piece);
        pieces &= Pieces::MAX.unbounded_shl(end);
    }
    runs
}

/// The slots that `addresses` touch.
pub(super) fn slots_of(addresses: &Range<u64>, page: u64) -> Range<SlotId> {
    addresses.start / page..addresses.end.div_ceil(page)
}

#[test]
fn pieces_cover_their_bytes_and_no_whole_piece_more() {
    let page = 64 * 1024;
    assert_eq!(pieces_in(0..page, page), Pieces::MAX);
    assert_eq!(pieces_in(1023..2049, page), 0b111);
    assert_eq!(pieces_in(page - 1..page, page), 1 << 63);
    let runs = [0..1024, 2048..4096, page - 1024..page];
    assert_eq!(runs_of(1 << 63 | 0b1101, page), runs);
    assert_eq!(bytes_of(Pieces::MAX, page), page);
}
