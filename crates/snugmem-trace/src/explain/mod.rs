//! Where a job's memory went, and whether it would have fitted.
//!
//! `peak`, `fit`, `comparison`, `refusals`, `growth`, `swap` and `timeline` each answer one question
//! about a `job`, and `findings` weighs the answers. `verdict`, `diagnosis`, `advice`, `notes` and
//! `wording` put them into sentences, which `text` and `page` lay out.

#![forbid(unsafe_code)]

mod advice;
pub(crate) mod comparison;
mod diagnosis;
mod findings;
mod fit;
mod floor;
mod growth;
mod job;
mod kinds;
mod model;
mod notes;
mod page;
mod peak;
pub(crate) mod pytorch;
mod refusals;
mod steps;
mod swap;
mod text;
mod timeline;
mod verdict;
mod wording;

use std::{fmt, io, panic, thread};

use serde::Serialize;

use crate::trace::recording::{Allocator, Evidence, GpuSummary, Platform, Summary};
use crate::{Progress, ReplayError, Trace, show};
use job::{Job, Moment};

/// The simulation takes time and memory for each page, and no device comes near this.
const MOST_LIVE_BYTES: u64 = 4 << 40;

/// The settings for explaining whatever a [`Reader`](crate::Reader) has read.
///
/// ```
/// use snugmem_trace::{Explain, Trace};
///
/// let csv = "op,id,bytes,stream\na,0,617611264,0\nf,0,,\n";
/// let explanation = Explain::new().run(&Trace::from_reader("example", csv.as_bytes())?)?;
/// assert!(explanation.smallest_device_bytes() >= 617611264);
/// println!("{explanation}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Explain {
    progress: Progress,
}

impl Explain {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reports how far the work has come.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    /// Explains `trace`, by replaying it on the paged pool and a simulated device.
    ///
    /// # Errors
    ///
    /// When the trace needs terabytes, which no device has.
    pub fn run(&self, trace: &Trace) -> Result<Explanation, ExplainError> {
        self.find(trace).map_err(|cause| ExplainError {
            trace: trace.name().to_owned(),
            cause,
        })
    }

    fn find(&self, trace: &Trace) -> Result<Explanation, Cause> {
        if trace.peak_live_bytes() > MOST_LIVE_BYTES {
            return Err(Cause::TooLarge(trace.peak_live_bytes()));
        }
        let job = Job::new(trace);
        let is_compared = !job.is_moment()
            && job
                .recording
                .is_none_or(|it| it.allocator != Allocator::Rmm);
        thread::scope(|scope| {
            let needs = is_compared.then(|| scope.spawn(|| comparison::needs(trace)));
            let mut it = self.replay(&job)?;
            if let Some(needs) = needs {
                let needs = needs.join().unwrap_or_else(|it| panic::resume_unwind(it));
                it.pytorch_smallest_device_bytes = Some(needs.pytorch);
                it.expandable_smallest_device_bytes = Some(needs.expandable);
                if it.is_on_cuda() {
                    it.saving_bytes = needs.pytorch.saturating_sub(it.smallest_device_bytes());
                }
            }
            it.verdict = verdict::of(&it, &job);
            it.next_step = advice::next_step(&it);
            it.notes = notes::of(&it, &job);
            Ok(it)
        })
    }

    /// All but the comparison with PyTorch, and the sentences.
    fn replay(&self, job: &Job<'_>) -> Result<Explanation, Cause> {
        let (trace, recording, progress) = (job.trace, job.recording, &self.progress);
        let timeline = timeline::Timeline::record(job, progress)?;
        let smallest = fit::smallest_device(trace, timeline.peak_held_bytes, progress)?;
        let out_of_memory = refusals::judge(job, progress)?;
        let failure = out_of_memory
            .last()
            .filter(|it| !it.survived && !trace.is_text());
        let (peak, summary) = (peak::moment(job), recording.and_then(|it| it.summary));
        let stated = job.refusals().iter().filter_map(|it| it.stated.live);
        let stated = stated.chain(summary.map(|it| it.peak_live_bytes));
        let if_replayed = |bytes| (!trace.is_text()).then_some(bytes);
        Ok(Explanation {
            verdict: String::new(),
            next_step: String::new(),
            trace: trace.name().to_owned(),
            allocator: recording.map(|it| it.allocator),
            gpu: trace.gpu(),
            gpus: recording.map_or(Vec::new(), |it| it.gpus.clone()),
            events: job.event_count(),
            live_at_start_bytes: job.sizes[..job.first_blocks].iter().sum(),
            peak_live_bytes: stated.max().unwrap_or(trace.peak_live_bytes()),
            peak,
            pending_at_peak_bytes: recording.map_or(0, |it| it.pending_at_peak_bytes),
            peak_pending_bytes: timeline.peak_pending_bytes,
            recorded_peak_held_bytes: trace.recorded_peak_held_bytes(),
            recorded_held_at_peak_bytes: recording
                .and_then(|it| it.held_at(peak.event).and_then(if_replayed)),
            peak_held_bytes: if_replayed(timeline.peak_held_bytes),
            smallest_device_bytes: if_replayed(smallest),
            pytorch_smallest_device_bytes: None,
            expandable_smallest_device_bytes: None,
            saving_bytes: 0,
            sources: peak::live_after(job, peak.event),
            sources_at_failure: failure.map(|it| peak::live_after(job, it.at.event)),
            out_of_memory,
            summary,
            growth: growth::find(job),
            swap: swap::curve(trace, progress)?,
            notes: Vec::new(),
            timeline,
            evidence: recording.map(|it| it.evidence),
            platform: recording.map_or(Platform::Cuda, |it| it.platform),
            is_moment: job.is_moment(),
        })
    }
}

/// Where a job's memory went. It displays as text for a terminal, and serializes in full.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    verdict: String,
    next_step: String,
    trace: String,
    /// `None` for a CSV trace, like `evidence`.
    allocator: Option<Allocator>,
    gpu: Option<u32>,
    gpus: Vec<GpuSummary>,
    events: u64,
    live_at_start_bytes: u64,
    peak_live_bytes: u64,
    peak: Moment,
    pending_at_peak_bytes: u64,
    peak_pending_bytes: u64,
    recorded_peak_held_bytes: Option<u64>,
    recorded_held_at_peak_bytes: Option<u64>,
    peak_held_bytes: Option<u64>,
    smallest_device_bytes: Option<u64>,
    pytorch_smallest_device_bytes: Option<u64>,
    expandable_smallest_device_bytes: Option<u64>,
    saving_bytes: u64,
    sources: Vec<peak::Group>,
    sources_at_failure: Option<Vec<peak::Group>>,
    out_of_memory: Vec<refusals::Judgement>,
    summary: Option<Summary>,
    growth: Vec<growth::Growth>,
    swap: Vec<swap::Point>,
    notes: Vec<String>,
    #[serde(skip)]
    timeline: timeline::Timeline,
    #[serde(skip)]
    evidence: Option<Evidence>,
    #[serde(skip)]
    platform: Platform,
    #[serde(skip)]
    is_moment: bool,
}

impl Explanation {
    /// The conclusion, in a few plain sentences.
    pub fn verdict(&self) -> &str {
        &self.verdict
    }

    /// The one thing to do next, with its command or its line.
    pub fn next_step(&self) -> &str {
        &self.next_step
    }

    /// The most bytes that snugmem holds on the same events, with no limit. It is 0 for an error or
    /// a summary, which has no events.
    pub fn peak_held_bytes(&self) -> u64 {
        self.peak_held_bytes.unwrap_or(0)
    }

    /// The smallest simulated device that was found to fit the events, or 0 if there are none.
    pub fn smallest_device_bytes(&self) -> u64 {
        self.smallest_device_bytes.unwrap_or(0)
    }

    /// The same for a model of PyTorch's allocator, unless the file is of one moment or RMM's.
    pub fn pytorch_smallest_device_bytes(&self) -> Option<u64> {
        self.pytorch_smallest_device_bytes
    }

    /// By how much that is larger than snugmem's. It is 0 where snugmem does not run.
    pub fn saving_bytes(&self) -> u64 {
        self.saving_bytes
    }

    /// Writes one web page, with a chart and a table, that needs no other file and no network.
    ///
    /// # Errors
    ///
    /// When `out` fails.
    pub fn write_html(&self, out: impl io::Write) -> io::Result<()> {
        page::write(self, out)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::write(self, f)
    }
}

/// Why a trace could not be explained. Its message gives the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{trace}: {cause}")]
pub struct ExplainError {
    trace: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(
        "it has {} live, more than the limit of {}: are its sizes in bytes?",
        show::size(*.0),
        show::size(MOST_LIVE_BYTES)
    )]
    TooLarge(u64),
    #[error("it cannot be simulated: {0}")]
    Pool(#[from] snugmem::Error),
    #[error("it cannot be simulated: {0}")]
    Replay(#[from] ReplayError),
}
