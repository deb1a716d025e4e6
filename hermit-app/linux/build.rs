//! Links this package's binaries as images.

fn main() {
    hermit_app_build::link_images();
}
