//! Verbs that can take long, such as pinning gigabytes or waiting for a neighbour to answer.
//!
//! A device splits such a verb in three. It checks and prepares, hands the long call to the proxy as
//! a [`Job`] for another thread, and then enters the result in its tables. The proxy goes on posting
//! and polling meanwhile, but starts no other verb for the same guest.

use std::any::Any;
use std::sync::mpsc;

use crate::error::Result;

/// The long part of a verb. It may run on any thread.
pub type Job = Box<dyn FnOnce() + Send>;

/// The last part of a verb, which takes the device that started it, and waits for the [`Job`].
pub type Finish<T> = Box<dyn FnOnce(&mut dyn Any) -> Result<T> + Send>;

/// A verb that has been started.
pub enum Started<T> {
    /// It has ended too.
    Done(T),
    /// Both parts must still be run, once each.
    Slow(Job, Finish<T>),
}

impl<T> Started<T> {
    /// A verb of a device of type `D`, whose `finish` gets the result of `job`.
    pub fn slow<D: Any, R: Send + 'static>(
        job: impl FnOnce() -> R + Send + 'static,
        finish: impl FnOnce(&mut D, R) -> Result<T> + Send + 'static,
    ) -> Self {
        let (sender, result) = mpsc::sync_channel(1);
        Self::Slow(
            Box::new(move || _ = sender.send(job())),
            Box::new(move |device| {
                let device = device.downcast_mut().expect("it is the device that started the verb");
                finish(device, result.recv().expect("the job is run"))
            }),
        )
    }

    /// Runs what is left of the verb on this thread.
    pub fn finish_here(self, device: &mut dyn Any) -> Result<T> {
        match self {
            Self::Done(result) => Ok(result),
            Self::Slow(job, finish) => {
                job();
                finish(device)
            }
        }
    }
}
