//! Every rule can fail, and a failure names the right one.

use snugmem::conformance::Rule;

use crate::queued::{Fault, check};

#[test]
fn the_device_passes_when_it_has_no_fault() {
    check(Fault::None).unwrap();
    check(Fault::Plain).unwrap();
    check(Fault::RoundsUp).unwrap();
}

#[test]
fn each_fault_breaks_its_rule() {
    use Fault::*;
    for (fault, rule, words) in [
        (OddAlignment, Rule::Properties, "alignment is 48"),
        (MoreFreeThanTotal, Rule::Properties, "are free, out of"),
        (RoundsDown, Rule::Size, "alloc(1) gave Full(0)"),
        (StartsAtAnOffset, Rule::Size, "offset: 64"),
        (ReusesIds, Rule::UniqueIds, "given twice"),
        (IgnoresOffsets, Rule::Contents, "is wrong after a write"),
        (ResourceRunsToTheEnd, Rule::Contents, "512 bytes reads as"),
        (FlushWipesBuffers, Rule::Dealloc, "were given back"),
        (NeverFrees, Rule::Dealloc, "no room"),
        (TruncatesSizes, Rule::Refusal, "gave Ok"),
        (UntypedRefusal, Rule::Refusal, "gave Err(Driver"),
        (OutOfMemoryAboveTheMaximum, Rule::Refusal, "OutOfMemory"),
        (LeaksLeases, Rule::Lease, "outlives its resource"),
        (PinsTheWrongRange, Rule::Lease, "in a pinned resource"),
        (NoDefaultStream, Rule::Fences, "is missing"),
        (AlwaysCapturing, Rule::Fences, "capturing"),
        (FenceNeverPasses, Rule::Fences, "has not passed"),
        (BarrierDoesNotWait, Rule::Relocation, "after a barrier"),
        (CompletionDoesNotWait, Rule::Relocation, "and completion"),
        (CopiesHalf, Rule::Relocation, "byte 256 of a range of 512"),
        (NoCopyWithinABuffer, Rule::Relocation, "within one buffer"),
        (BatchDropsCopies, Rule::Relocation, "copy_batch between"),
        (OnlyBatchesCopy, Rule::Relocation, "copy between"),
        (HidesItsRelocation, Rule::NoRelocation, "barrier gave Ok"),
        (OffsetsOf20Bits, Rule::Managed, "in a block"),
    ] {
        let failure = check(fault).expect_err(&format!("{fault:?} went unseen"));
        let message = failure.to_string();
        assert_eq!(failure.rule(), rule, "{fault:?}: {message}");
        assert!(message.contains(words), "{fault:?}: {message}");
    }
}
