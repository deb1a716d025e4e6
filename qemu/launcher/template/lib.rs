#![cfg_attr(not(test), no_std)]

extern crate alloc;

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::{Access, Connection, Context, QpConfig, RC, Request, Result};

/// Moves `message` by an RDMA WRITE on a queue pair that is its own peer, and returns what arrived.
pub fn write_to_ourselves(context: &Context, message: &[u8]) -> Result<Vec<u8>> {
    let (port, pd) = (context.port(1)?, context.alloc_pd()?);
    let cq = context.create_cq(16)?;
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?;
    let qp = qp.init(&port, Access::REMOTE_WRITE)?;
    let ourselves = Connection::new(&port, port.own_address(), qp.number());
    let qp = qp.connect(&ourselves)?;

    let target = pd.region(message.len(), Access::REMOTE_WRITE)?;
    let mut source = pd.buffer(message.len())?;
    source.copy_from_slice(message);
    qp.post(Request::write(source, target.remote(0)))?;
    cq.wait(Duration::from_secs(10))?.check()?;

    let mut arrived = vec![0; message.len()];
    target.read(0, &mut arrived);
    Ok(arrived)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_arrives() {
        kernel_verbs_linux::attach().unwrap();
        let context = Context::open().unwrap();
        assert_eq!(write_to_ourselves(&context, b"hello").unwrap(), b"hello");
    }
}
