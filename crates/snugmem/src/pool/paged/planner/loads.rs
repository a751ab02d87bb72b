//! Which requests look like the loading of a model, or of an optimizer's state.
//!
//! Such blocks live long, and are later freed in any pattern, as when every other one is offloaded.
//! If they shared large pages, the survivors would keep them all.
//!
//! A load is a pool's first run of large blocks with no large free, or any later one that is long.
//! A run that begins as an earlier one did is a step's list of temporaries, and no load.

/// A run is long from this many blocks on. A layer of a forward pass makes fewer.
const LONG_RUN: u32 = 16;
/// How many of the latest long runs are remembered.
const REMEMBERED: usize = 16;
/// A job whose every step has a long run of new sizes must not pay for a load each time. So after
/// this many loads, there is one more for every [`BLOCKS_FOR_A_LOAD`] large blocks.
const FIRST_LOADS: u64 = 16;
const BLOCKS_FOR_A_LOAD: u64 = 1 << 15;

#[derive(Debug)]
pub(in crate::pool::paged) struct Loads {
    is_on: bool,
    is_loading: bool,
    /// The blocks of this run, until it is long.
    run: u32,
    /// A hash of their sizes.
    signature: u64,
    /// The addresses of its last two blocks, the later first. A free makes both zero.
    latest: [u64; 2],
    /// The signatures of earlier long runs, the latest first.
    seen: [u64; REMEMBERED],
    blocks: u64,
    loads: u64,
}

impl Loads {
    /// Unless it `is_on`, nothing is ever a load.
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            is_loading: is_on,
            run: 0,
            signature: 0,
            latest: [0; 2],
            seen: [0; REMEMBERED],
            blocks: 0,
            loads: 0,
        }
    }

    /// Whether the next large block is part of a load.
    #[inline]
    pub fn is_loading(&self) -> bool {
        self.is_loading
    }

    #[inline]
    pub fn note_block(&mut self, address: u64, size: u64) {
        (self.blocks, self.latest) = (self.blocks + 1, [address, self.latest[0]]);
        if self.run < LONG_RUN {
            self.run += 1;
            self.signature =
                (self.signature.rotate_left(5) ^ size).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            if self.run == LONG_RUN {
                self.judge();
            }
        }
    }

    /// The run goes on if one of its last two blocks is freed and the other stays, as when a weight
    /// is converted from a temporary, or filled from one.
    #[inline]
    pub fn note_free(&mut self, address: u64) {
        let latest = core::mem::take(&mut self.latest);
        if latest[1] == 0 || !latest.contains(&address) {
            (self.run, self.signature, self.is_loading) = (0, 0, false);
        } else if self.run < LONG_RUN {
            self.run -= 1;
        }
    }

    #[cold]
    fn judge(&mut self) {
        let known = self.seen.iter().position(|&it| it == self.signature);
        self.seen[..=known.unwrap_or(REMEMBERED - 1)].rotate_right(1);
        self.seen[0] = self.signature;
        self.is_loading = self.is_on
            && known.is_none()
            && self.loads < FIRST_LOADS + self.blocks / BLOCKS_FOR_A_LOAD;
        self.loads += u64::from(self.is_loading);
    }
}
