//! Builds the `univerbs` binary and every image, and prints the directory of the images.

fn main() {
    println!("{}", harness::build_everything().display());
}
