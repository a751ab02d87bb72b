//! As the real driver does, the library has its name, and calls its own functions whatever else
//! defines them.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname=libcuda.so.1,-Bsymbolic-functions");
    }
}
