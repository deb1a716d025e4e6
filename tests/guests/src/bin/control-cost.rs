//! For `qemu/compare`: prints the median microseconds of registering 4 KiB and 1 GiB, of making an RC
//! QP, and of moving one from RESET to RTS. `qemu/yardsticks/src/control_cost.c` is its native twin.
#![no_std]
#![no_main]
#![allow(unsafe_code)]

extern crate alloc;

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::*;

hermit_app::entry!(main);

const MANY: usize = 101;
const FEW: usize = 3;
const PAGE: usize = 4096;

fn print_median(mut times: Vec<Duration>) {
    times.sort();
    hermit_app::println!("{}", times[times.len() / 2].as_secs_f64() * 1e6);
}

fn time_registration(pd: &ProtectionDomain, bytes: usize, count: usize) -> Result<()> {
    let (mut memory, mut times) = (alloc::vec![1_u8; bytes + PAGE], Vec::new());
    let start = memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE));
    for _ in 0..count {
        let began = Instant::now();
        // SAFETY: the range lies in `memory`, which outlives the region, and no request names it.
        let _region =
            unsafe { raw::MemoryRegion::register(pd, start, bytes, Access::LOCAL_WRITE) }?;
        times.push(began.elapsed());
    }
    print_median(times);
    Ok(())
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(256)?);
    time_registration(&pd, PAGE, MANY)?;
    time_registration(&pd, 1 << 30, FEW)?;

    let (mut config, mut making, mut connecting) = (QpConfig::new(&cq), Vec::new(), Vec::new());
    config.capacity = QpCapacity {
        max_send_wr: 128,
        max_recv_wr: 128,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    for _ in 0..MANY {
        let began = Instant::now();
        let qp = pd.create_qp::<RC>(&config)?;
        let made = Instant::now();
        let itself = Connection::new(&port, port.own_address(), qp.number());
        let _qp = qp.init(&port, Access::empty())?.connect(&itself)?;
        connecting.push(made.elapsed());
        making.push(made - began);
    }
    print_median(making);
    print_median(connecting);
    Ok(())
}
