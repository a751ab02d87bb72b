//! The progress bar.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use snugmem_trace::Progress;

/// Work that is done by then needs no bar.
const PATIENCE: Duration = Duration::from_secs(1);

/// Runs `work` with a bar on standard error, if that is a terminal, and then wipes the bar.
pub(crate) fn during<T>(work: impl FnOnce(Progress) -> T) -> T {
    if !io::stderr().is_terminal() {
        return work(Progress::default());
    }
    let style = |template| ProgressStyle::with_template(template).expect("a valid template");
    let measured = style("{msg:<14} [{wide_bar}] {percent:>3}%").progress_chars("=> ");
    // Only a read from a pipe has no total.
    let open_ended = style("{msg:<14} {binary_bytes}");
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
    let (shown, start) = (bar.clone(), Instant::now());
    let outcome = work(Progress::new(move |stage, done, total| {
        if start.elapsed() < PATIENCE {
            return;
        }
        if shown.message() != stage {
            shown.set_style(total.map_or(&open_ended, |_| &measured).clone());
            shown.set_message(stage);
        }
        shown.update(|state| {
            state.set_len(total.unwrap_or(0));
            state.set_pos(done);
        });
    }));
    if !bar.message().is_empty() {
        bar.finish_and_clear();
    }
    outcome
}
