//! The ways in which a program finds the driver.

use crate::{BUILT, Machine, finish};

#[test]
fn a_program_reaches_us_by_linking_by_either_name_and_by_version() {
    let machine = Machine::new();
    for route in [
        "cases linked",
        "routes libcuda.so.1",
        "routes libcuda.so",
        "routes libcuda.so.1 cuGetProcAddress 0",
        "routes libcuda.so.1 cuGetProcAddress 1",
        "routes libcuda.so.1 cuGetProcAddress 2",
        "routes libcuda.so.1 cuGetProcAddress_v2 0",
        "routes libcuda.so.1 cuGetProcAddress_v2 1",
        "routes libcuda.so.1 cuGetProcAddress_v2 2",
    ] {
        let (program, args) = route.split_once(' ').unwrap();
        assert_eq!(
            finish(machine.command(program).args(args.split(' '))).out,
            "driver\n",
            "{route}"
        );
        let ran = machine.run(&format!("-- {route}"));
        assert_eq!(ran.out, "snugmem\n", "{route}");
        ran.says(&[]);
    }
}

#[test]
fn children_and_a_run_inside_a_run_reach_us_too() {
    let (machine, snugmem) = (Machine::new(), env!("CARGO_BIN_EXE_snugmem"));
    for words in [
        "timeout 100 cases linked",
        &format!("{snugmem} run cases linked"),
    ] {
        let ran = machine.run(words);
        assert_eq!(ran.out, "snugmem\n");
        ran.says(&[]);
    }
}

#[test]
fn a_program_that_goes_round_us_is_told_at_its_exit() {
    let (machine, folder) = (Machine::new(), BUILT.display());
    for (words, program) in [
        (format!("routes {folder}/libcuda.so.1"), "routes"),
        ("cases-with-rpath linked".into(), "cases-with-rpath"),
        (
            format!("env LD_LIBRARY_PATH={folder} cases linked"),
            "cases",
        ),
    ] {
        let ran = machine.run(&words);
        assert_eq!(ran.out, "driver\n");
        ran.says(&[&format!(
            "{program} went round snugmem: it loaded the driver as {folder}/libcuda"
        )]);
    }
    let ran = machine.run("cases own_context");
    ran.says(&["1.00 MiB in 1 allocation went round snugmem, in a context that the program made"]);
}
