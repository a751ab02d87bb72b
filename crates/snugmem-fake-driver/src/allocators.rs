//! The driver's own allocators, as far as the stand-in leaves calls to them.

use std::collections::BTreeMap;

use crate::machine::*;

/// Below every range that can be reserved.
const FIRST_ADDRESS: u64 = 1 << 32;
/// A default pool's handle is this plus its GPU.
pub const DEFAULT_POOL: u64 = 0xd00;

#[derive(Default)]
pub struct Allocators {
    /// By address, the GPU and the size.
    blocks: BTreeMap<u64, (usize, u64)>,
    /// By GPU, the pools that have been made current.
    pub current_pools: BTreeMap<i32, u64>,
}

impl Machine {
    pub fn allocate(&mut self, bytes: u64) -> Outcome<u64> {
        let number = current()?;
        let gpu = &mut self.gpus[number];
        match bytes {
            0 => return Err(INVALID_VALUE),
            _ if bytes > gpu.capacity - gpu.held => return Err(OUT_OF_MEMORY),
            _ => gpu.held += bytes,
        }
        let address = FIRST_ADDRESS + (self.streams.next_number() << 9);
        self.allocators.blocks.insert(address, (number, bytes));
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Outcome {
        match self.allocators.blocks.remove(&address) {
            Some((gpu, bytes)) => self.gpus[gpu].held -= bytes,
            None if self.mapping(address).is_ok() => {
                return Err(self.violate("it is mapped memory"));
            }
            None if address != 0 => return Err(INVALID_VALUE),
            None => {}
        }
        Ok(())
    }
}
