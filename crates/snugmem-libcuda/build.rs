//! Builds the two shared libraries that the crate carries inside itself. `cargo install` installs
//! only programs, so the `snugmem` command has to bring them along.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Set for the build of this crate as the stand-in, which carries nothing.
const NESTED: &str = "SNUGMEM_BUILDS_STAND_IN";
/// As `DRIVER_ALIAS` in the crate `snugmem`.
const DRIVER_ALIAS: &str = "libsnugmem-driver.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_supported =
        var("CARGO_CFG_TARGET_OS") == "linux" && var("CARGO_CFG_TARGET_ENV") == "gnu";
    if !is_supported || env::var_os(NESTED).is_some() {
        return;
    }
    let out = PathBuf::from(var("OUT_DIR"));
    // Cargo has an output folder for each way to build this crate. One nested build serves all.
    let shared = out.ancestors().nth(3).unwrap_or(&out).join("stand-in");
    build_witness(&out.join("witness.so"), "libsnugmem-witness.so");
    // Linking to any library of that name makes the stand-in depend on the real driver.
    let stub = out.join(DRIVER_ALIAS);
    build_witness(&stub, DRIVER_ALIAS);
    let stand_in = build_stand_in(&shared, &stub);
    fs::copy(&stand_in, out.join("stand-in.so")).expect("the stand-in has been built");

    let rule = fs::read_to_string(stand_in.with_extension("d")).expect("Cargo lists the sources");
    let (_, sources) = rule.split_once(": ").expect("it is a rule for make");
    for source in sources.replace("\\ ", "\0").split_whitespace() {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
}

fn build_witness(output: &Path, name: &str) {
    println!("cargo::rerun-if-changed=src/witness.rs");
    let mut rustc = Command::new(var("RUSTC"));
    rustc.args([
        "src/witness.rs",
        "--edition=2024",
        "--crate-type=cdylib",
        "--cfg=witness",
    ]);
    rustc.args([
        "-O",
        "-Clto",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "--target",
        &var("TARGET"),
    ]);
    run(rustc.arg("-o").arg(output), &[&format!("-soname={name}")]);
}

fn build_stand_in(folder: &Path, stub: &Path) -> PathBuf {
    let (target, profile) = (var("TARGET"), var("PROFILE"));
    let mut cargo = Command::new(var("CARGO"));
    // A linter or a sanitizer has no place in a library that other people's programs load.
    for name in [
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "CLIPPY_ARGS",
    ] {
        cargo.env_remove(name);
    }
    cargo.env(NESTED, "1").env("CARGO_BUILD_BUILD_DIR", folder);
    cargo.args(["rustc", "--lib", "--crate-type=cdylib", "--target", &target]);
    cargo.args((profile == "release").then_some("--release"));
    for setting in [
        "dev.debug=false",
        "dev.panic='unwind'",
        "release.panic='unwind'",
        "release.lto='fat'",
    ] {
        cargo.arg(format!("--config=profile.{setting}"));
    }
    cargo.arg("--target-dir").arg(folder);
    cargo.args(["--", "--cfg=stand_in", "-Cstrip=symbols"]);
    let stub = stub.to_str().expect("Cargo's folders have names in UTF-8");
    // It has threads and a handler for the exit, so it must never be unloaded.
    let own = ["-soname=libcuda.so.1", "-Bsymbolic-functions", "-znodelete"];
    run(
        &mut cargo,
        &[&own[..], &["-rpath=$ORIGIN", "--no-as-needed", stub]].concat(),
    );
    folder
        .join(target)
        .join(profile)
        .join("libsnugmem_libcuda.so")
}

/// Runs a command that ends in the arguments of `rustc`, with these for the linker.
fn run(command: &mut Command, for_linker: &[&str]) {
    command.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    for argument in for_linker {
        command.args(["-Clink-arg=-Xlinker", &format!("-Clink-arg={argument}")]);
    }
    let status = command.status();
    assert!(
        status.as_ref().is_ok_and(|it| it.success()),
        "{command:?}: {status:?}"
    );
}

fn var(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}
