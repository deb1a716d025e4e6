//! Builds the `univerbs` binary and every image, for tests that will run in the lab.

fn main() {
    harness::build_everything();
}
