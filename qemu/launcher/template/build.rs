fn main() {
    hermit_app_build::link_images();
}
