//! Out-of-memory errors and the table of `memory_summary()`, alone or anywhere in a log.
//!
//! Terminals and mail wrap, colour, quote and frame such text. So it is searched in lower case, with
//! no spaces, no escape sequences, no `>`, and nothing but ASCII.

mod figures;
mod message;
mod summary;

use std::collections::{BTreeMap, VecDeque};
use std::io::BufRead;

use super::choice::{Choice, gpu_number};
use super::limits::{self, Limit};
use super::recording::{Evidence, GpuSummary, Platform, Recording, Summary};
use super::{Cause, Trace};
use message::Message;

/// No message or table is longer. One that lists hundreds of processes comes near.
const LONGEST: usize = 16 << 10;
const WINDOW: usize = 16 * LONGEST;
/// For each GPU, only the last so many errors are kept.
const MOST_KEPT: usize = 1000;
const ESCAPE: u8 = 0x1b;

/// What has been found so far.
#[derive(Default)]
pub(super) struct Log {
    /// The text that has not been searched, squeezed.
    window: String,
    is_in_escape: bool,
    bytes_read: u64,
    gpus: BTreeMap<u32, Gpu>,
    has_bare_error: bool,
    has_windows_path: bool,
}

#[derive(Default)]
struct Gpu {
    errors: u64,
    messages: VecDeque<Message>,
    summary: Option<Summary>,
}

impl Log {
    /// Takes in some text, which may be cut anywhere.
    pub(super) fn add(&mut self, text: &[u8]) -> Result<(), Cause> {
        self.bytes_read += text.len() as u64;
        Limit::LogSize.refuse_if(self.bytes_read > limits::LOG_BYTES)?;
        for &byte in text {
            if self.is_in_escape || byte == ESCAPE {
                self.is_in_escape = !byte.is_ascii_alphabetic();
            } else if byte.is_ascii_graphic() && byte != b'>' {
                self.window.push(byte.to_ascii_lowercase().into());
            } else if (1..b'\t').contains(&byte) && self.window.ends_with("gpu") {
                // PyTorch 2.3 prints the GPU's number as the character that has that code.
                self.window.push((b'0' + byte).into());
            }
        }
        match self.window.len() {
            ..WINDOW => Ok(()),
            len => self.search(len - LONGEST),
        }
    }

    /// Reads the `rest`, and gives a trace with no events, unless the text had nothing to tell.
    pub(super) fn finish(
        mut self,
        name: &str,
        mut rest: impl BufRead,
        choice: Choice,
    ) -> Result<Option<Trace>, Cause> {
        while let text @ [_, ..] = rest.fill_buf()? {
            let len = text.len();
            self.add(text)?;
            rest.consume(len);
        }
        self.search(self.window.len())?;
        let gpus = Vec::from_iter(self.gpus.iter().map(|(&gpu, it)| it.summarise(gpu)));
        if gpus.is_empty() {
            return if self.has_bare_error {
                Err(Cause::BareError)
            } else {
                Ok(None)
            };
        }
        let gpu = choice.among(&gpus)?;
        let found = self.gpus.remove(&gpu).unwrap_or_default();
        let mut recording = Recording {
            evidence: Evidence::Text,
            gpu,
            gpus,
            held: Vec::from_iter(found.most_held().map(|bytes| (0, bytes))),
            summary: found.summary,
            ..Recording::default()
        };
        for message in found.messages {
            (recording.allocator, recording.platform) = (message.allocator, message.platform);
            recording.refusals.push(message.refusal);
        }
        if self.has_windows_path {
            recording.platform = Platform::Windows;
        }
        Ok(Some(Trace {
            name: name.to_owned(),
            recording: Some(recording),
            ..Trace::default()
        }))
    }

    /// Reads whatever starts in the window before `end`, and drops that part.
    fn search(&mut self, end: usize) -> Result<(), Cause> {
        let window = std::mem::take(&mut self.window);
        self.has_windows_path |= window.contains("site-packages\\");
        self.has_bare_error |= message::BARE.iter().any(|it| window.contains(it));
        let openings = message::OPENINGS.into_iter().chain([summary::OPENING]);
        let mut starts = Vec::from_iter(openings.flat_map(|it| window.match_indices(it)));
        starts.sort_unstable();
        for (index, &(start, _)) in starts.iter().enumerate().take_while(|(_, it)| it.0 < end) {
            let next = starts.get(index + 1).map_or(window.len(), |it| it.0);
            self.read(&window[start..next.min(start + LONGEST)])?;
        }
        self.window = window;
        self.window.drain(..end);
        Ok(())
    }

    fn read(&mut self, text: &str) -> Result<(), Cause> {
        if let Some((gpu, summary)) = summary::read(text) {
            self.gpus.entry(gpu_number(gpu)?).or_default().summary = Some(summary);
        } else if let Some(message) = message::read(text) {
            let gpu = self.gpus.entry(gpu_number(message.gpu)?).or_default();
            // A traceback that is passed on prints its error again.
            if gpu.messages.back() != Some(&message) {
                gpu.errors += 1;
                gpu.messages.push_back(message);
                gpu.messages
                    .drain(..gpu.messages.len().saturating_sub(MOST_KEPT));
            }
        }
        Ok(())
    }
}

impl Gpu {
    fn most_held(&self) -> Option<u64> {
        let stated = self.messages.iter().filter_map(|it| it.refusal.stated.held);
        stated
            .chain(self.summary.map(|it| it.peak_held_bytes))
            .max()
    }

    fn summarise(&self, gpu: u32) -> GpuSummary {
        let last = self.messages.back().and_then(|it| it.refusal.stated.held);
        GpuSummary {
            gpu,
            events: 0,
            out_of_memory_events: self.errors.max(self.summary.map_or(0, |it| it.errors)),
            held_bytes: last.or(self.summary.map(|it| it.held_bytes)).unwrap_or(0),
        }
    }
}
