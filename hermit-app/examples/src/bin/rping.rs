//! Either end of librdmacm's `rping`. The server READs the client's text, and WRITEs it back.
//!
//! ```text
//! univerbs run rping --cm-listen 192.0.2.1 -- server 192.0.2.1 7174     # rping -c -a 192.0.2.1 -V -C 3
//! univerbs run rping --cm-connect 192.0.2.1 -- client 192.0.2.1 7174 3  # rping -s -V
//! ```

#![no_std]
#![no_main]

extern crate alloc;

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::println;
use kernel_verbs::cm::{Channel, ConnectionParams, Handshake};
use kernel_verbs::state::Init;
use kernel_verbs::time::Deadline;
use kernel_verbs::*;

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(30);
const TEXT_BYTES: usize = 64;
/// A message is an address, a key and a length, all big-endian. The server's only say "go on".
const MESSAGE_BYTES: usize = 16;

struct End {
    qp: QueuePair<RC>,
    channel: Channel,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// The outgoing message, then the incoming one.
    messages: Region,
    text: Region,
}

impl End {
    fn new(
        context: &Context,
        start_handshake: impl FnOnce(QueuePair<RC, Init>, &ConnectionParams<'_>) -> Result<Handshake>,
    ) -> Result<Self> {
        let (pd, access) = (context.alloc_pd()?, Access::REMOTE_READ | Access::REMOTE_WRITE);
        let (sends, receives) = (context.create_cq(4)?, context.create_cq(4)?);
        let mut config = QpConfig::new(&sends);
        config.recv_cq = &receives;
        let qp = pd.create_qp::<RC>(&config)?.init(&context.port(1)?, access)?;
        let messages = pd.region(2 * MESSAGE_BYTES, Access::empty())?;
        qp.post_receive(0, messages.slice(MESSAGE_BYTES..))?;
        let (qp, channel) = start_handshake(qp, &ConnectionParams::default())?.finish(TIMEOUT)?;
        Ok(Self { qp, channel, sends, receives, messages, text: pd.region(1 << 16, access)? })
    }

    /// Waits for a completion, or for the reason why none will come.
    fn complete(&self, cq: &CompletionQueue) -> Result<()> {
        let look = || cq.poll().transpose().or(self.channel.check().err().map(Err));
        cq.context().wait_until(Wake::COMPLETION | Wake::NOTICE, TIMEOUT, look)??.check().map(drop)
    }

    fn send(&self, remote: Remote, length: usize) -> Result<()> {
        let message =
            u128::from(remote.address) << 64 | u128::from(remote.rkey) << 32 | length as u128;
        self.messages.write(0, &message.to_be_bytes());
        self.qp.post(Request::send(self.messages.slice(..MESSAGE_BYTES)))?;
        self.complete(&self.sends)
    }

    fn receive(&self) -> Result<(Remote, usize)> {
        self.complete(&self.receives)?;
        let mut message = [0; MESSAGE_BYTES];
        self.messages.read(MESSAGE_BYTES, &mut message);
        self.qp.post_receive(0, self.messages.slice(MESSAGE_BYTES..))?;
        let message = u128::from_be_bytes(message);
        let remote = Remote { address: (message >> 64) as u64, rkey: (message >> 32) as u32 };
        Ok((remote, (message as u32 as usize).min(self.text.len())))
    }

    fn echo(&self) -> Result<()> {
        let (source, length) = self.receive()?;
        self.qp.post(Request::read(self.text.slice(..length), source))?;
        self.complete(&self.sends)?;
        self.send(Remote::default(), 0)?;
        let (sink, room) = self.receive()?;
        self.qp.post(Request::write(self.text.slice(..length.min(room)), sink))?;
        self.complete(&self.sends)?;
        self.send(Remote::default(), 0)
    }

    fn ping(&self, number: u32) -> Result<()> {
        let mut text: Vec<u8> =
            format!("rdma-ping-{number}: ").bytes().chain(b'A'..).take(TEXT_BYTES - 1).collect();
        text.push(0);
        self.text.write(0, &text);
        for offset in [0, TEXT_BYTES] {
            self.send(self.text.remote(offset), TEXT_BYTES)?;
            self.receive()?;
        }
        let mut echo = [0; TEXT_BYTES];
        self.text.read(TEXT_BYTES, &mut echo);
        assert_eq!(echo[..], text, "ping {number} came back changed");
        Ok(())
    }
}

fn serve(context: &Context, address: &str, port: u16) -> Result<()> {
    let listener = context.listen(address, port, 1)?;
    println!("listening");
    let request = listener.next_request(Deadline::NEVER)?;
    let end = End::new(context, |qp, param| request.accept(qp, param))?;
    let echoes = core::iter::repeat_with(|| end.echo()).take_while(Result::is_ok).count();
    // The client may leave before the last message is acknowledged, so only its leaving counts.
    end.channel.wait_for_end(TIMEOUT)?;
    println!("{echoes} pings echoed");
    Ok(())
}

fn call(context: &Context, host: &str, port: u16, count: u32) -> Result<()> {
    let route = context.resolve(host, port, TIMEOUT)?;
    let end = End::new(context, |qp, param| route.connect(qp, param))?;
    (0..count).try_for_each(|number| end.ping(number))?;
    println!("{count} pings verified");
    end.channel.disconnect()
}

fn main() -> Result<u8> {
    let (context, words) = (Context::open()?, hermit_app::args().collect::<Vec<_>>());
    match words[..] {
        ["server", address, port] if let Ok(port) = port.parse() => serve(&context, address, port)?,
        ["client", host, port, count]
            if let (Ok(port), Ok(count)) = (port.parse(), count.parse()) =>
        {
            call(&context, host, port, count)?
        }
        _ => {
            hermit_app::eprintln!(
                "usage: rping server ADDRESS PORT, or rping client HOST PORT COUNT"
            );
            return Ok(2);
        }
    }
    Ok(0)
}
