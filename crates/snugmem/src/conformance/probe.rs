//! Known bytes in known ranges.

use alloc::format;
use alloc::vec::Vec;
use core::iter;

use super::failure::{Finding, Outcome, ensure, failed};
use crate::storage::{ComputeStorage, StorageHandle, StorageUtilization};

/// Bytes that differ from place to place and from any other pattern's, so that a range which is
/// shifted, shared or stale cannot pass for right.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    seed: u64,
    size: usize,
}

impl Pattern {
    fn bytes(self) -> Vec<u8> {
        let words = random_numbers(self.seed).take(self.size.div_ceil(8));
        let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        bytes.truncate(self.size);
        bytes
    }
}

/// A xorshift sequence, the same for the same `seed`, which is not zero.
pub(super) fn random_numbers(seed: u64) -> impl Iterator<Item = u64> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    iter::repeat_with(move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    })
}

/// Writes and checks patterns through the author's closures.
pub(super) struct Probe<'a, R> {
    write: &'a mut dyn FnMut(&R, &[u8]),
    read: &'a mut dyn FnMut(&R) -> Vec<u8>,
    patterns: u64,
}

impl<'a, R> Probe<'a, R> {
    /// Probes with different `series` never write the same pattern.
    pub fn new(
        write: &'a mut dyn FnMut(&R, &[u8]),
        read: &'a mut dyn FnMut(&R) -> Vec<u8>,
        series: u32,
    ) -> Self {
        Self {
            write,
            read,
            patterns: u64::from(series) << 32,
        }
    }

    /// Writes a new pattern to a resource of `size` bytes.
    pub fn fill(&mut self, resource: &R, size: u64) -> Pattern {
        self.patterns += 1;
        let pattern = Pattern {
            seed: self.patterns,
            size: size as usize,
        };
        (self.write)(resource, &pattern.bytes());
        pattern
    }

    /// Checks that the resource holds the pattern. `when` ends the message if it does not.
    pub fn expect(&mut self, resource: &R, pattern: Pattern, when: &str) -> Outcome {
        let (size, expected) = (pattern.size, pattern.bytes());
        let found = (self.read)(resource);
        let length = found.len();
        ensure!(length == size, "a range of {size} bytes reads as {length}");
        let wrong = iter::zip(found, expected).position(|(found, expected)| found != expected);
        wrong.map_or(Ok(()), |index| {
            let message = format!("byte {index} of a range of {size} is wrong {when}");
            Err(Finding(message))
        })
    }
}

/// A range of a buffer, and what it should hold.
pub(super) struct Part {
    pub handle: StorageHandle,
    pub pattern: Pattern,
}

/// The size that all checked ranges are multiples of.
pub(super) fn unit(storage: &impl ComputeStorage) -> u64 {
    storage.alignment().max(512) as u64
}

pub(super) fn alloc(storage: &mut impl ComputeStorage, size: u64) -> Outcome<StorageHandle> {
    let call = format!("alloc({size})");
    storage.alloc(size).map_err(failed(&call))
}

/// Makes a buffer, cuts it into adjacent ranges of so many units each, and fills them.
pub(super) fn filled_buffer<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
    units: &[u64],
) -> Outcome<Vec<Part>> {
    let unit = unit(storage);
    let id = alloc(storage, units.iter().sum::<u64>() * unit)?.id;
    let mut offset = 0;
    let parts = units.iter().map(|units| {
        let size = units * unit;
        let handle = StorageHandle::new(id, StorageUtilization::Slice { offset, size });
        offset += size;
        let pattern = probe.fill(&storage.get(&handle), size);
        Part { handle, pattern }
    });
    Ok(parts.collect())
}

pub(super) fn expect_parts<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
    parts: &[Part],
    when: &str,
) -> Outcome {
    parts
        .iter()
        .try_for_each(|part| probe.expect(&storage.get(&part.handle), part.pattern, when))
}

/// Checks the parts, which also ends the work on them, and gives their buffers back.
pub(super) fn expect_and_release<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
    parts: &[Part],
    when: &str,
) -> Outcome {
    expect_parts(storage, probe, parts, when)?;
    let firsts = parts.iter().map(|part| &part.handle);
    release(storage, firsts.filter(|handle| handle.offset() == 0));
    Ok(())
}

pub(super) fn release<'a>(
    storage: &mut impl ComputeStorage,
    buffers: impl IntoIterator<Item = &'a StorageHandle>,
) {
    for buffer in buffers {
        storage.dealloc(buffer.id);
    }
    storage.flush();
}
