//! Makes snapshots: a job that records what it does, and a writer of pickles.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// The frames that lie between a user's line and an allocation in a model.
pub const IN_A_MODEL: &str = "torch/nn/functional.py:1 torch/nn/modules/module.py:2";

/// Writes JSON as a pickle, in the manner of PyTorch's C++ writer.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn write(value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::Null => out.push(b'N'),
            Value::Bool(is_true) => out.push(0x89 - u8::from(*is_true)),
            Value::Number(number) => match number.as_i128() {
                Some(whole) => out.extend([&[0x8a, 9], &whole.to_le_bytes()[..9]].concat()),
                None => out.extend([&b"G"[..], &number.as_f64().unwrap().to_be_bytes()].concat()),
            },
            Value::String(text) => {
                out.push(b'X');
                out.extend((text.len() as u32).to_le_bytes());
                out.extend(text.bytes());
            }
            Value::Array(items) => {
                out.extend(b"](");
                items.iter().for_each(|item| write(item, out));
                out.push(b'e');
            }
            Value::Object(fields) => {
                out.extend(b"}(");
                for (key, item) in fields {
                    write(&json!(key), out);
                    write(item, out);
                }
                out.push(b'u');
            }
        }
    }
    let mut out = vec![0x80, 2];
    write(value, &mut out);
    out.push(b'.');
    out
}

/// The frames of `stack`, which is `file:line` for each, innermost first.
pub fn frames(stack: &str) -> Value {
    Value::from_iter(stack.split_whitespace().map(|frame| {
        let (file, line) = frame.rsplit_once(':').unwrap();
        json!({"filename": file, "line": line.parse::<u64>().unwrap(), "name": "f"})
    }))
}

/// A job on one GPU.
#[derive(Default)]
pub struct Job {
    pub events: Vec<Value>,
    live: BTreeMap<u64, Value>,
    held: u64,
}

impl Job {
    /// A job whose allocator starts by taking `bytes` from the device.
    pub fn holding(bytes: u64) -> Self {
        let mut job = Self::default();
        job.record("segment_alloc", json!({"addr": 0, "size": bytes}));
        job.held = bytes;
        job
    }

    pub fn record(&mut self, action: &str, mut event: Value) {
        event["action"] = action.into();
        event["time_us"] = (5_000_000 + 1000 * self.events.len()).into();
        self.events.push(event);
    }

    /// Allocates a block, and gives its address.
    pub fn allocate(&mut self, bytes: u64, stack: &str) -> u64 {
        self.allocate_from(bytes, frames(stack))
    }

    pub fn allocate_from(&mut self, bytes: u64, frames: Value) -> u64 {
        let address = (self.events.len() as u64 + 1) << 36;
        self.record(
            "alloc",
            json!({"addr": address, "size": bytes, "frames": frames}),
        );
        let block = json!({
            "address": address,
            "size": bytes.next_multiple_of(512),
            "requested_size": bytes,
            "state": "active_allocated",
            "frames": frames,
        });
        self.live.insert(address, block);
        address
    }

    /// Drops a block that another stream goes on using.
    pub fn request_free(&mut self, address: u64) {
        self.live.get_mut(&address).unwrap()["state"] = "active_pending_free".into();
        let bytes = &self.live[&address]["requested_size"];
        self.record("free_requested", json!({"addr": address, "size": bytes}));
    }

    pub fn free(&mut self, address: u64) {
        self.request_free(address);
        let bytes = &self.live.remove(&address).unwrap()["requested_size"];
        self.record("free_completed", json!({"addr": address, "size": bytes}));
    }

    /// Allocates a block and frees it.
    pub fn scratch(&mut self, bytes: u64, stack: &str) {
        let block = self.allocate(bytes, stack);
        self.free(block);
    }

    pub fn run_out(&mut self, bytes: u64, device_free: u64, stack: &str) {
        let event = json!({"size": bytes, "device_free": device_free, "frames": frames(stack)});
        self.record("oom", event);
    }

    pub fn segment(&self, gpu: u32) -> Value {
        let blocks = Vec::from_iter(self.live.values());
        json!({"device": gpu, "address": 0, "total_size": self.held, "stream": 0, "blocks": blocks})
    }

    pub fn snapshot(&self) -> Value {
        json!({"segments": [self.segment(0)], "device_traces": [self.events]})
    }

    pub fn trace(&self) -> snugmem_trace::Trace {
        crate::read(&pickle(&self.snapshot()))
    }
}
