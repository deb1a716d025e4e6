//! A completion on demand.

use core::time::Duration;

use kernel_verbs::*;

/// A wait looks once more at its deadline, which would hide a lost wake-up. So this is longer than
/// the test's own time limit.
pub const TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a test looks for something that must not come.
pub const MOMENT: Duration = Duration::from_millis(20);

/// A queue pair that is its own peer, with a completion queue of its own.
pub struct Loopback {
    pub qp: QueuePair<RC>,
    pub cq: CompletionQueue,
    target: Region,
}

impl Loopback {
    pub fn new(
        context: &Context,
        srq: Option<(&ProtectionDomain, &SharedReceiveQueue)>,
    ) -> Result<Self> {
        let (port, cq) = (context.port(1)?, context.create_cq(16)?);
        let pd = srq.map_or_else(|| context.alloc_pd(), |(pd, _)| Ok(pd.clone()))?;
        let mut config = QpConfig::new(&cq);
        config.srq = srq.map(|(_, srq)| srq);
        let qp = pd.create_qp::<RC>(&config)?.init(&port, Access::REMOTE_WRITE)?;
        let mut connection = Connection::new(&port, port.own_address(), qp.number());
        // Under emulation an acknowledgement can take a long time.
        connection.timeout = 18;
        Ok(Self { qp: qp.connect(&connection)?, cq, target: pd.region(1, Access::REMOTE_WRITE)? })
    }

    /// Posts a request that completes with `id`.
    pub fn complete(&self, id: u64) -> Result<()> {
        Ok(self.qp.post(Request::write(Inline(&[0]), self.target.remote(0)).id(id))?)
    }
}

/// A queue pair whose first SEND gives its context the event `SRQ_LIMIT_REACHED`.
pub fn near_srq_limit(context: &Context) -> Result<Loopback> {
    let pd = context.alloc_pd()?;
    let srq = pd.create_srq(4, 1)?;
    (0..2).try_for_each(|id| srq.post_receive(id, ()))?;
    srq.set_limit(2)?;
    Loopback::new(context, Some((&pd, &srq)))
}
