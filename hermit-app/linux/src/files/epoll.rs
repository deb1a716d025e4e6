//! An epoll set. It keeps no list of what is ready, and looks at each member when it is asked.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use hermit_app::sync::Mutex;
use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::description::Description;
use super::object::{Object, Ready};
use crate::errno::{Errno, Result, ensure};
use crate::wait;

/// How deep sets may lie within each other, as on Linux.
const MOST_NESTING: usize = 4;

/// Held while a set is added to another, so that two threads cannot close a circle between them.
static NESTING: Mutex<()> = Mutex::new(());

/// `struct epoll_event`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Event {
    events: u32,
    data: u64,
}

struct Member {
    fd: u32,
    /// A member leaves the set when its last descriptor is closed.
    description: Weak<Description>,
    wanted: Event,
    /// Whether it has had its one event under `EPOLLONESHOT`.
    is_spent: bool,
    /// What held when it was last reported and has held since, and its count of edges then.
    reported: (Ready, u64),
}

impl Member {
    fn new(fd: u32, description: &Arc<Description>, wanted: Event) -> Self {
        let description = Arc::downgrade(description);
        Self { fd, description, wanted, is_spent: false, reported: Default::default() }
    }

    /// What there is to report, and the count of edges.
    fn look(&mut self) -> Option<(Ready, u64)> {
        let description = self.description.upgrade().filter(|_| !self.is_spent)?;
        let wanted = Ready::from_bits_truncate(self.wanted.events) | Ready::ALWAYS;
        // An edge that comes between the two readings is reported twice, and so never lost.
        let edges = description.object.edges(wanted);
        let ready = description.object.ready() & wanted;
        self.reported.0 &= ready;
        let is_old = self.wanted.events & linux::EPOLLET != 0 && self.reported == (ready, edges);
        (!ready.is_empty() && !is_old).then_some((ready, edges))
    }
}

#[derive(Default)]
pub struct Epoll(Mutex<Vec<Member>>);

impl Epoll {
    /// `epoll_ctl`.
    pub fn control(
        &self,
        operation: u32,
        fd: u32,
        description: &Arc<Description>,
        event: Event,
    ) -> Result<()> {
        let inner = description.downcast::<Self>();
        let _nesting = inner.as_ref().map(|_| NESTING.lock());
        if let Some(inner) = &inner {
            ensure(!core::ptr::eq(self, &**inner), Errno::EINVAL)?;
            let closes_circle = operation == linux::EPOLL_CTL_ADD && inner.leads_to(self, 1);
            ensure(!closes_circle, Errno::ELOOP)?;
        }

        let mut members = self.0.lock();
        members.retain(|member| member.description.strong_count() > 0);
        let is_it =
            |it: &Member| it.fd == fd && it.description.as_ptr() == Arc::as_ptr(description);
        match (operation, members.iter().position(is_it)) {
            (linux::EPOLL_CTL_ADD, None) => members.push(Member::new(fd, description, event)),
            (linux::EPOLL_CTL_MOD, Some(at)) => members[at] = Member::new(fd, description, event),
            (linux::EPOLL_CTL_DEL, Some(at)) => _ = members.remove(at),
            (linux::EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EEXIST),
            (linux::EPOLL_CTL_MOD | linux::EPOLL_CTL_DEL, None) => return Err(Errno::ENOENT),
            _ => return Err(Errno::EINVAL),
        }
        drop(members);
        wait::notify_all();
        Ok(())
    }

    /// Whether `other` is among the sets within this one, or they lie too deep.
    fn leads_to(&self, other: &Self, depth: usize) -> bool {
        let as_set = |member: &Member| member.description.upgrade()?.downcast::<Self>();
        let sets: Vec<_> = self.0.lock().iter().filter_map(as_set).collect();
        let leads =
            |set: &Arc<Self>| core::ptr::eq(&**set, other) || set.leads_to(other, depth + 1);
        depth > MOST_NESTING || sets.iter().any(leads)
    }

    /// Takes at most `most` events.
    pub fn take(&self, most: usize) -> Vec<Event> {
        let (mut members, mut events, mut looked_at) = (self.0.lock(), Vec::new(), 0);
        while events.len() < most
            && let Some(member) = members.get_mut(looked_at)
        {
            if let Some(news) = member.look() {
                member.reported = news;
                member.is_spent = member.wanted.events & linux::EPOLLONESHOT != 0;
                events.push(Event { events: news.0.bits(), data: member.wanted.data });
            }
            looked_at += 1;
        }
        // Those that had no turn come first next time.
        members.rotate_left(looked_at);
        events
    }
}

impl Object for Epoll {
    fn ready(&self) -> Ready {
        Ready::IN.when(self.0.lock().iter_mut().any(|member| member.look().is_some()))
    }

    fn edges(&self, _: Ready) -> u64 {
        let members = self.0.lock();
        let descriptions = members.iter().filter_map(|member| member.description.upgrade());
        descriptions.map(|it| it.object.edges(Ready::all())).fold(0, u64::wrapping_add)
    }
}
