//! Ctrl-Z and `fg`. Guests have process groups of their own, so the launcher passes both on.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread;

use rustix::process::Signal;
use signal_hook::consts::SIGTSTP;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use univerbs_proxy::client::Attachment;

use super::child::{Child, read_time_stamp};

/// A guest's process and its device. `child` is the first field, and so is killed before the
/// device goes.
pub struct Member {
    pub child: Child,
    pub attachment: Attachment,
}

/// The guests that stop and resume with the launcher.
pub struct Job(Arc<Mutex<Vec<Weak<Member>>>>);

impl Job {
    /// A thread does the work, because the main one may be blocked on a pager's full pipe. All
    /// boots of a command share it, or the command would stop once for each.
    pub fn new() -> io::Result<Self> {
        static MEMBERS: OnceLock<Arc<Mutex<Vec<Weak<Member>>>>> = OnceLock::new();
        if let Some(members) = MEMBERS.get() {
            return Ok(Self(Arc::clone(members)));
        }
        let (mut signals, members) = (Signals::new([SIGTSTP])?, Arc::default());
        let job = Self(Arc::clone(&members));
        thread::Builder::new()
            .name("job-control".into())
            .spawn(move || signals.forever().for_each(|_| job.stop_until_continued()))?;
        Ok(Self(Arc::clone(MEMBERS.get_or_init(|| members))))
    }

    /// No stop begins while the list is held, so hold it while a guest is being started.
    pub fn members(&self) -> MutexGuard<'_, Vec<Weak<Member>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop_until_continued(&self) {
        let list = self.members();
        let members: Vec<_> = list.iter().filter_map(Weak::upgrade).collect();
        members.iter().for_each(|member| member.child.stop());
        let stopped_at = read_time_stamp();
        let _ = emulate_default_handler(SIGTSTP);
        let ticks = read_time_stamp().saturating_sub(stopped_at);
        for member in members {
            member.attachment.add_stopped_ticks(ticks);
            member.child.signal(Signal::CONT);
        }
    }
}
