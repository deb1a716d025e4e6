//! Looks its arguments up in the path cache: `univerbs run resolve --route-data FILE -- 8 node2`.

#![no_std]
#![no_main]

use kernel_verbs::{Context, Path, Result};

hermit_app::entry!(main);

fn main() -> Result<()> {
    let port = Context::open()?.port(1)?;
    for destination in hermit_app::args() {
        let Path { address, mtu, .. } = port.resolve(destination)?;
        hermit_app::println!(
            "{destination}: LID {}, GID {}, SL {}, MTU {mtu}",
            address.dlid,
            address.dgid,
            address.sl
        );
    }
    Ok(())
}
