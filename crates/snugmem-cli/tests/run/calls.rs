//! The driver's semantics. The assertions of most cases are in `programs/cases.c`.

use crate::Machine;

macro_rules! cases {
    ($($test:ident: $case:literal $said:expr;)*) => {$(
        #[test]
        fn $test() {
            Machine::new().run(concat!("cases ", $case)).says(&$said);
        }
    )*};
}

cases! {
    a_free_waits_for_the_device_unless_the_block_is_a_pools: "free_waits" [];
    only_the_stream_that_frees_a_block_can_reuse_it_at_once: "streams" [];
    bad_arguments_get_the_drivers_answers: "bad_arguments" ["Tried to allocate more than 1EB"];
    questions_about_an_address_describe_its_block: "pointers" [];
    pools_and_the_device_count_each_byte_once: "pools" [];
    a_capture_is_not_broken_and_its_nodes_are_the_drivers: "graph" [];
    the_driver_and_other_processes_get_what_was_freed: "others_get_idle_memory" [];
    they_get_it_also_beside_a_pool_that_keeps_its_own: "beside_a_cache" ["CUDA out of memory"];
    our_threads_take_none_of_the_programs_signals: "waits_for_a_signal" [];
    a_peer_reaches_a_block_and_a_free_waits_for_it: "peers" [];
    a_handle_opens_its_block_until_that_is_freed: "shares" ["its owner has freed it"];
    a_reset_frees_what_belongs_to_the_context: "reset" [];
    a_block_can_be_freed_during_the_exit: "frees_at_exit" [];
}

#[test]
fn the_program_sees_the_limit_as_the_size_of_the_card() {
    let machine = Machine::new();
    for (setting, seen) in [
        ("--", "896 of 1024\n"),
        ("--limit=512MiB", "384 of 512\n"),
        ("--limit=75%", "640 of 768\n"),
        ("--limit=1TiB", "896 of 1024\n"),
        ("--headroom=96MiB", "800 of 1024\n"),
    ] {
        assert_eq!(machine.run(&format!("{setting} cases size")).out, seen);
    }
}

#[test]
fn a_full_device_is_explained_once_and_the_advice_works() {
    let machine = Machine::new();
    let ran = machine.run("cases too_much");
    assert_eq!(ran.out, "2 2 2 ");
    ran.says(&["CUDA out of memory. Tried to allocate 400.00 MiB"]);
    let (_, advice) = ran.said[0].split_once("run with ").unwrap();
    let ran = machine.run(&format!("{} cases too_much", advice.trim_end_matches('.')));
    assert_eq!(ran.out, "0 0 0 ");
    ran.says(&["blocks now spill to host memory"]);
}
