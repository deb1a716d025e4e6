//! The actions, each thread's mask, and the pending signals.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::sync::Mutex;
use linux_raw_sys::general as linux;

use super::types::{Action, AlternateStack, Info, Set, Target, UNBLOCKABLE, bit, is_signal};
use crate::errno::{Errno, Result, ensure};
use crate::thread::{self, Thread};
use crate::user;

/// Real-time signals queue up, but not without end.
const MOST_PENDING: usize = 4096;

pub(super) static STATE: Mutex<State> = Mutex::new(State {
    actions: [Action::DEFAULT; _],
    receivers: BTreeMap::new(),
    pending: Vec::new(),
});

pub(super) struct State {
    actions: [Action; Set::BITS as usize],
    /// By the identifiers of their threads.
    receivers: BTreeMap<u32, Receiver>,
    /// Oldest first.
    pending: Vec<(Target, Info)>,
}

pub(super) struct Receiver {
    thread: Arc<Thread>,
    pub mask: Set,
    /// The mask to go back to, after a call that waited under another one and was interrupted.
    pub usual_mask: Option<Set>,
    pub alternate_stack: AlternateStack,
}

impl State {
    pub fn action(&mut self, signal: u32) -> &mut Action {
        &mut self.actions[signal as usize - 1]
    }

    pub fn receiver(&mut self, id: u32) -> &mut Receiver {
        self.receivers.get_mut(&id).expect("a thread has a receiver while it runs")
    }

    /// Alerts, for each pending signal, the first thread that can take it.
    fn alert(&self) {
        for &(target, info) in &self.pending {
            let takes = |receiver: &&Receiver| {
                is_for(target, receiver.thread.id) && receiver.mask & bit(info.signal) == 0
            };
            if let Some(Receiver { thread, .. }) = self.receivers.values().find(takes)
                && !thread.needs_attention.load(SeqCst)
            {
                thread.alert();
            }
        }
    }

    pub fn set_mask(&mut self, id: u32, mask: Set) {
        self.receiver(id).mask = mask & !UNBLOCKABLE;
        self.alert();
    }

    /// The index of the signal in `wanted` that thread `id` gets next: its own before those of the
    /// process, and then the lowest.
    fn next(&self, id: u32, wanted: Set) -> Option<usize> {
        let candidates = self.pending.iter().enumerate();
        candidates
            .filter(|(_, (target, info))| is_for(*target, id) && wanted & bit(info.signal) != 0)
            .min_by_key(|(_, (target, info))| (*target == Target::Process, info.signal))
            .map(|(index, _)| index)
    }

    /// The index of the next signal that thread `id` must act on. It drops the ignored ones.
    fn next_due(&mut self, id: u32) -> Option<usize> {
        let unblocked = !self.receiver(id).mask;
        loop {
            let index = self.next(id, unblocked)?;
            let signal = self.pending[index].1.signal;
            if !self.action(signal).ignores(signal) {
                return Some(index);
            }
            self.pending.remove(index);
        }
    }

    pub fn take_due(&mut self, id: u32) -> Option<Info> {
        self.next_due(id).map(|index| self.pending.remove(index).1)
    }

    fn send(&mut self, target: Target, info: Info) -> Result<()> {
        let first = self.receivers.values().find(|receiver| is_for(target, receiver.thread.id));
        let is_blocked = first.ok_or(Errno::ESRCH)?.mask & bit(info.signal) != 0;
        let is_same = |(to, other): &(Target, Info)| *to == target && other.signal == info.signal;
        if info.signal < linux::SIGRTMIN {
            if self.pending.iter().any(is_same) {
                return Ok(());
            }
        } else {
            ensure(self.pending.len() < MOST_PENDING, Errno::EAGAIN)?;
        }
        // The action may change before a blocked signal is unblocked.
        if is_blocked || !self.action(info.signal).ignores(info.signal) {
            self.pending.push((target, info));
            self.alert();
            // A thread in `sigtimedwait` blocks the signals that it waits for.
            thread::wake_shared_waits();
        }
        Ok(())
    }
}

fn is_for(target: Target, id: u32) -> bool {
    target == Target::Process || target == Target::Thread(id)
}

/// Lets a new thread receive the signals that are not in `mask`.
pub fn add_thread(thread: Arc<Thread>, mask: Set) {
    let alternate_stack = AlternateStack::default();
    let mut state = STATE.lock();
    state.receivers.insert(thread.id, Receiver { thread, mask, usual_mask: None, alternate_stack });
    state.alert();
}

pub fn remove_thread(id: u32) {
    let mut state = STATE.lock();
    state.receivers.remove(&id);
    state.pending.retain(|(target, _)| *target != Target::Thread(id));
    state.alert();
}

pub fn send(target: Target, info: Info) -> Result<()> {
    STATE.lock().send(target, info)
}

/// Sends a signal to the calling thread.
pub fn raise(signal: u32) {
    let info = Info::from_program(signal, linux::SI_USER as i32);
    let _ = send(Target::Thread(thread::current().id), info);
}

/// Sends a timer's signal, for one expiry and `missed` more. While its last one is still pending,
/// all count as overruns of that. Gives the number of overruns.
pub fn send_from_timer(target: Target, mut info: Info, missed: u32) -> u32 {
    if info.code != linux::SI_TIMER {
        let _ = send(target, info);
        return 0;
    }
    let mut state = STATE.lock();
    let mut pending = state.pending.iter_mut().map(|(_, info)| info);
    if let Some(last) = pending.find(|one| (one.code, one.origin[0]) == (info.code, info.origin[0]))
    {
        last.origin[1] = last.origin[1].saturating_add(missed).saturating_add(1);
        return last.origin[1];
    }
    info.origin[1] = missed;
    let _ = state.send(target, info);
    missed
}

/// Drops the pending signal of a timer that is deleted. The next timer may get its identifier.
pub fn forget_timer(id: i32) {
    let is_its = |info: &Info| (info.code, info.origin[0]) == (linux::SI_TIMER, id as u32);
    STATE.lock().pending.retain(|(_, info)| !is_its(info));
}

/// Whether the calling thread must stop waiting, to act on a signal.
pub fn is_due() -> bool {
    let thread = thread::current();
    if !thread.needs_attention.load(SeqCst) {
        return false;
    }
    let mut state = STATE.lock();
    let is_due = state.next_due(thread.id).is_some();
    // The lock keeps a sender from setting it between the look and this.
    thread.needs_attention.store(is_due, SeqCst);
    is_due
}

/// Takes a pending signal that is in `wanted`, blocked or not.
pub fn take_pending(wanted: Set) -> Option<Info> {
    let mut state = STATE.lock();
    let index = state.next(thread::current().id, wanted & !UNBLOCKABLE)?;
    Some(state.pending.remove(index).1)
}

/// The signals that are pending for the calling thread, and that it blocks.
pub fn pending() -> Set {
    let (mut state, id) = (STATE.lock(), thread::current().id);
    let own = state.pending.iter().filter(|(target, _)| is_for(*target, id));
    own.fold(0, |set, (_, info)| set | bit(info.signal)) & state.receiver(id).mask
}

/// Replaces a signal's action, if there is a new one, and gives the former.
pub fn change_action(signal: u32, new: Option<Action>) -> Result<Action> {
    ensure(is_signal(signal) && (new.is_none() || UNBLOCKABLE & bit(signal) == 0), Errno::EINVAL)?;
    let mut state = STATE.lock();
    let former = *state.action(signal);
    if let Some(action) = new {
        *state.action(signal) = Action { mask: action.mask & !UNBLOCKABLE, ..action };
        state.pending.retain(|(_, info)| info.signal != signal || !action.ignores(signal));
    }
    Ok(former)
}

/// Changes the calling thread's mask, and gives the former.
pub fn change_mask(change: impl FnOnce(Set) -> Set) -> Set {
    let (mut state, id) = (STATE.lock(), thread::current().id);
    let former = state.receiver(id).mask;
    state.set_mask(id, change(former));
    former
}

/// Replaces the calling thread's alternate stack, if there is a new one, and gives the former.
pub fn change_alternate_stack(
    new: Option<AlternateStack>,
    stack_pointer: usize,
) -> Result<AlternateStack> {
    let mut state = STATE.lock();
    let stack = &mut state.receiver(thread::current().id).alternate_stack;
    let former = stack.seen_from(stack_pointer);
    if let Some(new) = new {
        ensure(!stack.holds(stack_pointer), Errno::EPERM)?;
        *stack = match new.flags {
            linux::SS_DISABLE => AlternateStack::default(),
            0 | linux::SS_ONSTACK if new.length < linux::MINSIGSTKSZ as usize => {
                return Err(Errno::ENOMEM);
            }
            0 | linux::SS_ONSTACK => new,
            _ => return Err(Errno::EINVAL),
        };
    }
    Ok(former)
}

/// Reads a set that the program says has `size` bytes.
pub fn read_set(address: usize, size: usize) -> Result<Set> {
    ensure(size == size_of::<Set>(), Errno::EINVAL)?;
    user::read(address)
}

/// Calls `wait` under the mask at `address`, unless that is null. If a signal interrupts it, that
/// mask stays until the signal has been delivered.
pub fn with_mask(address: usize, size: usize, wait: impl FnOnce() -> Result) -> Result {
    if address == 0 {
        return wait();
    }
    let mask = read_set(address, size)?;
    let usual = change_mask(|_| mask);
    let outcome = wait();
    if outcome == Err(Errno::EINTR) {
        let thread = thread::current();
        STATE.lock().receiver(thread.id).usual_mask = Some(usual);
        thread.needs_attention.store(true, SeqCst);
    } else {
        change_mask(|_| usual);
    }
    outcome
}
