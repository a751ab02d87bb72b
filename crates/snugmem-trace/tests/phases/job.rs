//! Jobs made at random from the phases of real ones, with the shapes of real transformers.

use std::fmt::Write;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Tensor {
    id: usize,
    bytes: u64,
    layer: usize,
}

/// What is on the device of one model.
struct Model {
    width: u64,
    layers: usize,
    weights: Vec<Tensor>,
    /// The optimizer's.
    states: Vec<Tensor>,
    caches: Vec<Tensor>,
}

pub struct Job {
    /// The trace.
    pub csv: String,
    /// What it did.
    pub phases: Vec<String>,
    random: u64,
    blocks: usize,
    live_bytes: u64,
    peak_bytes: u64,
}

impl Job {
    pub fn new(seed: u64) -> Self {
        let mut job = Self {
            csv: "op,id,bytes,stream\n".into(),
            phases: Vec::new(),
            random: seed,
            blocks: 0,
            live_bytes: 0,
            peak_bytes: 0,
        };
        let mut models = vec![job.load()];
        for _ in 0..job.one_of([1, 2, 3, 4, 5]) {
            let chosen = job.below(models.len());
            match job.below(8) {
                0 => models.push(job.load()),
                1 | 2 => job.train(&mut models[chosen]),
                3 => job.grow(&mut models[chosen]),
                4 => {
                    job.unload(models.remove(chosen));
                    models.push(job.load());
                }
                5 if models.len() > 1 => {
                    job.unload(models.remove(chosen));
                    job.take_the_room();
                }
                _ => job.offload(&mut models[chosen]),
            }
        }
        let chosen = job.below(models.len());
        job.offload(&mut models[chosen]);
        job
    }

    fn load(&mut self) -> Model {
        let width = self.one_of([768, 1024, 1280, 1600, 2048, 2560, 3072, 3584, 4096, 5120]);
        let inner = self.one_of([
            4 * width,
            7 * width / 2,
            (8 * width / 3_u64).next_multiple_of(256),
        ]);
        let keys = width / self.one_of([1, 1, 4]);
        let (row, layers) = (
            width * self.one_of([2, 4]),
            self.one_of([8, 12, 16, 24, 32]),
        );
        // Each tensor may come in another type first.
        let is_cast = self.below(4) == 0;
        self.phases.push(format!(
            "load {layers} x {width} x {inner} x {}, cast {is_cast}",
            row / width
        ));
        let rows = (0..layers).flat_map(|it| {
            [1, width, keys, keys, width, 1, inner, inner, inner].map(|rows| (it, rows))
        });
        let vocabulary = self.one_of([32000, 50257, 128_256]);
        let weights = [(0, vocabulary)]
            .into_iter()
            .chain(rows)
            .map(|(layer, rows)| {
                let source = is_cast.then(|| self.allocate(2 * rows * row, layer));
                let weight = self.allocate(rows * row, layer);
                self.free(source);
                weight
            });
        Model {
            width,
            layers,
            weights: weights.collect(),
            states: Vec::new(),
            caches: Vec::new(),
        }
    }

    fn train(&mut self, model: &mut Model) {
        let (tokens, spread) = (self.one_of([512, 2048, 8192]), self.one_of([1, 1, 500]));
        let has_states = self.below(2) == 0;
        self.phases.push(format!(
            "step on {tokens} less {spread}, states {has_states}"
        ));
        for _ in 0..3 {
            let unit = (tokens - self.below(spread) as u64) * model.width * 2;
            let gradients = self.forward_and_backward(model, unit);
            if has_states && model.states.is_empty() {
                let twice = gradients.iter().rev().flat_map(|it| [it, it]);
                model.states = twice.map(|it| self.allocate(it.bytes, it.layer)).collect();
            }
            if has_states {
                let updates =
                    Vec::from_iter(gradients.iter().rev().map(|it| self.allocate(it.bytes, 0)));
                self.free(updates);
            }
            self.free(gradients);
        }
    }

    /// Returns the gradients.
    fn forward_and_backward(&mut self, model: &Model, unit: u64) -> Vec<Tensor> {
        let mut saved = Vec::new();
        for (layer, units) in
            (0..model.layers).flat_map(|it| [1, 3, 1, 4, 4].map(|units| (it, units)))
        {
            let temporary = self.allocate(units * unit, layer);
            saved.push(self.allocate(units * unit, layer));
            self.free([temporary]);
        }
        let mut gradients = Vec::new();
        for weight in model.weights.iter().rev() {
            let temporary = self.allocate(unit, weight.layer);
            gradients.push(self.allocate(weight.bytes, weight.layer));
            self.free([temporary]);
            let done = saved.partition_point(|it| it.layer <= weight.layer);
            self.free(saved.split_off(done));
        }
        self.free(saved);
        gradients
    }

    fn grow(&mut self, model: &mut Model) {
        let (start, batch) = (self.one_of([16, 200, 1000]), self.one_of([1, 4]));
        self.phases.push(format!("grow from {start} x {batch}"));
        for tokens in (start..).step_by(8).take(24) {
            let mut old = std::mem::take(&mut model.caches).into_iter();
            for layer in 0..2 * model.layers {
                model
                    .caches
                    .push(self.allocate(tokens * batch * model.width * 2, layer / 2));
                self.free(old.next());
            }
        }
    }

    fn offload(&mut self, model: &mut Model) {
        let (way, small) = (self.below(5), self.one_of([8, 32]) * MIB);
        let names = [
            "every other tensor",
            "every other layer",
            "half the layers",
            "small tensors",
            "at random",
        ];
        self.phases.push(format!("offload {}", names[way]));
        for tensors in [&mut model.weights, &mut model.states] {
            for (at, tensor) in std::mem::take(tensors).into_iter().enumerate() {
                let is_chosen = [
                    at % 2 == 0,
                    tensor.layer % 2 == 0,
                    tensor.layer < model.layers / 2,
                    tensor.bytes <= small,
                    self.below(2) == 0,
                ];
                match is_chosen[way] {
                    true => self.free([tensor]),
                    false => tensors.push(tensor),
                }
            }
        }
        self.take_the_room();
    }

    fn unload(&mut self, model: Model) {
        self.phases.push("unload".into());
        self.free([model.weights, model.states, model.caches].concat());
    }

    /// Goes back to the live peak, in one block or in several.
    fn take_the_room(&mut self) {
        let count = self.one_of([1, 1, 8]);
        let bytes = (self.peak_bytes - self.live_bytes) / count;
        let blocks = Vec::from_iter((0..count).map(|_| self.allocate(bytes, 0)));
        self.free(blocks);
    }

    fn allocate(&mut self, bytes: u64, layer: usize) -> Tensor {
        self.blocks += 1;
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        writeln!(self.csv, "a,{},{bytes},0", self.blocks).unwrap();
        Tensor {
            id: self.blocks,
            bytes,
            layer,
        }
    }

    fn free(&mut self, tensors: impl IntoIterator<Item = Tensor>) {
        for tensor in tensors {
            self.live_bytes -= tensor.bytes;
            writeln!(self.csv, "f,{},,", tensor.id).unwrap();
        }
    }

    fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.below(N)]
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ (self.random >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed >> 32) as usize % bound
    }
}
