//! Registers memory of every kind that an image has, and lets the device read and write it.
#![allow(unsafe_code)]

use alloc::vec;
use core::hint::black_box;
use core::ptr;
use core::time::Duration;

use hermit_app::thread;
use kernel_verbs::{
    Access, CompletionQueue, Connection, Context, ProtectionDomain, QpConfig, QueuePair, RC,
    Remote, Request, Result, raw,
};

/// It spans several pages.
const BYTES: usize = 10_000;
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn check_every_kind() -> Result<()> {
    static mut INITIALISED: [u8; BYTES] = [7; _];
    static mut ZEROED: [u8; BYTES] = [0; _];
    static CONSTANT: [u8; BYTES] = [9; _];

    let device = Loopback::new()?;
    let (initialised, zeroed) = (&raw mut INITIALISED, &raw mut ZEROED);
    // SAFETY: this function runs once, and nothing else names the two statics.
    let (initialised, zeroed) = unsafe { (&mut *initialised, &mut *zeroed) };
    assert!(black_box(&*initialised) == &[7; BYTES] && black_box(&*zeroed) == &[0; BYTES]);
    device.reads_and_writes(initialised)?;
    device.reads_and_writes(zeroed)?;
    device.reads_and_writes(&mut [3; BYTES])?;
    thread::spawn(|| Loopback::new()?.reads_and_writes(&mut [4; BYTES])).join()?;

    device.reads(&CONSTANT)?;
    device.reads(hermit_app::args().next().expect("it chose this check").as_bytes())?;
    // SAFETY: code is mapped readable and never changes, and this function is longer than that.
    device.reads(unsafe { &*(check_every_kind as *const [u8; 32]) })
}

/// A queue pair that is its own peer.
struct Loopback {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair<RC>,
}

impl Loopback {
    fn new() -> Result<Self> {
        let context = Context::open()?;
        let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(4)?);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, access)?;
        let itself = Connection::new(&port, port.own_address(), qp.number());
        Ok(Self { qp: qp.connect(&itself)?, pd, cq })
    }

    fn reads(&self, memory: &[u8]) -> Result<()> {
        let (start, length) = (memory.as_ptr().cast_mut(), memory.len());
        // SAFETY: `memory` outlives the region, and nobody may write it.
        let source =
            unsafe { raw::MemoryRegion::register(&self.pd, start, length, Access::REMOTE_READ) }?;
        let target = self.pd.region(length, Access::empty())?;
        self.qp.post(Request::read(target.slice(..), remote(&source)))?;
        self.cq.wait(TIMEOUT)?.check()?;

        let mut landed = vec![0; length];
        target.read(0, &mut landed);
        assert!(landed == memory, "the device read other bytes at {start:?}");
        source.deregister()
    }

    fn reads_and_writes(&self, memory: &mut [u8; BYTES]) -> Result<()> {
        // The device must see the running program's bytes, and not those of the image's file.
        memory[BYTES / 2] = 0xaa;
        self.reads(memory)?;

        let pattern: [u8; BYTES] = core::array::from_fn(|index| (index % 251) as u8);
        let source = self.pd.region(BYTES, Access::empty())?;
        source.write(0, &pattern);
        let (start, access) = (memory.as_mut_ptr(), Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        // SAFETY: `memory` is not used again until the region is deregistered.
        let target = unsafe { raw::MemoryRegion::register(&self.pd, start, BYTES, access) }?;
        self.qp.post(Request::write(source.slice(..), remote(&target)))?;
        self.cq.wait(TIMEOUT)?.check()?;
        target.deregister()?;
        assert!(*memory == pattern, "the device wrote elsewhere than {:?}", ptr::from_ref(memory));
        Ok(())
    }
}

fn remote(region: &raw::MemoryRegion) -> Remote {
    Remote { address: region.sge(0, 0).address, rkey: region.rkey() }
}
