//! A guest made of nothing but the ABI, inside the test's process. It can say what the library
//! never would.

#![allow(unsafe_code)]

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use kernel_verbs_abi::command::*;
use kernel_verbs_abi::mailbox::{Call, DataPath, MAILBOX_BYTES, MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::submission::{Head, Producer};
use kernel_verbs_abi::verbs::*;
use kernel_verbs_abi::{Handle, PAGE_BYTES, RingMemory, VERSION, completion};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use univerbs_proxy::client::{Attachment, Connection, GuestSpec};
use univerbs_proxy::{Grant, Segment};
use zerocopy::{FromBytes, IntoBytes};

/// A memfd as the proxy demands it.
pub fn sealed_ram(bytes: u64) -> File {
    let file = File::from(
        memfd_create("ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).expect("a memfd"),
    );
    file.set_len(bytes).expect("it is sparse");
    fcntl_add_seals(&file, SealFlags::SHRINK).expect("it takes seals");
    file
}

/// Why a hypercall gave no reply.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// With the hint.
    Refused(Errno, String),
    /// With the reason.
    Detached(String),
}

/// Its RAM has two halves of [`HALF`](Self::HALF) bytes, at 0 and at [`HIGH`](Self::HIGH).
/// Rings that it hands out must not outlive it.
pub struct RawGuest {
    /// Its RAM.
    pub ram: File,
    /// Its mailbox.
    pub mailbox: Mailbox,
    /// Where that is mapped.
    pub mailbox_start: NonNull<u8>,
    /// Its device.
    pub attachment: Attachment,
    memory: NonNull<u8>,
    sequence: u64,
    unused: u64,
}

/// A context with one of each object that traffic needs.
#[allow(missing_docs, reason = "each is what its name says")]
pub struct RawContext {
    pub handle: Handle,
    pub ring: Producer<SharedLines>,
    pub ring_memory: RingMemory<SharedLines>,
    pub pd: Handle,
    pub cq: Handle,
    pub completions: completion::Consumer<SharedLines>,
    pub completion_memory: RingMemory<SharedLines>,
    /// The region's guest-virtual address is its physical one.
    pub region: PageRun,
    pub keys: Keys,
    pub address: AddressAttr,
}

/// A QP's handle and number.
pub type RawQp = CreatedQp;

fn map(file: impl AsFd, bytes: usize) -> NonNull<u8> {
    // SAFETY: the kernel picks the address.
    let start = unsafe {
        mmap(ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)
    };
    NonNull::new(start.expect("room to map it").cast()).expect("a mapping is not null")
}

impl RawGuest {
    /// The size of each half of its RAM.
    pub const HALF: u64 = 64 << 20;
    /// The physical address of the second half.
    pub const HIGH: u64 = 4 << 30;
    /// The size of a [`RawContext`]'s region.
    pub const REGION_BYTES: u64 = 16 << 20;

    /// The name under which it may listen at the loopback address, and connect to it.
    pub const HOST: &str = "here";
    /// A multicast group that it may join.
    pub const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 0, 0, 1));

    /// Attaches to the proxy at `socket`, without the handshake.
    pub fn attach(socket: &str, name: &str) -> Self {
        let ram = sealed_ram(2 * Self::HALF);
        let segments = [(0, 0), (Self::HIGH, Self::HALF)].map(|(address, offset)| Segment {
            address,
            offset,
            length: Self::HALF,
        });
        let mut spec = GuestSpec::new(name, ram.as_fd(), segments.into(), DataPath::RING);
        let grant = |listens| Grant {
            name: Self::HOST.into(),
            ip: [127, 0, 0, 1].into(),
            port: None,
            listens,
        };
        let group = Grant { name: Self::GROUP.to_string(), ip: Self::GROUP, ..grant(false) };
        spec.grants = vec![grant(true), grant(false), group];
        let attachment = Connection::open(socket.as_ref())
            .and_then(|proxy| proxy.attach(spec))
            .expect("the proxy lives");
        let (mailbox_start, memory) =
            (map(&attachment.mailbox, MAILBOX_BYTES), map(&ram, Self::HALF as usize));
        // SAFETY: the mapping lasts until this value is dropped.
        let mailbox = Mailbox::new(unsafe { SharedLines::new(mailbox_start, MAILBOX_LINES) });
        Self { ram, mailbox, mailbox_start, attachment, memory, sequence: 0, unused: PAGE_BYTES }
    }

    /// Attaches, and shakes hands.
    pub fn greeted(socket: &str) -> Self {
        let mut guest = Self::attach(socket, "raw");
        guest
            .call(
                Handle::NONE,
                &Hello { version: VERSION.into(), probe_address: 0, probe_value: 0 },
                &[],
            )
            .expect("a handshake");
        guest
    }

    /// Wakes the proxy.
    pub fn ring_doorbell(&self) {
        rustix::io::write(&self.attachment.doorbell, &1_u64.to_ne_bytes())
            .expect("it is an eventfd");
    }

    /// Calls `look` until it finds something, or the guest is detached.
    #[track_caller]
    pub fn wait<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T, Failure> {
        let began = Instant::now();
        loop {
            if let Some(found) = look() {
                return Ok(found);
            } else if let Some(reason) = self.mailbox.lost_reason(&mut [0; _]) {
                return Err(Failure::Detached(String::from_utf8_lossy(reason).into()));
            }
            assert!(began.elapsed() < Duration::from_secs(120), "the proxy hangs, or has died");
            std::thread::yield_now();
        }
    }

    /// A hypercall that claims `length` bytes, whatever `body` has.
    pub fn exchange(
        &mut self,
        verb: Verb,
        context: Handle,
        body: &[u8],
        length: u64,
    ) -> Result<Vec<u8>, Failure> {
        self.sequence += 1;
        self.mailbox.write_body(0, body);
        self.mailbox.post_call(Call { sequence: self.sequence, verb, context, length });
        self.ring_doorbell();
        let (errno, length) = self.wait(|| self.mailbox.reply_to(self.sequence))?;
        let mut reply = vec![0; length];
        self.mailbox.read_body(0, &mut reply);
        match errno {
            Errno(0) => Ok(reply),
            errno => Err(Failure::Refused(errno, String::from_utf8_lossy(&reply).into())),
        }
    }

    /// The bytes of a command that has page runs as its tail.
    pub fn body<C: Command>(command: &C, runs: &[PageRun]) -> Vec<u8> {
        let mut body = command.as_bytes().to_vec();
        body.resize(tail_offset::<C>(), 0);
        body.extend(runs.as_bytes());
        body
    }

    /// A well-formed hypercall.
    pub fn call<C: Command>(
        &mut self,
        context: Handle,
        command: &C,
        runs: &[PageRun],
    ) -> Result<C::Reply, Failure> {
        let body = Self::body(command, runs);
        let reply = self.exchange(C::VERB, context, &body, body.len() as u64)?;
        Ok(C::Reply::read_from_prefix(&reply).expect("a whole reply").0)
    }

    /// Unused pages for `bytes`.
    pub fn pages(&mut self, bytes: u64) -> PageRun {
        let run = PageRun { address: self.unused, pages: bytes.div_ceil(PAGE_BYTES) };
        self.unused += run.pages * PAGE_BYTES;
        assert!(self.unused <= Self::HALF);
        run
    }

    /// The bytes at a physical address in the low half.
    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.ram.read_exact_at(&mut bytes, address).expect("it is in RAM");
        bytes
    }

    fn ring(&mut self, lines: usize) -> (PageRun, RingMemory<SharedLines>) {
        let run = self.pages((kernel_verbs_abi::CONTROL_BYTES + 64 * lines) as u64);
        // SAFETY: the pages lie in the mapping, which the ring's user lets outlive it.
        (run, unsafe { RingMemory::at(self.memory.add(run.address as usize), lines) })
    }

    /// Opens a context, with a region that allows everything.
    pub fn open(&mut self) -> Result<RawContext, Failure> {
        let ((requests, ring_memory), (results, completion_memory)) =
            (self.ring(1024), self.ring(512));
        let place = RingLocation { offset: 0, slots: 1024 };
        let handle = self.call(Handle::NONE, &Open { ring: place }, &[requests])?;
        let (pd, region) = (self.call(handle, &AllocPd {}, &[])?, self.pages(Self::REGION_BYTES));
        let register = RegisterMemory {
            address: region.address,
            length: Self::REGION_BYTES,
            pd,
            access: Access::all(),
        };
        let port = self.call(handle, &QueryPort { port: 1 }, &[])?;
        let on_roce = (port.link_layer == LinkLayer::ETHERNET).into();
        let dgid = self.call(handle, &QueryGid { port: 1, index: u32::from(on_roce) }, &[])?.gid;
        let features = self.call(handle, &QueryDevice {}, &[])?.features;
        Ok(RawContext {
            cq: self.call(handle, &CreateCq { depth: 4096, ring: place }, &[results])?,
            keys: self.call(handle, &register, &[region])?,
            address: AddressAttr {
                dgid,
                dlid: port.lid,
                is_global: on_roce | u8::from(features.contains(DeviceFeatures::GRH_REQUIRED)),
                sgid_index: on_roce,
                hop_limit: 1,
                port: 1,
                ..Default::default()
            },
            ring: Producer::new(ring_memory),
            completions: completion::Consumer::new(completion_memory),
            handle,
            ring_memory,
            pd,
            completion_memory,
            region,
        })
    }

    /// A QP that is ready to send, and is its own peer.
    pub fn looped_qp(
        &mut self,
        context: &RawContext,
        transport: QpType,
        srq: Handle,
    ) -> Result<RawQp, Failure> {
        let RawContext { handle, pd, cq, address, .. } = *context;
        let capacity = QpCapacity {
            max_send_wr: 512,
            max_recv_wr: 64,
            max_send_sge: 4,
            max_recv_sge: 4,
            max_inline_data: 256,
        };
        let qp = self.call(
            handle,
            &CreateQp { pd, send_cq: cq, recv_cq: cq, srq, capacity, transport, reserved: [0; 3] },
            &[],
        )?;
        let attr = QpAttr {
            address,
            access: Access::REMOTE,
            dest_qpn: qp.number,
            path_mtu: Mtu::B1024,
            port: 1,
            timeout: 18,
            retry_count: 7,
            rnr_retry: 1,
            min_rnr_timer: 1,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            ..Default::default()
        };
        use QpAttrMask as Mask;
        let reliable = |mask| if transport == QpType::RC { mask } else { Mask::empty() };
        let (rights, path) = match transport {
            QpType::UD => (Mask::QKEY, Mask::empty()),
            _ => (Mask::ACCESS, Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN),
        };
        for (state, mask) in [
            (QpState::INIT, Mask::PORT | Mask::PKEY_INDEX | rights),
            (QpState::RTR, path | reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)),
            (
                QpState::RTS,
                Mask::SQ_PSN
                    | reliable(
                        Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC,
                    ),
            ),
        ] {
            let attr = QpAttr { state, ..attr };
            self.call(handle, &ModifyQp { qp: qp.handle, mask: mask | Mask::STATE, attr }, &[])?;
        }
        Ok(qp)
    }

    /// Publishes what is staged, and waits for one completion.
    pub fn complete(&self, context: &RawContext) -> Result<WorkCompletion, Failure> {
        context.ring.publish();
        self.ring_doorbell();
        self.wait(|| context.completions.take()).map(|entry| entry.unpack())
    }
}

impl RawContext {
    /// The head of a signalled WRITE of one entry, to the middle of the region.
    pub fn write(&self, qp: RawQp) -> Head {
        let target = self.region.address + RawGuest::REGION_BYTES / 2;
        Head {
            opcode: Opcode::WRITE,
            flags: SendFlags::SIGNALLED,
            count: 1,
            queue: qp.handle,
            target,
            key: self.keys.rkey,
            ..Head::default()
        }
    }

    /// The first `length` bytes of the region.
    pub fn sge(&self, length: u32) -> Sge {
        Sge { address: self.region.address, length, lkey: self.keys.lkey }
    }

    /// Stages a request whose payload is one entry.
    pub fn stage(&self, head: Head, sge: Sge) {
        self.ring.stage(&head, |payload| payload.sge(sge));
    }
}

impl Drop for RawGuest {
    fn drop(&mut self) {
        for (start, bytes) in
            [(self.mailbox_start, MAILBOX_BYTES), (self.memory, Self::HALF as usize)]
        {
            // SAFETY: the mappings are this value's own.
            unsafe { munmap(start.as_ptr().cast(), bytes) }.expect("they are mapped");
        }
    }
}
