//! The bytes that mark a block as its owner's.

use std::ops::Range;

const WORD: usize = size_of::<u64>();

/// The distance between stamps. A block up to this size is filled whole.
const STRIDE: usize = 64 << 10;

/// Bytes in a stamp.
const STAMP: usize = 64;

/// The contents of one block. A large block has only stamps: at its ends, and at every stride.
///
/// The stamps fall on addresses that are multiples of the stride, so two blocks that share a
/// stride of memory write over each other's stamp, wherever they start.
#[derive(Clone, Copy, Debug)]
pub(in crate::replay) struct Pattern {
    tag: u64,
    /// The offset of the first stamp within the block. It stays the same if the block moves.
    phase: usize,
}

impl Pattern {
    /// The pattern for a block that is filled at `address`.
    pub(in crate::replay) fn new(tag: u64, address: u64) -> Self {
        let phase = (address.wrapping_neg() % STRIDE as u64) as usize;
        Self { tag, phase }
    }

    pub(in crate::replay) fn write(self, block: &mut [u8]) {
        for word in self.words(block.len()) {
            block[word.clone()].copy_from_slice(&self.value(word.start)[..word.len()]);
        }
    }

    /// The offset of a word that is not as it was written, if there is one.
    pub(in crate::replay) fn find_damage(self, block: &[u8]) -> Option<usize> {
        self.words(block.len())
            .find(|word| block[word.clone()] != self.value(word.start)[..word.len()])
            .map(|word| word.start)
    }

    /// The words that carry the pattern. The last word of a block may be short.
    pub(in crate::replay) fn words(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let head = if len <= STRIDE { len } else { STAMP };
        let stamps = (self.phase..len).step_by(STRIDE);
        stamps
            .chain([len.saturating_sub(STAMP)])
            .map(|start| start - start % WORD..start + STAMP)
            .chain(std::iter::once(0..head))
            .flat_map(move |run| (run.start..run.end.min(len)).step_by(WORD))
            .map(move |start| start..len.min(start + WORD))
    }

    /// Differs between tags and between offsets, so that a shifted copy shows too.
    pub(in crate::replay) fn value(self, offset: usize) -> [u8; WORD] {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (self.tag.wrapping_mul(ODD) ^ offset as u64).wrapping_mul(ODD);
        mixed.to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_shows_in_every_byte_of_a_small_block_and_at_the_ends_of_a_large_one() {
        let pattern = Pattern::new(1, 512);
        let large = 3 * STRIDE + 5;
        for (len, offsets) in [
            (1, vec![0]),
            (301, (0..301).collect()),
            (large, vec![0, STRIDE - 512, 2 * STRIDE - 512, large - 1]),
        ] {
            let mut block = vec![0; len];
            pattern.write(&mut block);
            assert_eq!(pattern.find_damage(&block), None);
            for offset in offsets {
                block[offset] ^= 1;
                assert_eq!(pattern.find_damage(&block), Some(offset - offset % WORD));
                block[offset] ^= 1;
            }
        }
    }

    #[test]
    fn a_large_block_inside_another_damages_it_wherever_it_starts() {
        for start in [512, 1536, STRIDE + 512] {
            let mut memory = vec![0; 5 * STRIDE];
            let outer = Pattern::new(1, 0);
            outer.write(&mut memory);
            Pattern::new(2, start as u64).write(&mut memory[start..][..STRIDE + 512]);
            assert!(outer.find_damage(&memory).is_some());
        }
    }
}
