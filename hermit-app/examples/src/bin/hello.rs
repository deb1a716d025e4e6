//! The smallest guest: `univerbs run hello -- world`.

#![no_std]
#![no_main]

hermit_app::entry!(main);

fn main() {
    let name = hermit_app::args().next().unwrap_or("unikernel");
    hermit_app::println!("Hello, {name}");
}
