//! A proxy in the test's own process, whose soft0 notes what it is asked, and fails on request.
//! It is a debug build, so an arithmetic overflow in it fails the test.

use std::io::{self, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::net::{SocketAddrUnix, bind, listen};
use tempfile::TempDir;
use univerbs_device::*;
use univerbs_proxy::client::Connection;
use univerbs_proxy::{Config, Proxy};
use univerbs_soft_hca::SoftHca;

/// What the device was asked, and the faults that it is to make.
#[derive(Default)]
#[allow(missing_docs, reason = "each holds what its name says")]
pub struct Record {
    pub qps: Vec<QpInit>,
    pub changes: Vec<(QpAttr, QpAttrMask)>,
    pub addresses: Vec<AddressAttr>,
    pub regions: Vec<(u64, Mapping)>,
    /// Each with its QP and its length.
    pub sends: Vec<(QpId, SendRequest, usize)>,
    pub shortest_list: Option<usize>,
    pub receives: usize,
    pub shared_receives: usize,
    /// For each send, how many receives had been posted before it.
    pub receives_before: Vec<usize>,
    pub contexts: Vec<ContextId>,
    pub multicast_gids: Vec<Gid>,
    /// Fault: the newest context is told once that port 1 has gone down.
    pub losing_port: bool,
    /// Fault: the method of [`Device`] that fails.
    pub failing: &'static str,
    /// Fault: the number of the send whose data has one byte changed.
    pub corrupting: Option<usize>,
    /// Fault: the identifier of the send or receive that is refused.
    pub refusing: Option<u64>,
}

/// The running proxy.
pub struct Spy {
    /// The path of its socket.
    pub socket: String,
    record: Arc<Mutex<Record>>,
    thread: Option<(PipeWriter, JoinHandle<()>)>,
    _directory: TempDir,
}

impl Default for Spy {
    fn default() -> Self {
        let record = Arc::default();
        let device = Box::new(Spied { device: SoftHca::default(), record: Arc::clone(&record) });
        Self::start(device, record)
    }
}

impl Spy {
    /// A proxy on another device, of which nothing is recorded.
    pub fn on(device: Box<dyn Device>) -> Self {
        Self::start(device, Arc::default())
    }

    fn start(device: Box<dyn Device>, record: Arc<Mutex<Record>>) -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let socket = directory.path().join("spy").display().to_string();
        let start = || -> io::Result<_> {
            let (mut proxy, listener) =
                (Proxy::new(device, Config::default())?, univerbs_proxy::new_socket()?);
            bind(&listener, &SocketAddrUnix::new(&socket)?)?;
            listen(&listener, 64)?;
            proxy.listen(listener)?;
            let (stop, stopper) = io::pipe()?;
            Ok((stopper, thread::spawn(move || proxy.run(stop.as_fd()).expect("the proxy runs"))))
        };
        Self {
            thread: Some(start().expect("the proxy starts")),
            socket,
            record,
            _directory: directory,
        }
    }

    /// The record so far.
    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("the proxy has not panicked")
    }

    /// Waits until no guest is attached, and asserts that the device is empty.
    #[track_caller]
    pub fn assert_nothing_leaked(&self) {
        let status = || {
            Connection::open(self.socket.as_ref())
                .and_then(Connection::status)
                .expect("the proxy lives")
        };
        crate::eventually("the guests are detached", || status().guests.is_empty());
        assert_eq!(status().device_objects, 0);
    }
}

impl Drop for Spy {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.thread.take() {
            drop(stopper);
            assert!(thread.join().is_ok() || thread::panicking(), "the proxy panicked");
        }
    }
}

struct Spied {
    device: SoftHca,
    record: Arc<Mutex<Record>>,
}

impl Spied {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("the test has not panicked")
    }
}

impl Record {
    fn note_send(&mut self, qp: QpId, request: &SendRequest, data: Data<'_>) {
        let (local, length) = match data {
            Data::Registered(sges) => (
                sges.first().map_or(0, |sge| sge.address),
                sges.iter().map(|sge| sge.length as usize).sum(),
            ),
            Data::Inline(bytes) => (0, bytes.len()),
        };
        if self.corrupting == Some(self.sends.len()) {
            let source = match request.target {
                Target::Memory { address, .. } if request.opcode == Opcode::READ => address,
                Target::Atomic { address, .. } => address,
                _ => local,
            };
            for (start, memory) in &self.regions {
                let (offset, mut byte) = (source.wrapping_sub(*start) as usize, [0]);
                let offset = offset.saturating_add(length / 2);
                memory.read(offset, &mut byte).and_then(|()| memory.write(offset, &[!byte[0]]));
            }
        }
        self.receives_before.push(self.receives);
        self.sends.push((qp, *request, length));
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.device.$name($($argument),*)
        }
    )*};
}

/// Verbs that can be made to fail. Some are noted.
macro_rules! fallible {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $(, $record:ident => $note:expr)?;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> Result<$result> {
            if self.record().failing == stringify!($name) {
                return Err(Error::new(Errno::ENOMEM, "the device was told to fail"));
            }
            $({
                let mut $record = self.record();
                $note;
            })?
            self.device.$name($($argument),*)
        }
    )*};
}

impl Device for Spied {
    fn describe(&self) -> DeviceAttr {
        self.device.describe()
    }

    fn locks_memory(&self) -> bool {
        false
    }

    fn object_count(&self) -> usize {
        self.device.object_count()
    }

    fn next_timer(&self) -> Option<Duration> {
        self.device.next_timer()
    }

    fallible! {
        fn open(guest: GuestId) -> ContextId;
        fn alloc_pd(context: ContextId) -> PdId, record => record.contexts.push(context);
        fn register(pd: PdId, memory: Mapping, iova: u64, access: Access) -> Registered,
            record => record.regions.push((iova, memory.clone()));
        fn swap_keys(first: MrId, second: MrId) -> ();
        fn alloc_window(pd: PdId) -> (MwId, u32);
        fn alloc_type_1_window(pd: PdId) -> (MwId, u32);
        fn create_cq(context: ContextId, depth: u32, cookie: Cookie) -> CqId;
        fn create_qp(pd: PdId, init: &QpInit) -> (QpId, u32), record => record.qps.push(*init);
        fn modify_qp(qp: QpId, attr: &QpAttr, mask: QpAttrMask) -> (),
            record => record.changes.push((*attr, mask));
        fn attach_multicast(qp: QpId, gid: Gid, lid: u16) -> (), record => record.multicast_gids.push(gid);
        fn create_srq(pd: PdId, max_wr: u32, max_sge: u32, cookie: Cookie) -> SrqId;
        fn create_ah(pd: PdId, address: &AddressAttr) -> AhId,
            record => record.addresses.push(*address);
    }

    forward! {
        fn connections() -> &mut dyn ConnectionManager;
        fn close(context: ContextId);
        fn query_port(context: ContextId, port: u8) -> Result<PortAttr>;
        fn query_gid(context: ContextId, port: u8, index: u32) -> Result<GidEntry>;
        fn query_pkey(context: ContextId, port: u8, index: u32) -> Result<u16>;
        fn dealloc_pd(pd: PdId) -> Result<()>;
        fn deregister(mr: MrId) -> Result<()>;
        fn dealloc_window(mw: MwId) -> Result<()>;
        fn resize_cq(cq: CqId, depth: u32) -> Result<()>;
        fn destroy_cq(cq: CqId) -> Result<()>;
        fn inspect_qp(qp: QpId) -> QpActivity;
        fn query_qp(qp: QpId) -> Result<QpAttr>;
        fn destroy_qp(qp: QpId) -> Result<()>;
        fn detach_multicast(qp: QpId, gid: Gid, lid: u16) -> Result<()>;
        fn set_srq_limit(srq: SrqId, limit: u32) -> Result<()>;
        fn query_srq(srq: SrqId) -> Result<SrqAttr>;
        fn destroy_srq(srq: SrqId) -> Result<()>;
        fn destroy_ah(ah: AhId) -> Result<()>;
        fn poll_cq(cq: CqId, into: &mut [CqEntry]) -> std::result::Result<usize, Overrun>;
    }

    fn progress(&mut self) -> &mut Progress {
        let mut record = self.record();
        let context =
            record.contexts.last().copied().filter(|_| std::mem::take(&mut record.losing_port));
        drop(record);
        let (kind, subject) = (EventKind::PORT_ERROR, Subject::Port(1));
        let progress = self.device.progress();
        progress.events.extend(context.map(|context| Event { context, kind, subject }));
        progress
    }

    fn post_send(&mut self, qp: QpId, list: &SendList) -> Posted {
        let mut record = self.record();
        let refused = list.iter().position(|(request, _)| Some(request.id) == record.refusing);
        record.shortest_list = record.shortest_list.into_iter().chain([list.len()]).min();
        let taken = &list[..refused.unwrap_or(list.len())];
        taken.iter().for_each(|(request, data)| record.note_send(qp, request, *data));
        drop(record);
        self.device.post_send(qp, taken)?;
        refused.map_or(Ok(()), |index| Err(PostRefusal { index, errno: Errno::EINVAL }))
    }

    fn post_receive(&mut self, qp: QpId, list: &ReceiveList) -> Posted {
        let mut record = self.record();
        let refused = list.iter().position(|&(id, _)| Some(id) == record.refusing);
        let taken = &list[..refused.unwrap_or(list.len())];
        record.receives += taken.len();
        drop(record);
        self.device.post_receive(qp, taken)?;
        refused.map_or(Ok(()), |index| Err(PostRefusal { index, errno: Errno::EINVAL }))
    }

    fn post_shared_receive(&mut self, srq: SrqId, list: &ReceiveList) -> Posted {
        self.record().shared_receives += list.len();
        self.device.post_shared_receive(srq, list)
    }
}
