//! Echo servers on the first granted socket. They serve one peer after another, until Ctrl-C.

use alloc::vec;
use core::pin::pin;
use core::time::Duration;

use futures_util::future::select;
use hermit_app::println;
use kernel_verbs::time::Deadline;
use kernel_verbs::*;

const BUFFER_BYTES: usize = 16 << 10;

pub fn echo_with_futures(context: &Context) -> Result<()> {
    let (listener, mut buffer) = (StreamListener::new(0)?, vec![0; BUFFER_BYTES]);
    let serve = async {
        loop {
            let stream = listener.accept_async().await?;
            while let length @ 1.. = stream.read_async(&mut buffer).await? {
                let mut written = 0;
                while written < length {
                    written += stream.write_async(&buffer[written..length]).await?;
                }
            }
            stream.shut_down()?;
        }
    };
    println!("ready");
    let (outcome, _) = context
        .block_on(Deadline::NEVER, select(pin!(serve), pin!(StopRequest.ready())))?
        .factor_first();
    outcome.inspect(|()| println!("stopped"))
}

pub fn echo_with_wait_set() -> Result<()> {
    let (listener, mut buffer) = (StreamListener::new(0)?, vec![0; BUFFER_BYTES]);
    println!("ready");
    let mut serve = || {
        let Some(stream) = retry(&listener, || listener.accept(Duration::ZERO))? else {
            return Ok(false);
        };
        while let Some(length @ 1..) = retry(&stream, || stream.read(&mut buffer, Duration::ZERO))?
        {
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let written = retry(&stream.writable(), || stream.write(rest, Duration::ZERO))?;
                rest = &rest[written.unwrap_or(rest.len())..];
            }
        }
        stream.shut_down().map(|()| true)
    };
    while serve()? {}
    println!("stopped");
    Ok(())
}

/// Makes `attempt` each time that a wait set reports `source`. Gives `None` after Ctrl-C.
fn retry<T>(source: &impl Pollable, mut attempt: impl FnMut() -> Result<T>) -> Result<Option<T>> {
    let mut set = WaitSet::new()?;
    set.insert(0, source)?;
    set.insert(1, &StopRequest)?;
    while set.wait(Deadline::NEVER)? == 0 {
        match attempt() {
            Err(Error::TimedOut) => {}
            outcome => return outcome.map(Some),
        }
    }
    Ok(None)
}
