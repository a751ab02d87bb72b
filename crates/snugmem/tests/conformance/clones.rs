//! The check of clones catches a storage whose clones get in each other's way.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use snugmem::conformance::{self, Failure, Rule};
use snugmem::{BytesResource, BytesStorage, ComputeStorage, IoError, StorageHandle, StorageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    None,
    /// No fault either: it cannot relocate, and says so.
    Plain,
    /// A completion takes every clone's copies, so the others find none and return at once. The
    /// race is always lost: the copies that it took from them run only at the next barrier.
    CompletionTakesAllCopies,
    BarrierDropsAllCopies,
    /// Only a manager makes a buffer of a mebibyte, so only the managers meet this one.
    LargeBufferWipesOtherClones,
    DropWipesOtherClones,
}

/// What the clones share. Each copy and buffer has the number of its clone.
#[derive(Default)]
struct Device {
    bytes: BytesStorage,
    buffers: Vec<(usize, StorageHandle)>,
    queued: Vec<(usize, QueuedCopy)>,
    running: Vec<(usize, QueuedCopy)>,
    clones: usize,
}

struct QueuedCopy {
    source: BytesResource,
    target: BytesResource,
}

fn run(copies: impl IntoIterator<Item = (usize, QueuedCopy)>) {
    for (_, QueuedCopy { source, target }) in copies {
        target.write().copy_from_slice(&source.read());
    }
}

struct Storage {
    fault: Fault,
    number: usize,
    device: Arc<Mutex<Device>>,
}

impl Storage {
    fn device(&self) -> MutexGuard<'_, Device> {
        self.device.lock().unwrap()
    }

    fn wipe_other_clones(&self) {
        let Device { bytes, buffers, .. } = &mut *self.device();
        for (_, buffer) in buffers.iter().filter(|(owner, _)| *owner != self.number) {
            bytes.get(buffer).write().fill(0);
        }
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        let mut device = self.device();
        device.clones += 1;
        Self {
            fault: self.fault,
            number: device.clones,
            device: Arc::clone(&self.device),
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.fault == Fault::DropWipesOtherClones {
            self.wipe_other_clones();
        }
    }
}

impl ComputeStorage for Storage {
    type Resource = BytesResource;

    fn alignment(&self) -> usize {
        64
    }

    fn get(&mut self, handle: &StorageHandle) -> BytesResource {
        self.device().bytes.get(handle)
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        if self.fault == Fault::LargeBufferWipesOtherClones && size >= 1 << 20 {
            self.wipe_other_clones();
        }
        let mut device = self.device();
        let buffer = device.bytes.alloc(size)?;
        device.buffers.push((self.number, buffer.clone()));
        Ok(buffer)
    }

    fn dealloc(&mut self, id: StorageId) {
        let mut device = self.device();
        device.buffers.retain(|(_, buffer)| buffer.id != id);
        device.bytes.dealloc(id);
    }

    fn flush(&mut self) {}

    fn supports_relocation(&self) -> bool {
        self.fault != Fault::Plain
    }

    fn relocation_barrier(&mut self) -> Result<(), IoError> {
        let mut device = self.device();
        match self.fault {
            Fault::Plain => return Err(IoError::Unsupported("relocation")),
            Fault::BarrierDropsAllCopies => device.queued.clear(),
            _ => run(device.running.drain(..)),
        }
        Ok(())
    }

    fn relocation_copy(&mut self, from: &StorageHandle, to: &StorageHandle) -> Result<(), IoError> {
        let (source, target) = (self.get(from), self.get(to));
        let copy = QueuedCopy { source, target };
        self.device().queued.push((self.number, copy));
        Ok(())
    }

    fn relocation_complete(&mut self) -> Result<(), IoError> {
        let mut device = self.device();
        let all = mem::take(&mut device.queued).into_iter();
        let (own, others): (Vec<_>, _) = all.partition(|(owner, _)| *owner == self.number);
        run(own);
        match self.fault {
            Fault::CompletionTakesAllCopies => device.running.extend(others),
            _ => device.queued = others,
        }
        Ok(())
    }
}

/// Checks clones of a storage with this fault.
fn check(fault: Fault) -> Result<(), Failure> {
    let device = Arc::<Mutex<Device>>::default();
    // Under the device's lock, so that a wipe never finds its bytes borrowed.
    let write = |resource: &BytesResource, bytes: &[u8]| {
        let _device = device.lock().unwrap();
        resource.write().copy_from_slice(bytes);
    };
    let read = |resource: &BytesResource| {
        let _device = device.lock().unwrap();
        resource.read().to_vec()
    };
    let storage = Storage {
        fault,
        number: 0,
        device: Arc::clone(&device),
    };
    conformance::check_clones(|| storage.clone(), write, read)
}

#[test]
fn clones_pass_when_they_have_no_fault() {
    check(Fault::None).unwrap();
    check(Fault::Plain).unwrap();
}

#[test]
fn each_fault_between_clones_breaks_their_rule() {
    use Fault::*;
    for (fault, words) in [
        (CompletionTakesAllCopies, "after clones completed at once"),
        (BarrierDropsAllCopies, "after clones completed at once"),
        (LargeBufferWipesOtherClones, "is wrong in a block"),
        (DropWipesOtherClones, "after the other clones were dropped"),
    ] {
        let failure = check(fault).expect_err(&format!("{fault:?} went unseen"));
        let message = failure.to_string();
        assert_eq!(failure.rule(), Rule::Clones, "{fault:?}: {message}");
        assert!(message.contains(words), "{fault:?}: {message}");
    }
}
