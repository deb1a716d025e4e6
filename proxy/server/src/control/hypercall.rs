//! What every hypercall's handler works with: its context, its quotas, and the table of objects.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::ObjectKind;
use univerbs_device::{ContextId, Cookie, Errno, Error, Result, Started};
use zerocopy::{Immutable, IntoBytes};

use crate::context::{Body, Context, Object, ObjectPath, unknown};
use crate::guest::{Deferred, Guest, Remainder};
use crate::handles::index_of;
use crate::host::Host;
use crate::quota::{MAPPINGS_OF_ALL_GUESTS, Usage};

/// One hypercall in progress.
pub(super) struct Hypercall<'a> {
    pub host: &'a mut Host,
    pub guest: &'a mut Guest,
    pub context: Handle,
    /// What follows the command's record.
    pub tail: &'a [u8],
    pub reply_tail: Vec<u8>,
}

impl Hypercall<'_> {
    pub fn context(&mut self) -> Result<&mut Context> {
        self.guest
            .contexts
            .get_mut(self.context)
            .ok_or_else(|| unknown(ObjectKind::CONTEXT, self.context))
    }

    pub fn port(&mut self, port: u32) -> Result<(ContextId, u8)> {
        let count = self.host.limits.port_count.min(u8::MAX.into());
        if !(1..=count).contains(&port) {
            let device = self.host.limits.name();
            return Err(Error::invalid(format!(
                "{device} has no port {port}: its ports are 1 to {count}"
            )));
        }
        Ok((self.context()?.id, port as u8))
    }

    /// Ends a verb that the device has started, and then calls `rest`. If that takes long, the
    /// hypercall is deferred: the guest does not see this call's result, and `rest` gives the reply.
    pub fn finish<T: 'static, R: IntoBytes + Immutable>(
        &mut self,
        started: Started<T>,
        rest: impl FnOnce(&mut Hypercall<'_>, T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let result = match (started, &self.host.background) {
            (Started::Slow(job, finish), Some(background)) => {
                let (job, context) = (background.start(job), self.context);
                if !job.ends_soon() {
                    let remainder: Remainder = Box::new(move |host, guest| {
                        let result = finish(&mut *host.device)?;
                        let mut call =
                            Hypercall { host, guest, context, tail: &[], reply_tail: Vec::new() };
                        Ok(rest(&mut call, result)?.as_bytes().to_vec())
                    });
                    self.guest.schedule.deferred = Some(Deferred { job, remainder });
                    return Err(Error::new(Errno::EAGAIN, "the verb is still running"));
                }
                finish(&mut *self.host.device)
            }
            (started, _) => started.finish_here(&mut *self.host.device),
        };
        rest(self, result?)
    }

    /// The cookie of the object that is inserted next.
    pub fn next_cookie(&mut self) -> Result<Cookie> {
        let object = self.context()?.objects.next_index();
        Ok(ObjectPath { guest: self.guest.index, context: index_of(self.context), object }.into())
    }

    /// Whether the quotas allow `usage`.
    pub fn afford(&self, usage: Usage) -> Result<()> {
        self.host.quotas.check(self.guest.usage, usage)?;
        if self.host.usage.mappings + usage.mappings > MAPPINGS_OF_ALL_GUESTS {
            let hint =
                format!("all guests together have at most {MAPPINGS_OF_ALL_GUESTS} mappings");
            return Err(Error::new(Errno::ENOMEM, hint));
        }
        Ok(())
    }

    pub fn charge(&mut self, usage: Usage) {
        self.guest.usage.add(usage);
        self.host.usage.add(usage);
    }

    pub fn refund(&mut self, usage: Usage) {
        self.guest.usage.subtract(usage);
        self.host.usage.subtract(usage);
    }

    /// Adds an object, which keeps those that it is made `of` from being destroyed.
    pub fn insert(&mut self, body: Body, of: &[Handle], usage: Usage) -> Result<Handle> {
        let objects = &mut self.context()?.objects;
        let mut parents = [Handle::NONE; 4];
        for (place, &parent) in parents.iter_mut().zip(of) {
            if let Some(object) = objects.get_mut(parent) {
                (*place, object.children) = (parent, object.children + 1);
            }
        }
        let handle = objects.insert(Object { body, parents, children: 0, usage });
        self.charge(usage);
        Ok(handle)
    }
}

/// Refuses `value` if it is over the device's `limit`, and names both.
pub(super) fn at_most(name: &str, value: u32, limit_name: &str, limit: u32) -> Result<()> {
    if value > limit {
        return Err(Error::invalid(format!(
            "{name} is {value}, and the device's {limit_name} is {limit}"
        )));
    }
    Ok(())
}
