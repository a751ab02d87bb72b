//! Bytes as a run of the shared paged pool, with its arenas, captures, spill and sleep.

use super::common::{KIB, MIB, PAGE};
use super::input::Input;
use super::paged_model::{ARENAS, Model, Op, Reach, STREAMS, Setup, TAGS};

pub fn run(input: &mut Input, reach: &mut Reach) {
    // The default page size follows the size of the job, so it needs large jobs too.
    let (page_size, unit) = input.pick(&[
        (Some(PAGE), MIB),
        (Some(2 * PAGE), MIB),
        (Some(3 * PAGE), MIB),
        (None, MIB),
        (None, 16 * MIB),
        (None, 128 * MIB),
    ]);
    let room = 16 * unit..input.pick(&[48, 160]) * unit;
    let mut model = Model::new(Setup {
        capacity: input.maybe(60, room.clone()),
        limit: input.maybe(60, room),
        page_size,
        spill: input.maybe(50, 6..64).unwrap_or(0) * unit,
        device_fences: input.chance(40),
    });
    for mut step in input.steps() {
        model.apply(op(&mut step, unit), reach);
    }
    model.end();
}

fn op(input: &mut Input, unit: u64) -> Op {
    match input.byte() {
        0..72 => Op::Allocate {
            stream: input.index(STREAMS),
            arena: input.index(2 * ARENAS).checked_sub(ARENAS),
            bytes: size(input, unit),
            align: 1 << input.maybe(15, 0..24).unwrap_or(0),
        },
        72..138 => Op::Free(input.byte().into()),
        138..144 => Op::UnrecordedUse {
            block: input.byte().into(),
            stream: input.index(STREAMS),
        },
        144..154 => Op::Use {
            block: input.byte().into(),
            stream: input.index(STREAMS),
        },
        154..170 => Op::Hold(input.index(STREAMS)),
        170..180 => Op::Advance {
            stream: input.index(STREAMS),
            keep: input.index(6),
        },
        180..185 => Op::Finish(input.index(STREAMS)),
        185..190 => Op::Poll,
        190..192 => Op::BeginCapture(input.index(STREAMS)),
        192..196 => Op::EndCaptures,
        196..200 => Op::Retire {
            stream: input.index(STREAMS),
            destroy: input.chance(50),
        },
        200..206 => Op::Open(input.index(ARENAS)),
        206..209 => Op::Freeze(input.index(ARENAS)),
        209..211 => Op::Thaw(input.index(ARENAS)),
        211..213 => Op::Close(input.index(ARENAS)),
        213..215 => Op::Trim,
        215..217 => Op::Settle,
        217..219 => Op::Foreign(input.maybe(50, 0..48 * unit).unwrap_or(0)),
        219..223 => Op::Sleep {
            tag: input.index(TAGS.len()),
            discard: input.chance(50),
        },
        223..232 => Op::Wake,
        232..238 => Op::Unspill,
        238..242 => Op::Sweep,
        242..244 => Op::TrimHost,
        244.. => Op::Fail {
            call: input.within(1..32),
            is_full: input.chance(50),
        },
    }
}

fn size(input: &mut Input, unit: u64) -> u64 {
    match input.index(13) {
        0 => input.pick(&[0, 1, 512, 256 * KIB, 256 * KIB + 1]),
        1..4 => input.within(1..256 * KIB),
        4..8 => input.within(256 * KIB..3 * unit),
        8..11 => input.within(1..12) * unit,
        _ => input.within(3 * unit..24 * unit),
    }
}
