//! Starting threads and waiting for them.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::marker::PhantomData;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;
use core::{fmt, mem};

use super::current::State;
use super::error::SpawnError;
use super::handle::Thread;
use super::local;
use super::stack::Stack;
use crate::sync::Mutex;
use crate::types::NewThread;
use crate::{machine, tls};

const DEFAULT_STACK_BYTES: usize = 512 << 10;

/// Starts a thread that runs `main`. Dropping the handle lets the thread run on.
///
/// # Panics
/// If the thread cannot start. [`Builder::spawn`] gives an error instead.
#[track_caller]
pub fn spawn<T: Send + 'static>(main: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    started(Builder::new().spawn(main))
}

/// Calls `body`, which can start threads that borrow the caller's variables, and waits for them.
pub fn scope<'env, T>(body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
    let scope = Scope { running: Arc::default(), lifetimes: PhantomData };
    let result = body(&scope);
    loop {
        match scope.running.load(Acquire) {
            0 => return result,
            count => machine::futex_wait(&scope.running, count, Duration::MAX),
        }
    }
}

#[track_caller]
fn started<H>(outcome: Result<H, SpawnError>) -> H {
    match outcome {
        Ok(handle) => handle,
        Err(error) => panic!("cannot start a thread: {error}"),
    }
}

/// Starts threads that end before [`scope`] returns.
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    running: Arc<AtomicU32>,
    /// Both are invariant, so that no thread can borrow for less than the whole scope.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a thread that may borrow whatever outlives the scope.
    ///
    /// # Panics
    /// If the thread cannot start. [`Builder::spawn_scoped`] gives an error instead.
    #[track_caller]
    pub fn spawn<T: Send + 'scope>(
        &'scope self,
        main: impl FnOnce() -> T + Send + 'scope,
    ) -> ScopedJoinHandle<'scope, T> {
        started(Builder::new().spawn_scoped(self, main))
    }
}

/// The settings of a new thread.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    stack_bytes: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// The settings of [`spawn`]: a stack of 512 KiB.
    pub fn new() -> Self {
        Self { stack_bytes: DEFAULT_STACK_BYTES }
    }

    /// Sets the size of the stack. It is rounded up to a power of two, and to 16 KiB.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_bytes: bytes }
    }

    /// Starts a thread that runs `main`.
    pub fn spawn<T: Send + 'static>(
        self,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>, SpawnError> {
        // SAFETY: `main` and its result borrow nothing.
        unsafe { self.start(main, None) }
    }

    /// Starts a thread of `scope` that runs `main`.
    pub fn spawn_scoped<'scope, T: Send + 'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
        main: impl FnOnce() -> T + Send + 'scope,
    ) -> Result<ScopedJoinHandle<'scope, T>, SpawnError> {
        scope.running.fetch_add(1, Relaxed);
        // SAFETY: `scope` does not return until the count is back at zero, and nothing unwinds.
        let handle = unsafe { self.start(main, Some(scope.running.clone())) };
        let handle = handle.inspect_err(|_| leave_scope(&scope.running))?;
        Ok(ScopedJoinHandle { handle, scope: PhantomData })
    }

    /// # Safety
    /// What `main` and its result borrow lives until the thread has left `scope`, or for ever.
    unsafe fn start<'a, T: Send + 'a>(
        self,
        main: impl FnOnce() -> T + Send + 'a,
        scope: Option<Arc<AtomicU32>>,
    ) -> Result<JoinHandle<T>, SpawnError> {
        let stack = Stack::take(self.stack_bytes)?;
        let handle = JoinHandle { thread: Thread::new(), result: Arc::new(Mutex::new(None)) };
        let result = handle.result.clone();
        let main: Main<'a> = Box::new(move || {
            let value = main();
            *result.lock() = Some(value);
        });
        // SAFETY: only the lifetime changes, and the caller promises that the borrows last.
        let main = unsafe { mem::transmute::<Main<'a>, Main<'static>>(main) };

        let state = State::new(handle.thread.clone());
        let launch = Box::into_raw(Box::new(Launch { state, main: Some(main), scope, stack }));
        let thread = NewThread {
            entry: run,
            argument: launch as usize,
            // SAFETY: `take` gave this thread the stack, whose storage starts on a page.
            thread_pointer: unsafe { tls::init(stack.tls()) },
            stack_top: stack.addresses.end,
            handler_stack: stack.handler_stack(),
            cleared_at_exit: &stack.state,
        };
        // SAFETY: `take` gave an unused stack within the limit, and `run` gets a `Launch`.
        if let Err(errno) = unsafe { machine::spawn(thread) } {
            stack.release_unused();
            // SAFETY: no thread has started, so the box is still ours.
            drop(unsafe { Box::from_raw(launch) });
            return Err(SpawnError::Refused(errno));
        }
        Ok(handle)
    }
}

type Main<'a> = Box<dyn FnOnce() + Send + 'a>;

/// What a new thread owns.
struct Launch {
    state: State,
    main: Option<Main<'static>>,
    /// The count of its scope's running threads.
    scope: Option<Arc<AtomicU32>>,
    stack: &'static Stack,
}

/// The whole life of a spawned thread.
///
/// # Safety
/// `pointer` is a boxed `Launch`, which this thread takes over.
unsafe extern "C" fn run(pointer: usize) {
    let launch = pointer as *mut Launch;
    // SAFETY: the `Launch` is this thread's, and nothing refers to it yet.
    let (state, main) = unsafe { (&raw const (*launch).state, (*launch).main.take()) };
    tls::set_state(state as usize);
    if let Some(main) = main {
        main();
    }
    local::drop_values();

    // SAFETY: none of the program's code runs on this thread any more, so `state` is not in use.
    let launch = unsafe { Box::from_raw(launch) };
    launch.stack.mark_ending();
    launch.state.thread.finish();
    if let Some(running) = &launch.scope {
        leave_scope(running);
    }
}

fn leave_scope(running: &AtomicU32) {
    if running.fetch_sub(1, Release) == 1 {
        machine::futex_wake(running, 1);
    }
}

/// The right to wait for a thread and take its result.
pub struct JoinHandle<T> {
    thread: Thread,
    result: Arc<Mutex<Option<T>>>,
}

impl<T> JoinHandle<T> {
    /// Waits for the thread to end, and gives what it returned.
    pub fn join(self) -> T {
        self.thread.wait_until_finished();
        self.result.lock().take().expect("a thread that has finished has left its result")
    }

    /// The thread.
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JoinHandle").field(&self.thread).finish()
    }
}

/// The [`JoinHandle`] of a thread in a [`scope`].
pub struct ScopedJoinHandle<'scope, T> {
    handle: JoinHandle<T>,
    scope: PhantomData<&'scope ()>,
}

impl<T> ScopedJoinHandle<'_, T> {
    /// Waits for the thread to end, and gives what it returned.
    pub fn join(self) -> T {
        self.handle.join()
    }

    /// The thread.
    pub fn thread(&self) -> &Thread {
        self.handle.thread()
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.handle.is_finished()
    }
}

impl<T> fmt::Debug for ScopedJoinHandle<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ScopedJoinHandle").field(self.thread()).finish()
    }
}
