//! The rule for fences.

use super::failure::{Finding, Outcome, ensure, failed};
use super::probe::{Probe, expect_and_release, filled_buffer};
use crate::storage::{ComputeStorage, Progress, Stream};

pub(super) fn default_stream<S: ComputeStorage>(
    storage: &mut S,
    probe: &mut Probe<'_, S::Resource>,
) -> Outcome {
    let parts = filled_buffer(storage, probe, &[64])?;
    if let Some(fences) = storage.fences() {
        ensure!(
            fences.has_stream(Stream::DEFAULT),
            "the default stream is missing"
        );
        match fences.record(Stream::DEFAULT).map_err(failed("record"))? {
            Progress::Idle => {}
            Progress::Busy(fence) => {
                fence.has_passed().map_err(failed("has_passed"))?;
                fence.wait().map_err(failed("wait"))?;
                let has_passed = fence.has_passed().map_err(failed("has_passed"))?;
                ensure!(has_passed, "a fence has not passed after a wait for it");
            }
            Progress::Capturing => {
                return Err(Finding("the default stream claims to be capturing".into()));
            }
        }
    }
    expect_and_release(storage, probe, &parts, "after a fence")
}
