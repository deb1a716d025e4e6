//! OpenSM's path record dump. One pass keeps every port's GUID, and the rows of the wanted ports.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::Read;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, bail, ensure};
use univerbs_device::{Mtu, rates};

use crate::cache::{CacheEntry, PortAddress, parse_lid};
use crate::lines::{self, Warnings};

const FIRST_MULTICAST_LID: u16 = 0xc000;
const HEADER_FORM: &str = "`Channel Adapter 0xGUID, base LID N, ...`";

/// The service level, the MTU's code and the rate's code, unless the destination is unreachable.
type Codes = Option<[u8; 3]>;
/// Rows by destination, each with its line.
type Block = BTreeMap<u16, (u64, Codes)>;

#[derive(Debug, Default)]
pub struct Dump {
    guids: BTreeMap<u16, u64>,
    /// By the source's LID and GUID.
    blocks: BTreeMap<(u16, u64), Block>,
}

impl Dump {
    /// Keeps the rows of the ports whose LID and GUID are `wanted`.
    pub fn read(
        source: impl Read,
        wanted: impl Fn(u16, u64) -> bool,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let (mut dump, mut current, mut in_title) = (Self::default(), None, true);
        lines::for_each(source, |number, line| {
            if let Some((lid, guid)) = header(line)? {
                in_title = false;
                let keeps = dump.add_port(lid, guid, number, warnings) && wanted(lid, guid);
                current = keeps.then_some((lid, guid));
                dump.blocks.extend(current.map(|port| (port, Block::new())));
            } else if let Some(block) = current.and_then(|port| dump.blocks.get_mut(&port)) {
                add_row(block, line, number, warnings)?;
            } else if in_title
                && line.get(..2).is_some_and(|start| start.eq_ignore_ascii_case("0x"))
            {
                warnings.skip(number, "no port's header comes before it");
            }
            Ok(())
        })?;
        ensure!(!in_title, "it is no path record dump: no line has the form {HEADER_FORM}");
        dump.drop_rows_without_a_port(warnings);
        Ok(dump)
    }

    /// Returns whether the port's block is new.
    fn add_port(&mut self, lid: u16, guid: u64, line: u64, warnings: &mut Warnings) -> bool {
        if !(1..FIRST_MULTICAST_LID).contains(&lid) {
            warnings.skip(line, format_args!("LID {lid} is no port's"));
            return false;
        }
        match self.guids.entry(lid) {
            Entry::Vacant(entry) => _ = entry.insert(guid),
            Entry::Occupied(first) => warnings
                .skip(line, format_args!("LID {lid} belongs to {:#018x} already", first.get())),
        }
        !self.blocks.contains_key(&(lid, guid))
    }

    fn drop_rows_without_a_port(&mut self, warnings: &mut Warnings) {
        for block in self.blocks.values_mut() {
            block.retain(|lid, &mut (line, codes)| {
                let keeps = codes.is_none() || self.guids.contains_key(lid);
                if !keeps {
                    warnings.skip(line, format_args!("no port has the base LID {lid}"));
                }
                keeps
            });
        }
    }

    /// The GUID of the first port that has `lid`.
    pub fn guid_of(&self, lid: u16) -> Option<u64> {
        self.guids.get(&lid).copied()
    }

    /// The paths from `port`, which must have been wanted. Their GIDs have its subnet prefix.
    pub fn paths_from(&self, port: &PortAddress) -> Result<Vec<CacheEntry>> {
        let (lid, guid) = (port.lid, guid_in(port.gid));
        let block = self.blocks.get(&(lid, guid)).with_context(|| {
            format!(
                "it has no port with GUID {guid:#018x} and base LID {lid}: dump the fabric again"
            )
        })?;
        let prefix = port.gid.to_bits() - u128::from(guid);
        let path = |(&dlid, &(_, codes)): (&u16, &(u64, Codes))| {
            let dgid = self.guid_of(dlid).map_or(0, |guid| prefix | u128::from(guid)).into();
            CacheEntry::Path { port: port.number, dlid, dgid, codes }
        };
        Ok(block.iter().map(path).collect())
    }
}

pub fn guid_in(gid: Ipv6Addr) -> u64 {
    gid.to_bits() as u64
}

/// The LID and GUID, if `line` starts a block. A damaged header is an error, since its rows would
/// pass for those of the port before it.
fn header(line: &str) -> Result<Option<(u16, u64)>> {
    if line.starts_with(|first: char| first.is_ascii_digit()) {
        return Ok(None);
    }
    let lower = line.split('"').next().unwrap_or(line).to_ascii_lowercase().replace(',', " ");
    let words: Vec<_> = lower.split_whitespace().collect();
    let rest = match &words[..] {
        ["switch" | "router" | "ca", rest @ ..] | ["channel", "adapter", rest @ ..] => rest,
        _ => &[],
    };
    if let [guid, "base", "lid", lid, ..] = rest
        && let Some(Ok(guid)) =
            guid.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16))
        && let Some(lid) = parse_lid(lid)
    {
        return Ok(Some((lid, guid)));
    }
    let has_guid = |words: &[&str]| words.iter().any(|word| word.starts_with("0x"));
    if has_guid(&rest[..rest.len().min(1)]) || has_guid(&words) && lower.contains("base lid") {
        bail!("a port's header has the form {HEADER_FORM}, not {line:.80?}");
    }
    Ok(None)
}

fn add_row(block: &mut Block, line: &str, number: u64, warnings: &mut Warnings) -> Result<()> {
    let fields: Vec<_> = lines::without_comment(line)
        .split(|character: char| character == ':' || character.is_whitespace())
        .filter(|field| !field.is_empty())
        .collect();
    let Some(lid) = fields.first().and_then(|lid| parse_lid(lid)) else {
        warnings.skip(number, "it starts with no LID");
        return Ok(());
    };
    let codes = match fields[1..] {
        [word, ..] if word.eq_ignore_ascii_case("unreachable") => {
            warnings.skip(number, format_args!("LID {lid} is unreachable"));
            None
        }
        [sl, mtu, rate, ..] => Some(path_codes(sl, mtu, rate)?),
        _ => {
            warnings.skip(number, "a row is `LID : SL : MTU : RATE`, and this one is shorter");
            return Ok(());
        }
    };
    match block.entry(lid) {
        Entry::Vacant(entry) => _ = entry.insert((number, codes)),
        Entry::Occupied(first) => {
            warnings.skip(number, format_args!("line {} has LID {lid} already", first.get().0))
        }
    }
    Ok(())
}

fn path_codes(sl: &str, mtu: &str, rate: &str) -> Result<[u8; 3]> {
    let code = |text: &str| parse_lid(text).and_then(|code| u8::try_from(code).ok());
    Ok([
        code(sl).with_context(|| format!("the SL {sl:.20?} is no number up to 255"))? & 15,
        code(mtu).filter(|&code| Mtu(code).bytes() > 0).with_context(|| {
            format!("the MTU {mtu:.20?} is none of the codes 1 (256 bytes) to 5 (4096 bytes)")
        })?,
        code(rate).filter(|&code| rates::gigabits(code).is_some()).with_context(|| {
            format!("the rate {rate:.20?} is none of the codes 2 to 24, such as 7 for 40 Gbit/s")
        })?,
    ])
}
