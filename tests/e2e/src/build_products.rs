//! Builds the `univerbs` binary and every image, and prints the directory of the images.
#![allow(clippy::print_stdout, reason = "a tool for developers")]

fn main() {
    println!("{}", harness::build_everything().display());
}
