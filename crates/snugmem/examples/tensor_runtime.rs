//! A small tensor runtime on [`BytesStorage`].
//!
//! Like a GPU's, its operations are queued and run later. Each is given its memory when it is
//! queued, so the queue must be empty before any block moves. That is what `sync` is for.
//!
//! Run it with `cargo run --example tensor_runtime`.

use std::{iter, mem};

use snugmem::{
    Binding, BytesResource, BytesStorage, ChunkedManager, Config, Error, Handle, MemoryHandle,
    MemoryManagement,
};

const LIMIT: u64 = 32 << 20;

/// A vector of `f32`. Its clones share one block.
#[derive(Clone)]
struct Tensor {
    handle: Handle,
    len: usize,
}

/// Computes an operation's output from its inputs.
type Kernel = Box<dyn FnOnce(&[Vec<f32>]) -> Vec<f32>>;

struct Operation {
    kernel: Kernel,
    inputs: Vec<BytesResource>,
    output: BytesResource,
    /// These keep the blocks from being freed, even if their tensors are dropped first.
    _bindings: Vec<Binding>,
}

impl Operation {
    fn run(self) {
        let inputs: Vec<_> = self.inputs.iter().map(load).collect();
        let values = (self.kernel)(&inputs);
        for (bytes, value) in iter::zip(self.output.write().as_chunks_mut().0, values) {
            *bytes = value.to_ne_bytes();
        }
    }
}

fn load(resource: &BytesResource) -> Vec<f32> {
    let bytes = resource.read();
    let words = bytes.as_chunks().0.iter();
    words.map(|&word| f32::from_ne_bytes(word)).collect()
}

fn run_all(queue: &mut Vec<Operation>) {
    mem::take(queue).into_iter().for_each(Operation::run);
}

struct Runtime {
    memory: ChunkedManager<BytesStorage>,
    queue: Vec<Operation>,
    in_place: usize,
}

impl Runtime {
    fn new(limit: u64) -> Result<Self, Error> {
        Ok(Self {
            memory: ChunkedManager::with_config(BytesStorage::new(), Config::new().limit(limit))?,
            queue: Vec::new(),
            in_place: 0,
        })
    }

    fn empty(&mut self, len: usize) -> Result<Tensor, Error> {
        let size = (len * size_of::<f32>()) as u64;
        // The manager calls `sync` only if it must move blocks or wait for memory.
        let sync = || run_all(&mut self.queue);
        let handle = self.memory.reserve(size, sync)?;
        Ok(Tensor { handle, len })
    }

    /// Queues a kernel. The output is reserved by now, so no block moves between these lookups.
    fn launch(&mut self, inputs: &[&Tensor], output: &Tensor, kernel: Kernel) {
        let tensors = inputs.iter().copied().chain([output]);
        let _bindings = tensors.map(|tensor| tensor.handle.binding()).collect();
        let mut resolve = |tensor: &Tensor| self.memory.get(tensor.handle.binding());
        let operation = Operation {
            kernel,
            inputs: inputs.iter().map(|input| resolve(input)).collect(),
            output: resolve(output),
            _bindings,
        };
        self.queue.push(operation);
    }

    fn upload(&mut self, values: Vec<f32>) -> Result<Tensor, Error> {
        let tensor = self.empty(values.len())?;
        self.launch(&[], &tensor, Box::new(|_| values));
        Ok(tensor)
    }

    /// Adds two tensors of one length. It overwrites `left` if nobody else can see it.
    fn add(&mut self, left: Tensor, right: &Tensor) -> Result<Tensor, Error> {
        let sum = if left.handle.can_mut() {
            self.in_place += 1;
            left.clone()
        } else {
            self.empty(left.len)?
        };
        let kernel = |inputs: &[Vec<f32>]| add(&inputs[0], &inputs[1]);
        self.launch(&[&left, right], &sum, Box::new(kernel));
        Ok(sum)
    }

    fn concat(&mut self, parts: &[Tensor]) -> Result<Tensor, Error> {
        let whole = self.empty(parts.iter().map(|part| part.len).sum())?;
        let parts: Vec<_> = parts.iter().collect();
        self.launch(&parts, &whole, Box::new(|inputs| inputs.concat()));
        Ok(whole)
    }

    fn download(&mut self, tensor: &Tensor) -> Vec<f32> {
        run_all(&mut self.queue);
        load(&self.memory.get(tensor.handle.binding()))
    }
}

fn add(left: &[f32], right: &[f32]) -> Vec<f32> {
    iter::zip(left, right).map(|(a, b)| a + b).collect()
}

/// 256 KiB of numbers that no other row has.
fn row(index: usize) -> Vec<f32> {
    const LEN: usize = 1 << 16;
    (index * LEN..(index + 1) * LEN).map(|n| n as f32).collect()
}

fn main() -> Result<(), Error> {
    const PAIRS: usize = 48;
    let mut runtime = Runtime::new(LIMIT)?;

    // 24 MiB of rows, side by side. The first has a second handle, so it must not be overwritten.
    let mut pairs = Vec::new();
    for pair in 0..PAIRS {
        let left = runtime.upload(row(2 * pair))?;
        pairs.push((left, runtime.upload(row(2 * pair + 1))?));
    }
    let first = pairs[0].0.clone();

    // Summing each pair frees every other row, which leaves 12 MiB in holes of 256 KiB.
    let mut sums = Vec::new();
    for (left, right) in pairs {
        sums.push(runtime.add(left, &right)?);
    }

    // 12 MiB in one piece fits under the limit only if the sums move together.
    let whole = runtime.concat(&sums)?;

    let expected = (0..PAIRS).flat_map(|pair| add(&row(2 * pair), &row(2 * pair + 1)));
    assert!(runtime.download(&whole).into_iter().eq(expected));
    assert!(runtime.download(&first) == row(0));
    assert_eq!(runtime.in_place, PAIRS - 1);

    let stats = runtime.memory.stats();
    assert!(stats.moved_bytes > 0 && stats.peak_held_bytes <= LIMIT);
    println!(
        "right results: {} of {PAIRS} sums in place, {} KiB moved, at most {} of {} KiB held",
        runtime.in_place,
        stats.moved_bytes >> 10,
        stats.peak_held_bytes >> 10,
        LIMIT >> 10,
    );
    Ok(())
}

#[test]
fn results_are_right_after_blocks_have_moved() -> Result<(), Error> {
    main()
}
