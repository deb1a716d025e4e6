//! A one-sided lookup: the client READs a hash table, and the server's processor takes no part.
//!
//! `univerbs run key-value -- 7 12 5` looks up those keys in a table of squares.

#![no_std]
#![no_main]

use core::time::Duration;

use kernel_verbs::{Access, Connection, Context, QpConfig, RC, Request, Result};

hermit_app::entry!(main);

const SLOTS: u64 = 64;
/// A key, then its value. Key 0 marks a free slot.
const SLOT_BYTES: usize = 16;

/// The offsets at which `key` may be, in the order of probing.
fn places(key: u64) -> impl Iterator<Item = usize> {
    let home = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    (home..home + SLOTS).map(|slot| (slot % SLOTS) as usize * SLOT_BYTES)
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, cq) = (context.port(1)?, context.create_cq(16)?);
    let (server_pd, client_pd) = (context.alloc_pd()?, context.alloc_pd()?);

    let table = server_pd.region(SLOTS as usize * SLOT_BYTES, Access::REMOTE_READ)?;
    for key in 1..=40 {
        let free = places(key).find(|&at| table.load_u64(at) == 0).expect("the table has room");
        table.store_u64(free + 8, key * key);
        table.store_u64(free, key);
    }

    let config = QpConfig::new(&cq);
    let server = server_pd.create_qp::<RC>(&config)?.init(&port, Access::REMOTE_READ)?;
    let client = client_pd.create_qp::<RC>(&config)?.init(&port, Access::empty())?;
    let to = |qpn| Connection::new(&port, port.own_address(), qpn);
    let server = server.ready_to_receive(&to(client.number()))?;
    let client = client.connect(&to(server.number()))?;

    // This is all that the client knows of the server's memory.
    let start = table.remote(0);
    let slot = client_pd.region(SLOT_BYTES, Access::empty())?;
    let look_up = |key| -> Result<Option<u64>> {
        for place in places(key) {
            client.post(Request::read(slot.slice(..), start.offset(place as u64)))?;
            cq.wait(Duration::from_secs(10))?.check()?;
            match slot.load_u64(0) {
                0 => break,
                found if found == key => return Ok(Some(slot.load_u64(8))),
                _ => {}
            }
        }
        Ok(None)
    };
    for key in hermit_app::args() {
        match key.parse().ok().map(look_up).transpose()?.flatten() {
            Some(value) => hermit_app::println!("{key}: {value}"),
            None => hermit_app::println!("{key}: not found"),
        }
    }
    Ok(())
}
