//! A client of `key-value-server`. It carries out the commands that follow the server's address.
//!
//! ```text
//! univerbs run key-value-client --proxy SOCKET --cm-connect 127.0.0.1 -- 127.0.0.1 7000 put a 1 get a
//! ```
//!
//! `check NAME ROUNDS` keeps changing keys of its own and one that all clients share, and checks
//! each value that it reads back.

#![no_std]
#![no_main]

extern crate alloc;

mod protocol;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::{eprintln, println};
use kernel_verbs::cm::{Channel, ConnectionParams};
use kernel_verbs::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::protocol::{ENTRY_BYTES, Entry, Greeting, STORED};

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Verbs(#[from] Error),
    #[error("{0:?} is too long: a key has at most 32 bytes, and a value 92")]
    TooLong(String),
    #[error("the server's table is full")]
    Full,
}

struct Client {
    qp: QueuePair<RC>,
    channel: Channel,
    cq: CompletionQueue,
    outgoing: Region,
    incoming: Region,
    table: Remote,
}

impl Client {
    fn connect(host: &str, port: u16) -> Result<Self> {
        let context = Context::open()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
        let region = || pd.region(ENTRY_BYTES, Access::empty());
        let (outgoing, incoming) = (region()?, region()?);
        let qp =
            pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&context.port(1)?, Access::empty())?;
        qp.post_receive(0, incoming.slice(..))?;
        let handshake =
            context.resolve(host, port, TIMEOUT)?.connect(qp, &ConnectionParams::default())?;
        let (qp, channel) = handshake.finish(TIMEOUT)?;
        let mut client = Self { qp, channel, cq, outgoing, incoming, table: Remote::default() };
        client.table = client.receive::<Greeting>()?.into();
        Ok(client)
    }

    /// Waits for a completion or for the server's end, and returns what has come.
    fn receive<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let look = || self.cq.poll().transpose().or_else(|| self.channel.check().err().map(Err));
        self.cq.context().wait_until(Wake::COMPLETION | Wake::NOTICE, TIMEOUT, look)??.check()?;
        let mut received = T::new_zeroed();
        self.incoming.read(0, received.as_mut_bytes());
        Ok(received)
    }

    fn put(&self, key: &str, value: &str) -> Result<(), Failure> {
        self.outgoing.write(0, entry(key, value)?.as_bytes());
        self.qp.post_receive(0, self.incoming.slice(..)).map_err(Error::from)?;
        self.qp.post(Request::send(self.outgoing.slice(..))).map_err(Error::from)?;
        // The SEND and the reply may complete in either order.
        self.receive::<()>()?;
        if self.receive::<u8>()? == STORED { Ok(()) } else { Err(Failure::Full) }
    }

    fn get(&self, key: &str) -> Result<Option<String>, Failure> {
        let wanted = entry(key, "")?;
        for slot in wanted.slots() {
            match self.read(slot)? {
                found if found.is_free() => break,
                found if found.key == wanted.key => {
                    return Ok(Some(
                        String::from_utf8_lossy(&found.value).trim_end_matches('\0').into(),
                    ));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// READs a slot, and does so again if the server was writing it.
    fn read(&self, slot: usize) -> Result<Entry> {
        loop {
            let remote = self.table.offset((slot * ENTRY_BYTES) as u64);
            self.qp.post(Request::read(self.incoming.slice(..), remote))?;
            let found: Entry = self.receive()?;
            if found.is_free() || found.is_whole() {
                return Ok(found);
            }
        }
    }

    fn check(&self, name: &str, rounds: u32) -> Result<(), Failure> {
        // A value repeats one word, so that a mixture of two would show.
        let repeated = |word: &str| word.repeat(92 / word.len());
        for round in 0..rounds {
            let (key, value) =
                (format!("{name}.{}", round % 10), repeated(&format!("{name}={round};")));
            self.put(&key, &value)?;
            self.put("shared", &value)?;
            let shared = self.get("shared")?.expect("it has been put");
            assert_eq!(shared, repeated(shared.split_inclusive(';').next().unwrap_or("?")));
            assert_eq!(self.get(&key)?, Some(value));
        }
        println!("{rounds} rounds checked");
        Ok(())
    }
}

fn entry(key: &str, value: &str) -> Result<Entry, Failure> {
    let mut entry = Entry::new_zeroed();
    for (field, text) in [(&mut entry.key[..], key), (&mut entry.value[..], value)] {
        let start = field.get_mut(..text.len()).ok_or_else(|| Failure::TooLong(text.into()))?;
        start.copy_from_slice(text.as_bytes());
    }
    Ok(Entry { checksum: entry.expected_checksum(), ..entry })
}

fn main() -> Result<u8, Failure> {
    let usage = || {
        eprintln!(
            "usage: key-value-client HOST PORT [put KEY VALUE | get KEY | check NAME ROUNDS]..."
        );
        Ok(2)
    };
    let words: Vec<_> = hermit_app::args().collect();
    let [host, port, ref commands @ ..] = words[..] else { return usage() };
    let Ok(port) = port.parse() else { return usage() };
    let (client, mut commands) = (Client::connect(host, port)?, commands);
    loop {
        commands = match *commands {
            [] => return Ok(0),
            ["put", key, value, ref rest @ ..] => client.put(key, value).map(|()| rest)?,
            ["get", key, ref rest @ ..] => {
                println!("{key}: {}", client.get(key)?.as_deref().unwrap_or("not found"));
                rest
            }
            ["check", name, rounds, ref rest @ ..] if let Ok(rounds) = rounds.parse() => {
                client.check(name, rounds).map(|()| rest)?
            }
            _ => return usage(),
        };
    }
}
