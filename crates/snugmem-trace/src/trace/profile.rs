//! The trace of PyTorch's profiler, which with `profile_memory` has each allocation and free.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::choice::{Choice, gpu_number};
use super::history::{Action, Block, History};
use super::limits::{self, Limit};
use super::recording::{Evidence, GpuSummary, Origin, Phase, Platform, Refusal, Stated};
use super::{Cause, Trace, rewind};

const IN_BACKWARD: &str = "autograd::engine::evaluate_function";
/// PyTorch's numbers for kinds of device.
const CUDA: u64 = 1;
const HIP: u64 = 6;
const XPU: u64 = 12;
/// Stands for all that was live before the trace began, and stayed so. No block has this address.
const EARLIER_BLOCKS: u64 = u64::MAX;

pub(super) fn read(name: &str, text: impl Read, choice: Choice) -> Result<Trace, Cause> {
    let mut profile = Profile::default();
    let parsed = (&mut profile).deserialize(&mut serde_json::Deserializer::from_reader(text));
    parsed.map_err(|error| match profile.fault.take() {
        Some(cause) => cause,
        None if error.is_io() || error.is_eof() => io::Error::from(error).into(),
        None => Cause::BadProfile(error.line(), error.column()),
    })?;
    if profile.samples.is_empty() {
        return Err(Cause::ProfileWithoutMemory);
    }
    // Each thread's events are written together.
    (profile.samples).sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    let gpus = profile.gpus();
    let mut history = profile.history(choice.among(&gpus)?);
    history.recording.gpus = gpus;
    rewind::into_trace(name, history)
}

/// What is kept of the file.
#[derive(Default)]
struct Profile {
    samples: Vec<Sample>,
    /// By thread and start, when each step of the backward pass ended.
    backward: BTreeMap<(Option<i64>, u64), f64>,
    devices: Vec<Device>,
    platform: Platform,
    /// Why the parsing was stopped.
    fault: Option<Cause>,
}

/// An allocation, a free or a refusal, with the allocator's totals after it.
struct Sample {
    microseconds: f64,
    thread: Option<i64>,
    gpu: u32,
    /// A refusal has none.
    address: Option<u64>,
    /// Negative for a free.
    bytes: i64,
    live: u64,
    held: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Device {
    id: Value,
    name: Value,
    #[serde(rename = "totalGlobalMem")]
    capacity: Value,
}

/// Other events use these keys in other ways, so any value is taken.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Device Type")]
    kind: Value,
    #[serde(rename = "Device Id")]
    gpu: Value,
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Total Allocated")]
    live: Value,
    #[serde(rename = "Total Reserved")]
    held: Value,
}

impl Profile {
    fn add(&mut self, event: Event) -> Result<(), Cause> {
        Limit::Events.refuse_if(self.samples.len() + self.backward.len() >= limits::EVENTS)?;
        let (microseconds, thread) = (event.ts.as_f64().unwrap_or(0.0), event.tid.as_i64());
        let name = event.name.as_str().unwrap_or_default();
        if name.starts_with(IN_BACKWARD) {
            let end = microseconds + event.dur.as_f64().unwrap_or(0.0);
            self.backward.insert((thread, microseconds as u64), end);
        }
        let (Some(it), "[memory]" | "[OutOfMemory]") = (event.args, name) else {
            return Ok(());
        };
        let lacks = |key| Cause::ProfileField(key);
        self.platform = match it.kind.as_u64().ok_or(lacks("Device Type"))? {
            CUDA => Platform::Cuda,
            HIP => Platform::Hip,
            XPU => Platform::Xpu,
            _ => return Ok(()),
        };
        let address = || (it.address.as_u64()).or(it.address.as_i64().map(|it| it as u64));
        self.samples.push(Sample {
            microseconds,
            thread,
            gpu: gpu_number(it.gpu.as_u64().ok_or(lacks("Device Id"))?)?,
            address: match name {
                "[memory]" => Some(address().ok_or(lacks("Addr"))?),
                _ => None,
            },
            bytes: it.bytes.as_i64().ok_or(lacks("Bytes"))?,
            live: it.live.as_u64().ok_or(lacks("Total Allocated"))?,
            held: it.held.as_u64().ok_or(lacks("Total Reserved"))?,
        });
        Ok(())
    }

    fn gpus(&self) -> Vec<GpuSummary> {
        let mut gpus = BTreeMap::<u32, GpuSummary>::new();
        for sample in &self.samples {
            let it = gpus.entry(sample.gpu).or_default();
            (it.gpu, it.held_bytes, it.events) = (sample.gpu, sample.held, it.events + 1);
            it.out_of_memory_events += u64::from(sample.address.is_none());
        }
        gpus.into_values().collect()
    }

    fn history(&self, gpu: u32) -> History {
        let device = self.devices.iter().find(|it| it.id == gpu);
        let capacity = device.and_then(|it| it.capacity.as_u64());
        let (mut history, mut last) = (History::default(), None::<&Sample>);
        for sample in self.samples.iter().filter(|it| it.gpu == gpu) {
            let time = Some(sample.microseconds as u64);
            let held = last.replace(sample).unwrap_or(sample).held;
            if sample.held > held {
                history.push(Action::Grow(sample.held - held), time);
            } else if sample.held < held {
                history.push(Action::Shrink(held - sample.held), time);
            }
            match self.block(sample) {
                Some(block) if sample.bytes < 0 => _ = history.push(Action::Free(block), time),
                Some(block) => _ = history.push(Action::Allocate(block), time),
                None => {
                    let refusal = Refusal {
                        event: history.push(Action::Nothing, time),
                        bytes: sample.bytes.unsigned_abs(),
                        stated: Stated {
                            capacity,
                            ..Stated::default()
                        },
                        ..Refusal::default()
                    };
                    history.recording.refusals.push(refusal);
                }
            }
        }
        history.find_last_blocks();
        let sizes = history.last_blocks.iter().map(|block| block.bytes);
        let bytes = sizes.fold(last.map_or(0, |it| it.live), u64::saturating_sub);
        history.last_blocks.extend((bytes > 0).then(|| Block {
            address: EARLIER_BLOCKS,
            bytes,
            stream: 0,
            origin: Origin::default(),
        }));

        // A build for ROCm calls its GPUs CUDA's.
        let name = device.and_then(|it| it.name.as_str()).unwrap_or_default();
        let is_amd = ["AMD", "Radeon", "Instinct"]
            .iter()
            .any(|it| name.contains(it));
        let it = &mut history.recording;
        it.platform = if is_amd { Platform::Hip } else { self.platform };
        (it.gpu, it.evidence) = (gpu, Evidence::Profile);
        history
    }

    fn block(&self, sample: &Sample) -> Option<Block> {
        let now = (sample.thread, sample.microseconds as u64);
        let step = self.backward.range((sample.thread, 0)..=now).next_back();
        let is_backward = step.is_some_and(|(_, &end)| sample.microseconds <= end);
        Some(Block {
            address: sample.address?,
            bytes: sample.bytes.unsigned_abs(),
            stream: 0,
            origin: Origin {
                phase: is_backward.then_some(Phase::Backward),
                ..Origin::default()
            },
        })
    }
}

/// The file is an object with a list of events, or that list alone. Neither is kept whole.
impl<'de> DeserializeSeed<'de> for &mut Profile {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, file: D) -> Result<(), D::Error> {
        file.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Profile {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => fields.next_value_seed(&mut *self)?,
                "deviceProperties" => self.devices = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            if let Err(cause) = self.add(event) {
                self.fault = Some(cause);
                return Err(de::Error::custom("the profile has the cause"));
            }
        }
        Ok(())
    }
}
