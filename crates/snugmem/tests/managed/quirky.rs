//! A storage with the habits and the failures of real ones, over any other.

use std::collections::BTreeMap;
use std::sync::Arc;

use snugmem::{
    ComputeStorage, DriverError, IoError, StorageHandle, StorageId, StorageUtilization,
    StreamFences,
};

/// A pool that makes this many calls in one test will never stop.
const MOST_CALLS: usize = 20_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Buffers are rounded up to a multiple of this.
    pub granule: Option<u64>,
    /// A buffer is a slice that starts this far in.
    pub offset: u64,
    /// Buffers are this much smaller than was asked.
    pub shortfall: u64,
    pub max_buffer: Option<u64>,
    /// The largest buffer shows only in the error for a larger one.
    pub hides_max_buffer: bool,
    /// It refuses to hold more than this, and gives no warning.
    pub capacity: Option<u64>,
    pub has_no_fences: bool,
    pub cannot_relocate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Alloc,
    Barrier,
    Copy,
    Complete,
}

/// It leaves `get_pinned` at its default, and so forgets every lease. Its copies run only when
/// they are completed, so they overwrite whatever was put in their way.
pub struct Quirky<S> {
    inner: S,
    quirks: Quirks,
    copies: Vec<[StorageHandle; 2]>,
    /// The size of each buffer.
    buffers: BTreeMap<StorageId, (u64, Arc<()>)>,
    /// Every buffer has a clone of this, which is forgotten unless the buffer is given back.
    pub token: Arc<()>,
    pub calls: Vec<Call>,
    pub refusals: u64,
    /// Says whether a call fails, given the calls up to and including it.
    pub fails: Failures,
}

type Failures = Box<dyn Fn(&[Call]) -> bool + Send>;

impl<S> Quirky<S> {
    pub fn new(inner: S, quirks: Quirks) -> Self {
        Self {
            inner,
            quirks,
            copies: Vec::new(),
            buffers: BTreeMap::new(),
            token: Arc::default(),
            calls: Vec::new(),
            refusals: 0,
            fails: Box::new(|_| false),
        }
    }

    pub fn held(&self) -> u64 {
        self.buffers.values().map(|(size, _)| size).sum()
    }

    pub fn fail_every(&mut self, call: Call) {
        self.fails = Box::new(move |calls| calls.ends_with(&[call]));
    }

    /// Fails the `nth` call from now, where the next is the first.
    pub fn fail_call(&mut self, nth: usize) {
        let count = self.calls.len() + nth;
        self.fails = Box::new(move |calls| calls.len() == count);
    }

    pub fn mend(&mut self) {
        self.fails = Box::new(|_| false);
    }

    fn begin(&mut self, call: Call) -> Result<(), IoError> {
        self.calls.push(call);
        assert!(
            self.calls.len() < MOST_CALLS,
            "the pool is going in circles"
        );
        if (self.fails)(&self.calls) {
            return Err(IoError::Driver(DriverError::new("told to fail")));
        }
        Ok(())
    }
}

impl<S> Drop for Quirky<S> {
    fn drop(&mut self) {
        std::mem::take(&mut self.buffers)
            .into_values()
            .for_each(std::mem::forget);
    }
}

impl<S: ComputeStorage> ComputeStorage for Quirky<S> {
    type Resource = S::Resource;

    fn alignment(&self) -> usize {
        self.inner.alignment()
    }

    fn get(&mut self, handle: &StorageHandle) -> S::Resource {
        assert!(handle.offset() >= self.quirks.offset);
        self.inner.get(handle)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        self.begin(Call::Alloc)?;
        let Quirks {
            granule,
            offset,
            shortfall,
            max_buffer,
            capacity,
            ..
        } = self.quirks;
        if let Some(max) = max_buffer.filter(|&max| size > max) {
            return Err(IoError::TooLarge { size, max });
        }
        let size = size.next_multiple_of(granule.unwrap_or(1)) - shortfall;
        if capacity.is_some_and(|capacity| self.held() + size > capacity) {
            self.refusals += 1;
            return Err(IoError::OutOfMemory { size });
        }
        let mut buffer = self.inner.alloc(offset + size)?;
        if offset > 0 {
            buffer.utilization = StorageUtilization::Slice { offset, size };
        }
        self.buffers
            .insert(buffer.id, (buffer.size(), Arc::clone(&self.token)));
        Ok(buffer)
    }

    fn dealloc(&mut self, id: StorageId) {
        assert!(self.copies.iter().flatten().all(|end| end.id != id));
        self.buffers.remove(&id).expect("a buffer goes back once");
        // With no fences, it is for the storage to outlast the work.
        while self.quirks.has_no_fences && self.inner.relocation_barrier().is_err() {}
        self.inner.dealloc(id);
    }

    fn flush(&mut self) {
        self.inner.flush();
    }

    fn available_memory(&self) -> Option<u64> {
        self.inner.available_memory()
    }

    fn total_memory(&self) -> Option<u64> {
        self.inner.total_memory()
    }

    fn max_buffer_size(&self) -> u64 {
        let told = self
            .quirks
            .max_buffer
            .filter(|_| !self.quirks.hides_max_buffer);
        told.unwrap_or(u64::MAX)
    }

    fn fences(&mut self) -> Option<&mut dyn StreamFences> {
        self.inner.fences().filter(|_| !self.quirks.has_no_fences)
    }

    fn supports_relocation(&self) -> bool {
        !self.quirks.cannot_relocate
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        assert!(self.supports_relocation() && self.copies.is_empty());
        self.begin(Call::Barrier)?;
        self.inner.relocation_barrier()
    }

    fn relocation_copy(&mut self, from: &StorageHandle, to: &StorageHandle) -> Result<(), IoError> {
        self.begin(Call::Copy)?;
        self.copies.push([from.clone(), to.clone()]);
        Ok(())
    }

    fn relocation_complete(&mut self) -> Result<(), IoError> {
        self.begin(Call::Complete)?;
        if self.copies.is_empty() {
            return self.inner.relocation_complete();
        }
        self.inner.relocation_barrier()?;
        for [from, to] in &self.copies {
            self.inner.relocation_copy(from, to)?;
        }
        self.inner.relocation_complete()?;
        self.copies.clear();
        Ok(())
    }
}
